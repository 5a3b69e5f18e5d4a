"""The source of a dataset that can only be iterated. Rank 0 does that for all, so all see one order."""

import base64
import contextlib
import copy
import io
import itertools
import logging
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from samestep.configs import Refusal
from samestep.data.generators import Generator, Purpose, keeping_rng_state, reseed
from samestep.data.sources.chunked import Chunk, Chunked, Fault, Peers
from samestep.data.sources.examples import Examples, Size, objects
from samestep.data.sources.fingerprint import checksum_of, is_same, outline_of, values_of
from samestep.data.sources.source import Halt

log = logging.getLogger(__name__)

_CHUNK = 32  # rows, if the steps do not say
_SEARCHED = 4096  # rows


@dataclass
class _Iteration:
    """One epoch. It is always a row ahead, so it knows the last one."""

    dataset: Any
    seed: int
    epoch: int
    row: int = 0
    most: int | None = None
    held: Sequence[Generator] = ()
    state: str | None = field(default=None, init=False)  # the dataset's, from before `ahead` was taken
    ahead: list[Any] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.state = _as_text(_state_of(self.dataset))
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(self.epoch)
        reseed(self.seed, Purpose.EXAMPLE, self.epoch, held=self.held)
        self._rows: Iterator[Any] = iter(self.dataset)
        self._look()

    def _look(self) -> None:
        reseed(self.seed, Purpose.EXAMPLE, self.epoch, self.row + 1, held=self.held)
        self.ahead = [] if self.row == self.most else list(itertools.islice(self._rows, 1))

    def take(self, count: int) -> Iterator[Any]:
        for left in reversed(range(count)):
            if not self.ahead:
                return
            yield self.ahead[0]
            self.row += 1
            self.state = None if left else _as_text(_state_of(self.dataset))
            self._look()

    @property
    def place(self) -> dict[str, Any]:
        return {"row": self.row, "next": outline_of(self.ahead), "state": self.state, "exact": checksum_of(self.ahead)}


