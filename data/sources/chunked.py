"""A source that learns its examples a chunk at a time, with the ranks working together."""

import logging
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from samestep.configs import Refusal
from samestep.data.sources.examples import Examples, joined
from samestep.data.sources.source import Cursor, Halt, Source

log = logging.getLogger(__name__)

SAMPLE = 256  # rows
_NAMED = 10  # bad rows


@dataclass(frozen=True)
class Peers:
    """The ranks that read a source together. All make the same calls in the same order."""

    rank: int = 0
    ranks: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    broadcast: Callable[[Any], Any] = lambda value: value


class Chunk(NamedTuple):
    examples: Examples
    after: Any  # where the next chunk starts, as JSON
    ends_epoch: bool
    done: tuple[float, float] = (0, 0)  # the shares of the epoch before it and up to its end, as far as is known
    faults: tuple[tuple[int, str], ...] = ()  # of each bad row: how many groups come before it, and what is wrong


@dataclass(frozen=True)
class Chunked(Source):
    peers: Peers = field(default_factory=Peers)
    skip_bad: bool = False
    _chunks: dict[str, Chunk] = field(default_factory=dict, init=False)  # those that may be asked for again
    _named: set[str] = field(default_factory=set, init=False)

    @abstractmethod
    def fetch(self, epoch: int, place: Any) -> Chunk:
        """The same on all ranks. The first place is None."""

    def read(self, cursor: Cursor, groups: int) -> tuple[Examples, Cursor]:
        epoch, place, at, bad = cursor.get("epoch", 0), cursor.get("place"), cursor.get("at", 0), cursor.get("bad", 0)
        self._forget_before(epoch, place)
        runs: list[Examples] = []
        while True:
            chunk = self._chunk(epoch, place)
            count = len(chunk.examples.terms)
            end = min(at + groups, count)
            bad += self._pass([fault for before, fault in chunk.faults if at <= before < end + (end == count)])
            runs += [chunk.examples.take(list(range(at, end))).in_epoch(epoch)] if end > at else []
            groups -= end - at
            place, at = (place, end) if end < count else (chunk.after, 0)
            if end == count and chunk.ends_epoch:
                epoch, done = epoch + 1, 0.0
            else:  # only the end of an epoch is a whole number
                done = min(max(chunk.done[0] + (chunk.done[1] - chunk.done[0]) * end / max(count, 1), 1e-6), 1 - 1e-6)
            if not groups or (runs and not done):
                return joined(runs), {"epoch": epoch, "place": place, "at": at, "bad": bad, "done": done}

    def _chunk(self, epoch: int, place: Any) -> Chunk:
        if (key := f"{epoch} {place}") not in self._chunks:
            self._chunks[key] = self.fetch(epoch, place)
        return self._chunks[key]

    def _forget_before(self, epoch: int, place: Any) -> None:
        keys = list(self._chunks)
        for old in keys[: keys.index(key)] if (key := f"{epoch} {place}") in keys else ():
            del self._chunks[old]

    def _pass(self, faults: list[str]) -> int:
        if faults and not self.skip_bad:
            raise Halt(
                f"data.train has a bad row:\n  {faults[0]}\nSet data.skip_bad=true to go on without such rows. "
                "A file that has been mended needs a new run."
            )
        for fault in faults:
            if fault not in self._named and len(self._named) < _NAMED:
                self._named.add(fault)
                last = " From here on, bad rows are only counted in the log." if len(self._named) == _NAMED else ""
                log.warning("Skipping a bad row of data.train: %s%s", fault, last)
        return len(faults)

    @cached_property
    def sample(self) -> list[Chunk]:
        """The first chunks."""
        chunks = [self._chunk(0, None)]
        while sum(len(c.examples.rows) + len(c.faults) for c in chunks) < SAMPLE and not chunks[-1].ends_epoch:
            chunks.append(self._chunk(0, chunks[-1].after))
        return chunks

    @cached_property
    def known(self) -> Examples:
        known, faults = joined([c.examples for c in self.sample]), [f for c in self.sample for _, f in c.faults]
        if faults and not (self.skip_bad and len(known.rows)):
            way_out = "\nFix them, or set data.skip_bad=true to go on without them." if len(known.rows) else ""
            heading = f"data.train has bad rows, {len(faults)} in a sample of {len(known.rows) + len(faults)}:"
            raise Refusal("\n  ".join([heading, *faults[:5]]) + way_out)
        if not len(known.rows):
            raise Refusal("data.train has no rows.")
        return known

    @property
    def is_sampled(self) -> bool:
        return True

    def epochs_at(self, cursor: Cursor) -> float:
        return float(cursor.get("epoch", 0) + cursor.get("done", 0))

    def figures(self, cursor: Cursor) -> dict[str, float]:
        return {"bad_rows": cursor.get("bad", 0)} if self.skip_bad else {}
