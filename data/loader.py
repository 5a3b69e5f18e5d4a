"""One rank's share of each global batch, collated and ready."""

import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from samestep.configs import STOP_SIGNALS
from samestep.data.batches import map_tensors
from samestep.data.cut import Limits, with_split
from samestep.data.packed_cut import packed_tokens
from samestep.data.packing import Slice
from samestep.data.parcel import Parcel, unshared
from samestep.data.passes import Pass
from samestep.data.sources.examples import Examples, Ints, Size
from samestep.data.sources.source import Cursor, Halt, Source

if hasattr(os, "register_at_fork"):
    # A forked worker must not collect its parent's garbage. An old process group or video decoder among
    # that would wait for ever for its threads, which were not forked.
    os.register_at_fork(after_in_child=gc.freeze)


@dataclass(frozen=True)
class Share:
    """A global batch, which is the same on every rank, and this rank's passes over it."""

    index: int  # of the global batch, from 0
    examples: Examples
    cursor: Cursor  # after it
    passes: list[Pass] = field(default_factory=list)
    by_source: bool = False  # each pass has rows of only one of a mixture's sources, so their losses can be told apart

    def pin_memory(self) -> "Share":
        pinned = [replace(each, batch=map_tensors(torch.Tensor.pin_memory, each.batch)) for each in self.passes]
        return replace(self, passes=pinned)


