"""A source that learns its examples a chunk at a time, with the ranks working together."""

import json
import logging
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from samestep.configs import Refusal
from samestep.data.sources.encoded import WARNING, bad_rows_refusal, log_skipped
from samestep.data.sources.examples import Examples, joined
from samestep.data.sources.source import Cursor, Halt, Source

log = logging.getLogger(__name__)

SAMPLE_ROWS = 256
_SLIVER = 1e-6  # of an epoch


@dataclass(frozen=True)
class Peers:
    """The ranks that read a source together. All make the same calls in the same order."""

    rank: int = 0
    ranks: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]
    broadcast: Callable[[Any], Any] = lambda value: value


class Fault(NamedTuple):
    before: int  # the groups of its chunk that come before it
    row: int
    describe: Callable[[], str]  # only when it is shown: to find a row's line may take long


class Chunk(NamedTuple):
    examples: Examples
    after: Any  # where the next chunk starts, as JSON
    ends_epoch: bool
    done: tuple[float, float] = (0, 0)  # the shares of the epoch before it and up to its end, as far as is known
    faults: tuple[Fault, ...] = ()
    counts: Sequence[Counter[str]] = ()  # of each group, for the data report

    def done_at(self, group: int) -> float:
        """Never 0 or 1, which only the end of an epoch gives."""
        share = self.done[0] + (self.done[1] - self.done[0]) * group / max(len(self.examples.terms), 1)
        return min(max(share, _SLIVER), 1 - _SLIVER)


@dataclass(frozen=True)
class Chunked(Source):
    peers: Peers = field(default_factory=Peers)
    skip_bad: bool = False
    _chunks: dict[str, Chunk] = field(default_factory=dict, init=False)  # those that may be asked for again
    _named: set[int] = field(default_factory=set, init=False)
    _warned: set[str] = field(default_factory=set, init=False)

    @abstractmethod
    def fetch(self, epoch: int, place: Any) -> Chunk:
        """The same on all ranks. The first place is None."""

    def read(self, cursor: Cursor, groups: int) -> tuple[Examples, Cursor]:
        epoch, place, at, bad = cursor.get("epoch", 0), cursor.get("place"), cursor.get("at", 0), cursor.get("bad", 0)
        self._forget_before(epoch, place)
        if at and cursor.get("of") not in (None, len(self._chunk(epoch, place).examples.terms)):
            at = 0  # a new limit on length divides its rows otherwise, so they are taken again
        runs, counts = list[Examples](), Counter[str](cursor.get("counts"))
        while True:
            chunk = self._chunk(epoch, place)
            count = len(chunk.examples.terms)
            end = min(at + groups, count)
            passed = range(at, end + 1 if end == count else end)  # the last faults have no group after them
            bad += self._pass([fault for fault in chunk.faults if fault.before in passed])
            runs += [chunk.examples.take(list(range(at, end))).in_epoch(epoch)] if end > at else []
            if epoch == 0:
                for own in chunk.counts[at:end]:
                    counts.update(own)
            groups -= end - at
            place, at = (place, end) if end < count else (chunk.after, 0)
            ends_epoch = end == count and chunk.ends_epoch
            epoch, done = (epoch + 1, 0.0) if ends_epoch else (epoch, chunk.done_at(end))
            if not groups or (runs and ends_epoch):
                self._warn_of_new(counts)
                after = {"epoch": epoch, "place": place, "at": at, "of": count, "bad": bad, "done": done}
                return joined(runs), after | ({"counts": dict(counts)} if counts else {})

    def _warn_of_new(self, counts: Counter[str]) -> None:
        """The closing summary has their numbers."""
        for key in sorted(key for key in counts if key.startswith(WARNING)):
            if key not in self._warned and key not in self.notes.counts:
                self._warned.add(key)
                log.warning("Further on in data.train, %s", key.removeprefix(WARNING))

    def _chunk(self, epoch: int, place: Any) -> Chunk:
        if (key := _key(epoch, place)) not in self._chunks:
            self._chunks[key] = self.fetch(epoch, place)
        return self._chunks[key]

    def _forget_before(self, epoch: int, place: Any) -> None:
        keys = list(self._chunks)
        if (key := _key(epoch, place)) in keys:
            for old in keys[: keys.index(key)]:
                del self._chunks[old]

    def _pass(self, faults: list[Fault]) -> int:
        if faults and not self.skip_bad:
            raise Halt(
                f"data.train has a bad row:\n  {faults[0].describe()}\n"
                "Set data.skip_bad=true to go on without such rows. A file that has been mended needs a new run."
            )
        for fault in faults:
            if fault.row not in self._named:
                log_skipped(fault.describe, len(self._named))
                self._named.add(fault.row)
        return len(faults)

    @cached_property
    def sample(self) -> list[Chunk]:
        """The first chunks."""
        chunks = [self._chunk(0, None)]
        while sum(len(c.examples.rows) + len(c.faults) for c in chunks) < SAMPLE_ROWS and not chunks[-1].ends_epoch:
            chunks.append(self._chunk(0, chunks[-1].after))
        return chunks

    @cached_property
    def known(self) -> Examples:
        known, faults = joined([c.examples for c in self.sample]), [f for c in self.sample for f in c.faults]
        if faults and not (self.skip_bad and len(known.rows)):
            heading = f"data.train has bad rows, {len(faults)} in a sample of {len(known.rows) + len(faults)}:"
            raise bad_rows_refusal(heading, [fault.describe() for fault in faults[:5]], bool(len(known.rows)))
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


def _key(epoch: int, place: Any) -> str:
    return json.dumps([epoch, place], sort_keys=True)