@dataclass(frozen=True)
class IteratedSource(Chunked):
    most: int | None = None  # rows in an epoch
    is_counted: bool = False  # the run's length follows from the dataset's `len`
    accepts_changes: bool = False
    compares_ranks: bool = True
    _running: list[_Iteration] = field(default_factory=list, init=False)

    def fetch(self, epoch: int, place: Any) -> Chunk:
        chunk: Chunk | Refusal | None = None
        if self.peers.rank == 0:
            try:
                with keeping_rng_state(self.generators):
                    chunk = self._chunk_of(self._at(epoch, place))
            except Refusal as refusal:  # the other ranks are waiting
                chunk = refusal
        if not isinstance(sent := self.peers.broadcast(chunk), Chunk):
            raise Halt(str(sent))
        if (epoch, place) == (0, None) and self.compares_ranks and self.peers.ranks > 1:
            self._compare_first(sent)
        return sent

    def _compare_first(self, sent: Chunk) -> None:
        def rows() -> Iterator[Any]:
            return self._begun(0, state=self._first_state).take(sys.maxsize)

        with keeping_rng_state(self.generators):
            check_not_split(self.load_all(sent.examples), rows, self.peers, self.split)

    def _chunk_of(self, running: _Iteration) -> Chunk:
        first, rows = running.row, running.take(_CHUNK * self.group if self.tokens else self.batch_size)
        # Pickled at once: the dataset may reuse an object, and `collate` may change one.
        items = [(pickle.dumps(row), self.size(row) if self.size else Size()) for row in rows]
        if running.epoch and not running.row:
            raise Refusal(
                f"The training dataset gave no rows in epoch {running.epoch + 1}. A generator runs only once: "
                "return an object with an __iter__ method, or lower run.steps."
            )
        whole = len(items) // self.group
        fault = f"row {first + whole * self.group} starts a group of {self.group}, but the dataset ends first."
        faults = (Fault(whole, first + whole * self.group, partial(str, fault)),) if len(items) % self.group else ()
        items = items[: whole * self.group]
        sizes = np.array([size for _, size in items], dtype=np.int64).reshape(-1, 3)
        contents = objects([row for row, _ in items])
        examples = Examples(first + np.arange(len(items)), sizes, self.group, contents=contents)
        done = (first / self._length, running.row / self._length) if self._length else (0, 0)
        ends_epoch = not running.ahead
        if self.count and (running.row != self.count if ends_epoch else running.row >= self.count):
            raise Refusal(
                f"The training dataset gives {'fewer' if running.row < self.count else 'more'} rows in an epoch than "
                f"the {self.count:,} of its len(), by which run.epochs counts. Mend its __len__, or set run.steps."
            )
        if ends_epoch:
            self._running[:] = [running := self._begun(running.epoch + 1)]
        return Chunk(examples, running.place, ends_epoch, done, faults)

    def _at(self, epoch: int, place: dict[str, Any] | None) -> _Iteration:
        row, running = place["row"] if place else 0, self._running[0] if self._running else None
        if not (running and (running.epoch, running.row) == (epoch, row)):
            can_go_on = running and running.epoch == epoch and running.row < row
            running = self._resumed(epoch, place, running if can_go_on else None) if place else self._begun(epoch)
        self._running[:] = [running]
        return running

    def _begun(self, epoch: int, row: int = 0, state: Any = None) -> _Iteration:
        _ = self._first_state
        if state is not None:
            self.dataset.load_state_dict(copy.deepcopy(state))
        return _Iteration(self.dataset, self.seed, epoch, row, self.most, self.generators)

    @cached_property
    def _first_state(self) -> Any:
        return copy.deepcopy(_state_of(self.dataset))

    def _resumed(self, epoch: int, place: dict[str, Any], earlier: _Iteration | None) -> _Iteration:
        """A state is trusted only if it leads to the right row. That of `datasets` loses its shuffle buffer."""
        row, cause = place["row"], "has no state that can be saved (state_dict)"
        if place["state"]:
            with contextlib.suppress(Exception):
                running = self._begun(epoch, row, _from_text(place["state"]))
                if checksum_of(running.ahead) == place["exact"]:
                    log.info("The training dataset goes on from its saved state.")
                    return running
            earlier, cause = None, "does not come back to the same row from its saved state"
        if row:
            log.warning(f"The training dataset {cause}, so its first {row:,} rows are read again and skipped.")
        running = earlier or self._begun(epoch, state=self._first_state)
        for _ in running.take(row - running.row):
            pass
        if outline_of(running.ahead) != place["next"] and not self.accepts_changes:
            raise Refusal(
                f"Row {row} of the training dataset is not the one that it was before the resume. Its content or its "
                "order has changed, so this epoch would repeat some rows and miss others. Restore or seed it, or set "
                "run.accept_changes=true."
            )
        return running

    def load_all(self, examples: Examples) -> list[Any]:
        assert examples.contents is not None
        return list(map(pickle.loads, examples.contents))

    @property
    def count(self) -> int | None:
        return self._length if self.is_counted else None

    @cached_property
    def _length(self) -> int | None:
        return min(len(self.dataset), self.most or 2**62) if hasattr(self.dataset, "__len__") else None


def _state_of(dataset: Any) -> Any:
    return dataset.state_dict() if hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict") else None


def _as_text(state: Any) -> str | None:
    """A cursor is JSON."""
    if state is None:
        return None
    torch.save(state, saved := io.BytesIO())
    return base64.b64encode(saved.getvalue()).decode()


def _from_text(state: str) -> Any:
    """Tensors and plain values alone, so that opening a checkpoint runs no code."""
    return torch.load(io.BytesIO(base64.b64decode(state)), weights_only=True)


def check_not_split(sent: list[Any], rows: Callable[[], Iterable[Any]], peers: Peers, split: str) -> None:
    """Rank 0 has `sent` its first rows. Each other rank reads its own `rows`, which it has no further use for."""
    if not all(agreed := peers.gather(not peers.rank or _has_them_too(sent, iter(rows())))):
        raise Refusal(
            f"The {split} dataset gives rank {agreed.index(False)} other rows than rank 0. samestep deals out the rows "
            "itself, so do not split it by rank. If rank 0 does get all rows, add other_ranks to data.ignore."
        )


def _has_them_too(sent: list[Any], rows: Iterator[Any]) -> bool:
    """Whether this rank has these rows too: in the same order, within rounding, or else in another."""
    first = list(map(copy.deepcopy, itertools.islice(rows, len(sent))))  # a dataset may reuse an object
    if is_same(values_of(first), values_of(sent)):
        return True
    searched = itertools.chain(first, itertools.islice(rows, _SEARCHED))
    return set(map(checksum_of, sent)) <= set(map(checksum_of, searched))
