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
from torch.utils.data import DataLoader

from samestep.configs import STOP_SIGNALS
from samestep.data.batches import map_tensors
from samestep.data.cut import Limits, cut
from samestep.data.packed_cut import packed_tokens
from samestep.data.sources.examples import Examples, Ints, Size
from samestep.data.sources.source import Cursor, Halt, Source

if hasattr(os, "register_at_fork"):
    # A forked worker must not collect its parent's garbage. An old process group or video decoder among
    # that would wait for ever for its threads, which were not forked.
    os.register_at_fork(after_in_child=gc.freeze)


@dataclass(frozen=True)
class Micro:
    rows: Ints
    batch: Any
    tokens: int  # that it takes of the budget
    terms: int  # of the loss, counted on the examples as they were loaded
    filler: bool  # a real example that only keeps this rank in step with the others


@dataclass(frozen=True)
class Share:
    """A global batch, which is the same on every rank, and this rank's micro-batches of it."""

    index: int  # of the global batch, from 0
    examples: Examples
    cursor: Cursor  # after it
    pieces: list[Ints] = field(default_factory=list)  # for each micro-batch, the positions of its groups
    micros: list[Micro] = field(default_factory=list)

    def pin_memory(self) -> "Share":
        pinned = [replace(m, batch=map_tensors(torch.Tensor.pin_memory, m.batch)) for m in self.micros]
        return replace(self, micros=pinned)


@dataclass
class Loader:
    """It is the sampler of its DataLoader, which asks for shares, and also the dataset, which loads them."""

    source: Source
    collate: Callable[[list[Any]], Any]
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    pin: bool = False
    apart_every: int = 0  # in every such step, a micro-batch has rows of only one of a mixture's sources
    pack: Callable[[list[Any], float], Any] | None = None  # in place of `collate`, where the limits say so
    _ahead: DataLoader[Share] | None = field(default=None, init=False)
    _wanted: tuple[Cursor, range, Limits | None] = field(default=({}, range(0), None), init=False)
    _read: dict[int, Share] = field(default_factory=dict, init=False)  # ahead. A stream may not be able to go back
    _halt: Halt | None = field(default=None, init=False)  # waits until the shares before it have been taken

    def __iter__(self) -> Iterator[tuple[Share, Limits | None]]:
        """The workers were forked earlier, so each request carries the limits in force."""
        cursor, indices, limits = self._wanted
        for index in indices:
            try:
                share = self._read[index] = self._read.get(index) or Share(index, *self.source.next(cursor))
            except Halt as halt:
                self._halt = halt
                return
            cursor = share.cursor
            yield share, limits

    def __getitem__(self, request: tuple[Share, Limits]) -> Share:
        return self.filled(*request)

    def filled(self, share: Share, limits: Limits) -> Share:
        """The share with this rank's micro-batches loaded."""
        groups = np.arange(len(share.examples.terms))
        return self._with(share, self._cut(share, groups, self.rank, self.ranks, limits), limits)

    def finer(self, share: Share, limits: Limits) -> Share:
        """This rank's same rows, cut to lower limits. The other ranks need not know."""
        return self._with(share, self._cut(share, np.concatenate(share.pieces), 0, 1, limits), limits)

    def is_apart(self, share: Share) -> bool:
        """Then each source's loss can be told from the others'."""
        return bool(self.apart_every) and (share.index + 1) % self.apart_every == 0

    def _cut(self, share: Share, groups: Ints, rank: int, ranks: int, limits: Limits) -> list[Ints]:
        examples, sets = share.examples, [groups]
        if self.is_apart(share) and len(groups):
            parts = self.source.part_of(examples.rows[:: examples.group])[groups]
            sets = [groups[parts == part] for part in np.unique(parts)]
        # Each set starts at another rank, so that the small ones do not all land on the first.
        cuts = [cut(examples.take(each), ranks, limits)[(rank + at) % ranks] for at, each in enumerate(sets)]
        pieces = [each[piece] for each, own in zip(sets, cuts, strict=True) for piece in own]
        return pieces if limits.lockstep else [piece for piece in pieces if len(piece)] or pieces[:1]

    def _with(self, share: Share, pieces: list[Ints], limits: Limits) -> Share:
        """An empty piece is filled with the shortest group."""
        micros, shortest = [], [int(share.examples.shapes.sum(axis=1).argmin())]
        for piece in pieces:
            micros += self.load(share.examples.take(piece if len(piece) else shortest), limits, not len(piece))
        return replace(share, pieces=pieces, micros=micros)

    def load(self, examples: Examples, limits: Limits, filler: bool = False) -> list[Micro]:
        """As one micro-batch or, if they go apart, as one for each row."""
        size, ungrouped, micros = self.source.size, replace(examples, group=1), []
        tokens = packed_tokens(examples, limits.shares) if limits.packs else examples.padded
        for part in [ungrouped.take([at]) for at in range(len(examples.rows))] if limits.apart else [examples]:
            loaded = self.source.load_all(part)  # just before `collate`, whose random numbers follow from it
            terms = [Size(*size(each)).terms for each in loaded] if size else part.terms
            batch = self.pack(loaded, float(limits.shares)) if self.pack and limits.packs else self.collate(loaded)
            micros.append(Micro(part.rows, batch, tokens, int(sum(terms)), filler))
        return micros

    def start(self) -> None:
        """Fork the workers, which then serve the whole run."""
        dataset: Any = self
        self.source.start(in_background=self.workers > 0)
        self._ahead = DataLoader(
            dataset,
            batch_size=None,
            sampler=self,
            collate_fn=lambda share: share,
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
