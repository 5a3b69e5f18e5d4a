"""The source of files whose rows are read and encoded only when their step is near.

Every rank reads the same windows, encodes its own part of each chunk, and tells the others the sizes. The rank that
is then dealt a row encodes it again, which costs less than to send it.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from samestep.configs import Refusal
from samestep.configs.schema import Data
from samestep.data import cache, readers
from samestep.data.processes import Processes
from samestep.data.readers import arrow, pieces
from samestep.data.readers.row import BadRow, Row
from samestep.data.seeds import Stream, reseed
from samestep.data.sources.chunked import SAMPLE, Chunk, Chunked
from samestep.data.sources.encoded import Encode, Encoded, Outcome, encoded_or_bad
from samestep.data.sources.examples import Examples, Size, joined, objects
from samestep.data.sources.prepared import Example, Stored
from samestep.data.sources.source import Halt, Notes
from samestep.data.sources.stretch import stretched
from samestep.data.sources.windows import Group, Place, Windows

_SURVEYED_ROWS, _SURVEYED_WINDOWS = 200_000, 4


@dataclass(frozen=True)
class Streamed:
    """What a table task gives in place of a training dataset, if `data.stream` is set."""

    data: Data
    encode: Encode
    load: Callable[[Stored, int], Example]
    rows_at_once: int

    def some_examples(self) -> list[Encoded]:
        with arrow.unpacking_for_now():
            outcomes = (
                encoded_or_bad(rows, self.encode) if (rows := list(itertools.islice(survey(self.data), 8))) else ()
            )
            return [example for outcome in outcomes if isinstance(outcome, list) for example in outcome]


def survey(data: Data) -> Iterator[Row]:
    """Training rows from all over the files, for what a task has to know in advance, such as its labels."""
    for entry in data.mixed():
        windows = Windows(pieces.of_training(entry, 1), 1, seed=0, shuffle=True)
        groups = itertools.islice(windows.first(_SURVEYED_WINDOWS), _SURVEYED_ROWS)
        yield from (windows.parse(group.row, group.items[0]) for group in groups)


class _Measure(NamedTuple):
    """Of a good group."""

    sizes: list[Size]
    counts: Counter[str]
    classes: list[str]
    several: list[Encoded] | None = None  # the examples of a row that makes several. They are sent, not made again


class _Reading(NamedTuple):
    groups: list[Group]
    after: Place | None
    done: tuple[float, float]
    own: list[_Measure | str]  # this rank's part. A string says what is wrong with a group


@dataclass
class _Ahead:
    process: Processes[_Reading | Refusal] | None = None
    asked: dict[tuple[int, Place], Future[_Reading | Refusal]] = field(default_factory=dict)


@dataclass(frozen=True)
class FileStream(Chunked):
    dataset: Streamed
    is_counted: bool = False  # the rows are counted in advance, which takes a pass over the files
    _ahead: _Ahead = field(default_factory=_Ahead, init=False)
    _found: list[_Measure] = field(default_factory=list, init=False)  # in the first chunk

    @cached_property
    def _windows(self) -> Windows:
        return Windows(pieces.of_training(self.dataset.data, self.group), self.group, self.seed, self.shuffle)

    def start(self, in_background: bool) -> None:
        if in_background:
            self._ahead.process = Processes(self._read_own, 1)

    def stop(self) -> None:
        if process := self._ahead.process:
            self._ahead.process, self._ahead.asked = None, {}
            process.close()

    def fetch(self, epoch: int, place: Any) -> Chunk:
        reading = self._reading(epoch, Place(place[0], tuple(place[1]), place[2]) if place else Place())
        parts = self.peers.gather(reading if isinstance(reading, Refusal) else reading.own)
        for failed in (part for part in parts if isinstance(part, Refusal)):
            raise Halt(str(failed))
        assert isinstance(reading, _Reading)
        good: list[tuple[Group, _Measure]] = []
        faults, count = [], 0
        for at, group in enumerate(reading.groups):
            if isinstance(outcome := parts[at % len(parts)][at // len(parts)], str):
                faults.append((count, outcome))
            else:
                good.append((group, outcome))
                count += len(outcome.sizes) // self.group
        if not self._found:
            self._found.extend(measure for _, measure in good)
        examples = self._examples(good)
        if self.shuffle and count > len(good):  # or the pieces of a document would share a step
            examples = examples.take(self._windows.shuffled(count, epoch, *divmod(int(examples.rows[0]), 2**30), 0))
        after = reading.after and [reading.after.round, list(reading.after.taken), reading.after.start]
        return Chunk(examples, after, after is None, reading.done, tuple(faults))

    def _examples(self, good: list[tuple[Group, _Measure]]) -> Examples:
        rows = [group.row + at % self.group for group, measure in good for at in range(len(measure.sizes))]
        sizes = np.array([size for _, measure in good for size in measure.sizes], dtype=np.int64).reshape(-1, 3)
        contents = [
            item for group, measure in good for item in (group.items if measure.several is None else measure.several)
        ]
        return Examples(np.array(rows, dtype=np.int64), sizes, self.group, contents=objects(contents))

    def _reading(self, epoch: int, place: Place) -> _Reading | Refusal:
        """With a process of its own, the next chunk is read while this one is trained on."""
        if not (process := self._ahead.process):
            return self._read_own(epoch, place)
        reading = (self._ahead.asked.get((epoch, place)) or process.submit(epoch, place)).result()
        if isinstance(reading, _Reading):
            following = (epoch, reading.after) if reading.after else (epoch + 1, Place())
            self._ahead.asked = {following: process.submit(*following)}
        return reading

    def _read_own(self, epoch: int, place: Place) -> _Reading | Refusal:
        windows, rows = self._windows, max(SAMPLE, self.tokens // 128 if self.tokens else self.batch_size)
        try:
            before = windows.done(epoch, place)
            groups, after = windows.read(epoch, place, -(-rows // self.group))
            own = self._measure(groups[self.peers.rank :: self.peers.ranks])
            return _Reading(groups, after, (before, windows.done(epoch, after) if after else 1), own)
        except Refusal as refusal:  # the other ranks are waiting for this one's part
            return refusal

    def _measure(self, groups: list[Group]) -> list[_Measure | str]:
        """A few rows at a time, since an encoded recording is large."""
        measures, at_once = [], max(self.dataset.rows_at_once // self.group, 1)
        for some in (groups[start : start + at_once] for start in range(0, len(groups), at_once)):
            rows = [self._windows.parse(group.row, item) for group in some for item in group.items]
            with arrow.unpacking_for_now():
                outcomes = zip(rows, list(encoded_or_bad(rows, self.dataset.encode)), strict=True)
            measures += [self._of_group(group, list(itertools.islice(outcomes, len(group.items)))) for group in some]
        return measures

    def _of_group(self, group: Group, outcomes: list[tuple[Row, Outcome]]) -> _Measure | str:
        measure = _Measure([], Counter(), [])
        for row, outcome in outcomes:
            if self.group > 1 and isinstance(outcome, list) and len(outcome) != 1:
                raise Refusal("data.stream cannot take a task that makes its groups from one row. Turn it off.")
            if len(outcomes) < self.group:
                outcome = BadRow(f"starts a group of {self.group}, but its file ends first.")
            if isinstance(outcome, BadRow):
                return f"{self._windows.where(group.row, row)} {outcome}"
            if len(outcome) != 1:
                measure = measure._replace(several=outcome)
            for encoded in outcome:
                measure.sizes.append(encoded.size)
                measure.counts.update(encoded.counts)
                measure.classes.extend([str(encoded.fields["class"])] if "class" in encoded.fields else [])
        return measure

    def load_all(self, examples: Examples) -> list[Any]:
        assert examples.contents is not None
        pairs = zip(examples.rows.tolist(), examples.contents, strict=True)
        rows, loaded = [self._windows.parse(row, item) for row, item in pairs if not isinstance(item, Encoded)], []
        with arrow.unpacking_for_now():
            again = iter(self.dataset.encode(rows) if rows else ())
            for (row, epoch), item in zip(examples.with_epochs(), examples.contents, strict=True):
                fields = dict((item if isinstance(item, Encoded) else next(again)[0]).fields)
                reseed(self.seed, Stream.EXAMPLE, epoch, row // self.group)
                loaded.append(self.dataset.load(partial(_stored, row, fields), row))
        return loaded

    @cached_property
    def worst(self) -> Examples:
        """A step of the sample's longest group, with its text repeated up to `data.max_length` if the task allows."""
        longest, data = self.known.longest(1), self.dataset.data
        assert longest.contents is not None
        can_grow = self.unit == "tokens" and not isinstance(longest.contents[0], Encoded)
        for columns in ([*data.inputs, data.target or ""], data.inputs) if can_grow else ():
            with arrow.unpacking_for_now():
                rows = map(self._windows.parse, longest.rows.tolist(), longest.contents)
                group = Group(int(longest.rows[0]), [stretched(row, columns, data.max_length) for row in rows])
                outcomes = list(encoded_or_bad(group.items, self.dataset.encode))
            if len(sizes := [each[0].size for each in outcomes if isinstance(each, list)]) == self.group:
                longest = self._examples([(group, _Measure(sizes, Counter(), []))])
                break
        copies = self.tokens // int(self.costs(longest)[0]) + 1 if self.tokens else self.usual_groups
        return joined([longest.take([0] * copies), self.known])

    def first_rows(self, count: int) -> Examples:
        """Of the first file, where lines are quick to count."""
        groups = Windows(self._windows.files, self.group, self.seed, shuffle=False).read(0, Place(), count)[0]
        measures = zip(groups, self._measure(groups), strict=True)
        return self._examples([(group, each) for group, each in measures if isinstance(each, _Measure)]).first(count)

    @cached_property
    def count(self) -> int | None:
        if not self.is_counted or (self.sample and any(measure.several is not None for measure in self._found)):
            return None
        data, files = self.dataset.data, self._windows.files

        def count_rows() -> int:
            total = 0
            for file in files:
                with readers.reading(file.table):
                    readers.announce_pass(file.table, "to count its rows, since run.steps is not set")
                    total += file.count_rows()
            return total

        stamps = [cache.stamp(file.table.path) for file in files]
        return int(cache.remember(["rows", self._sketch, stamps, data], count_rows))

    @cached_property
    def _sketch(self) -> str:
        return readers.sketch(list(readers.tables(self.dataset.data, "train")))

    @cached_property
    def notes(self) -> Notes:
        """Of the sample."""
        measures = self._found if self.sample else []
        counts = sum((measure.counts for measure in measures), Counter[str]())
        return Notes(
            fingerprint=cache.key_of(self._sketch, self.dataset.data.max_rows.train),
            encodings=readers.encodings_of(file.table for file in self._windows.files[:16]),
            truncated=counts.pop("truncated", 0),
            counts=counts,
            classes=Counter(name for measure in measures for name in measure.classes),
        )

    def where(self, row: int) -> str:
        return self._windows.where(row)


def _stored(own: int, fields: Example, row: int) -> Example:
    if row != own:
        raise Refusal("This task loads an example from several rows, which data.stream cannot give. Turn it off.")
    return fields