@dataclass
class Loader:
    """It is the sampler of its DataLoader, which asks for shares, and also the dataset, which loads them."""

    source: Source
    collate: Callable[[Pass, list[Any], float], Pass]  # gives a pass the batch of its examples, which may share so much
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    pin: bool = False
    apart_every: int = 0  # in every such step, a micro-batch has rows of only one of a mixture's sources
    _ahead: DataLoader[Share] | None = field(default=None, init=False)
    _wanted: tuple[Cursor, range, Limits | None] = field(default=({}, range(0), None), init=False)
    _read: dict[int, Share] = field(default_factory=dict, init=False)  # ahead. A stream may not be able to go back
    _halt: Halt | None = field(default=None, init=False)  # waits until the shares before it have been taken

    def __iter__(self) -> Iterator[tuple[Share, Limits | None]]:
        """The workers were forked earlier, so each request carries the limits in force."""
        cursor, indices, limits = self._wanted
        for index in indices:
            try:
                if index not in self._read:
                    examples, after = self.source.next(cursor)
                    self._read[index] = Share(index, examples.as_step(), after)
            except Halt as halt:
                self._halt = halt
                return
            cursor = self._read[index].cursor
            yield self._read[index], limits

    def __getitem__(self, request: tuple[Share, Limits]) -> Share:
        return self.filled(*request)

    def filled(self, share: Share, limits: Limits) -> Share:
        """The share with this rank's passes loaded."""
        is_logged = bool(self.apart_every) and (share.index + 1) % self.apart_every == 0
        share = replace(share, by_source=limits.cut_changes_nothing and is_logged)
        return self._cut(share, np.arange(len(share.examples.terms)), self.rank, self.ranks, limits)

    def finer(self, share: Share, limits: Limits) -> Share:
        """This rank's same rows, cut to lower limits. The other ranks need not know, so split passes stay."""
        own = [place for each in share.passes if not each.filler and not each.slice for place in each.places]
        is_own = np.isin(share.examples.placed[:: share.examples.group], own)
        passes = self._cut(share, np.flatnonzero(is_own), 0, 1, replace(limits, context_parallel=1)).passes
        return replace(share, passes=[*passes, *(each for each in share.passes if each.slice)])

    def _cut(self, share: Share, groups: Ints, rank: int, ranks: int, limits: Limits) -> Share:
        """Split passes go last. Until then, a rank that runs out of memory can begin again without the others."""
        examples, sets, width = share.examples, [groups], limits.context_parallel
        if share.by_source and len(groups):
            parts = self.source.part_of(examples.rows[:: examples.group])[groups]
            sets = [groups[parts == part] for part in np.unique(parts)]
        own, shared = list[Ints](), list[Ints]()
        for at, each in enumerate(sets):
            # Even ranks take turns at the shares. So small sets do not all land on one, and a slow one stands out.
            turn = 0 if limits.speeds else (share.index + at) * width
            found = with_split(examples.take(each), ranks, limits)[(rank + turn) % ranks]
            own, shared = own + [each[piece] for piece in found[0]], shared + [each[piece] for piece in found[1]]
        # A loss over the whole step treats a rank's first pass apart. So filler goes last, and a group's first passes
        # are all split or all not.
        real = [piece for piece in own if len(piece)]
        own = real + [groups[:0]] * (len(own) - len(real) if limits.lockstep else bool(own) and not real)
        # Filler is the shortest group, or as many as a model needs together.
        needed = limits.groups if limits.traits.together else 1
        filler, passes = examples.shapes.sum(axis=1).argsort(kind="stable")[:needed], []
        for at, piece in enumerate([*own, *shared]):
            taken = examples.take(piece if len(piece) else filler)
            passes += self.load(taken, limits, share.index, not len(piece), is_split=at >= len(own))
        return replace(share, passes=passes)

    def load(
        self, examples: Examples, limits: Limits, index: int = 0, filler: bool = False, is_split: bool = False
    ) -> list[Pass]:
        """The examples, collated as one pass or, if they go apart, as one for each row."""
        width = limits.context_parallel if is_split else 1
        source, ungrouped, passes = self.source, replace(examples, group=1, places=examples.placed), []
        tokens = packed_tokens(examples, limits.reuses_prefixes) if limits.packs else examples.padded
        has_waiting = limits.refills and tokens > limits.budget and len(examples.rows) > 1
        slots = max(len(examples.rows) * limits.budget // tokens, 1) if has_waiting else None
        for part in [ungrouped.take([at]) for at in range(len(examples.rows))] if limits.apart else [examples]:
            loaded = source.load_all(part)
            terms = [Size(*source.size(each)).terms for each in loaded] if source.size else part.terms
            micro = Pass(
                part.rows,
                part.placed,
                seed=source.seed,
                step=index + 1 if source.training else 0,
                group=part.group,
                traits=limits.traits,
                packed=limits.packs,
                tiled=limits.tiled,
                slice=Slice(self.rank % width, width) if is_split else None,
                unoptimised=limits.unoptimised,
                filler=filler,
                watched=not (source.training or source.generates or index),  # no check has seen what evaluating draws
                slots=slots,
                tokens=limits.budget if slots else -(-tokens // width),
                terms=int(sum(terms)),
            )
            micro = self.collate(micro, loaded, float(limits.reuses_prefixes))
            passes.append(replace(micro, batch=unshared(micro.batch)) if get_worker_info() else micro)
        return passes

    def start(self) -> None:
        """Fork the workers, which then serve the whole run."""
        dataset: Any = self
        self.source.start(in_background=self.workers > 0)
        self._ahead = DataLoader(
            dataset,
            batch_size=None,
            sampler=self,
            collate_fn=Parcel if self.workers else lambda share: share,
            num_workers=self.workers,
            persistent_workers=self.workers > 0,
            multiprocessing_context="fork" if self.workers else None,
            worker_init_fn=_leave_signals_to_the_rank,
            pin_memory=self.pin,
        )
        iter(self._ahead)

    def stop(self) -> None:
        """A DataLoader ends its workers when it is freed."""
        self._ahead = None
        self.source.stop()

    def shares(self, cursor: Cursor, indices: range, limits: Callable[[], Limits]) -> Iterator[Share]:
        """A share for each of `indices`, from `cursor` on, loaded ahead. The limits fall when memory runs out."""
        assert self._ahead is not None, "the loader has not been started"
        self._read.clear()
        while indices:
            self._wanted, self._halt = (cursor, indices, cut_for := limits()), None
            for share in self._ahead:
                del self._read[share.index]
                yield share
                cursor, indices = share.cursor, indices[1:]
                if limits() != cut_for:  # what was loaded ahead was cut for the old limits
                    break
            else:
                if self._halt:
                    raise self._halt


def _leave_signals_to_the_rank(_: int) -> None:
    """A terminal or a scheduler signals every process, but the rank needs its loader to end the step.

    So a worker obeys only the signals that the rank itself sends, as Python does when it exits.
    """
    rank = os.getppid()

    def listen() -> None:
        while signal.sigwaitinfo(STOP_SIGNALS).si_pid != rank:
            pass
        os._exit(0)

    signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    threading.Thread(target=listen, daemon=True).start()
