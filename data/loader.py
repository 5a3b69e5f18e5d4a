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

from samestep.configs.errors import STOP_SIGNALS
from samestep.data.batches import map_tensors
from samestep.data.sampler import Order
from samestep.data.seeds import Stream, reseed
from samestep.data.sizes import Examples, Ints, Size
from samestep.data.split import Limits, padded, split

if hasattr(os, "register_at_fork"):
    # A forked worker must not collect its parent's garbage. An old process group or video decoder among
    # that would wait for ever for its threads, which were not forked.
    os.register_at_fork(after_in_child=gc.freeze)


@dataclass(frozen=True)
class Micro:
    rows: Ints
    batch: Any
    tokens: int  # padding included
    terms: int  # of the loss, counted on the examples as they were loaded
    filler: bool  # a real example that only keeps this rank in step with the others


@dataclass(frozen=True)
class Share:
    index: int  # of the global batch, from 0
    micros: list[Micro]
    # The rest describes the whole global batch, and is the same on every rank.
    rows: Ints
    terms: int  # as expected. Random masking gives each epoch its own count
    tokens: int

    def pin_memory(self) -> "Share":
        pinned = [replace(m, batch=map_tensors(torch.Tensor.pin_memory, m.batch)) for m in self.micros]
        return replace(self, micros=pinned)


class _Requests:
    """What the workers are to load. They were forked earlier, so each request carries the limits in force."""

    indices = range(0)
    limits: Limits

    def __iter__(self) -> Iterator[tuple[int, Limits]]:
        return ((index, self.limits) for index in self.indices)


@dataclass
class Loader:
    examples: Examples
    order: Order
    batches: int
    collate: Callable[[list[Any]], Any]
    size: Callable[[Any], Size] | None  # if an example's may change each time that it is loaded
    limits: Callable[[], Limits]  # they fall when memory runs out
    seed: int
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    pin: bool = False
    _ahead: DataLoader[Share] | None = field(default=None, init=False)
    _requests: _Requests = field(default_factory=_Requests, init=False)

    def __getitem__(self, request: tuple[int, Limits]) -> Share:
        index, limits = request
        epoch, groups = self.order.batch(index)
        cut = split(self.examples.shapes[groups], self.ranks, limits)[self.rank]
        return self.share(index, epoch, groups, cut, limits.apart)

    def share(self, index: int, epoch: int, groups: Ints, cut: list[Ints], apart: bool) -> Share:
        """Load the micro-batches of `cut`, which holds positions in `groups`."""
        shapes, rows = self.examples.shapes, self.examples.rows(groups)
        shortest = groups[[shapes[groups].sum(axis=1).argmin()]]
        micros = []
        for piece in cut:
            taken = groups[piece] if len(piece) else shortest
            for part in self.examples.rows(taken).reshape(-1, 1) if apart else [self.examples.rows(taken)]:
                loaded = [self._fetch(epoch, row) for row in part.tolist()]
                counts = (
                    [Size(*self.size(example)).terms for example in loaded] if self.size else self.examples.terms[part]
                )
                micros.append(
                    Micro(part, self.collate(loaded), padded(shapes[taken]), int(sum(counts)), not len(piece))
                )
        terms, tokens = self.examples.terms[rows].sum(), self.examples.lengths[rows].sum()
        return Share(index, micros, rows, int(terms), int(tokens))

    def finer(self, share: Share, budget: int) -> Share:
        """This rank's same rows, cut to a lower budget. The other ranks need not know."""
        own = np.concatenate([micro.rows for micro in share.micros if not micro.filler])
        groups = own[:: self.examples.group] // self.examples.group
        (cut,) = split(self.examples.shapes[groups], 1, replace(self.limits(), budget=budget))
        epoch, _ = self.order.batch(share.index)
        return replace(share, micros=self.share(share.index, epoch, groups, cut, self.limits().apart).micros)

    def start(self) -> None:
        """Fork the workers, which then serve the whole run."""
        dataset: Any = self
        self._ahead = DataLoader(
            dataset,
            batch_size=None,
            sampler=self._requests,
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

    def shares(self, start: int = 0) -> Iterator[Share]:
        """The shares from `start` on, loaded ahead. Earlier rows are never read."""
        assert self._ahead is not None, "the loader has not been started"
        while start < self.batches:
            self._requests.indices, self._requests.limits = range(start, self.batches), self.limits()
            for share in self._ahead:
                yield share
                start += 1
                if self.limits() != self._requests.limits:  # what was loaded ahead was cut for the old limits
                    break

    def _fetch(self, epoch: int, row: int) -> Any:
        # Seeded by group, not by rank: a random augmentation is the same under every cut,
        # and the rows of a group draw the same numbers.
        reseed(self.seed, Stream.EXAMPLE, epoch, row // self.examples.group)
        return self.examples.load(row)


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
