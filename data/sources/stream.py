"""The source of files whose rows are read and encoded only when their step is near.

Every rank reads the same windows, encodes its own part of each chunk, and tells the others the sizes. The rank that
is then dealt a row encodes it again, which costs less than to send it.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from samestep.configs import Refusal
from samestep.configs.schema import Data
from samestep.data import cache, readers
from samestep.data.generators import Purpose, reseed
from samestep.data.processes import OneAhead, cores, in_parallel
from samestep.data.readers import arrow, checksums, pieces
from samestep.data.readers.row import BadRow, Row
from samestep.data.sources.chunked import SAMPLE_ROWS, Chunk, Chunked, Fault
from samestep.data.sources.encoded import WARNING, Encode, Encoded, Outcome, encoded_or_bad
from samestep.data.sources.examples import Examples, joined, objects
from samestep.data.sources.prepare import input_hash
from samestep.data.sources.prepared import Example, Stored
from samestep.data.sources.source import Cursor, Halt, Notes
from samestep.data.sources.stretch import stretched
from samestep.data.sources.survey import check_mixed, survey
from samestep.data.sources.windows import Group, Place, Windows

_USUAL_WORDS = 512


@dataclass(frozen=True)
class StreamedTable:
    """What a table task gives in place of a training dataset, if `data.stream` is set."""

    data: Data
    encode: Encode
    load: Callable[[Stored, int], Example]
    rows_at_once: int
    may_divide: Callable[[Row], bool] | None = None  # whether a row may make several examples, if any can
    remember: Callable[[str, Callable[[], Any]], Any] = lambda _, compute: compute()  # for these rows and this `encode`

    def some_examples(self, rows: int) -> list[Encoded]:
        with arrow.unpacking_for_now():
            first = list(itertools.islice(survey(self.data, most_files=1), rows))
            outcomes = encoded_or_bad(first, self.encode)
            return [example for outcome in outcomes if isinstance(outcome, list) for example in outcome]

    @property
    def longest_answer(self) -> int:
        return max((example.answer for example in self.some_examples(self.rows_at_once)), default=0)

    def further_examples(self, rows: list[Row]) -> int:
        """How many more examples than rows these make. Bad rows make one, as they do when nothing divides."""
        divided = []
        for row in rows:
            with contextlib.suppress(BadRow):
                divided += [row] if self.may_divide and self.may_divide(row) else []
        outcomes = encoded_or_bad(divided, self.encode)
        return sum(len(outcome) - 1 for outcome in outcomes if isinstance(outcome, list))


class _Bad(NamedTuple):
    nth: int  # row of its group
    fault: str


class _Reading(NamedTuple):
    epoch: int
    groups: list[Group]
    after: Place | None
    done: tuple[float, float]
    own: list[list[Encoded] | _Bad]  # this rank's part


def _following(reading: _Reading | Refusal) -> tuple[int, Place] | None:
    if isinstance(reading, Refusal):
        return None
    return (reading.epoch, reading.after) if reading.after else (reading.epoch + 1, Place())


@dataclass(frozen=True)
class FileStream(Chunked):
    dataset: StreamedTable
    is_counted: bool = False  # the rows are counted in advance, which takes a pass over the files
    other_inputs: Mapping[str, set[int]] = field(default_factory=dict)  # the `input_hash`es of eval and test

    @cached_property
    def _windows(self) -> Windows:
        return Windows(pieces.of_training(self.dataset.data, self.group), self.group, self.seed, self.shuffle)

    @cached_property
    def _reading(self) -> OneAhead[_Reading | Refusal]:
        return OneAhead(self._read_own, _following)

    def start(self, in_background: bool) -> None:
        if in_background:
            self._reading.start()

    def stop(self) -> None:
        self._reading.stop()

    def fetch(self, epoch: int, place: Any) -> Chunk:
        reading = self._reading(epoch, Place(place[0], tuple(place[1]), place[2]) if place else Place())
        parts = self.peers.gather(reading if isinstance(reading, Refusal) else reading.own)
        for failed in (part for part in parts if isinstance(part, Refusal)):
            raise Halt(str(failed))
        assert isinstance(reading, _Reading)
        good: list[tuple[Group, list[Encoded]]] = []
        faults, count = [], 0
        for at, group in enumerate(reading.groups):
            if isinstance(outcome := parts[at % len(parts)][at // len(parts)], _Bad):
                faults.append(Fault(count, group.row, partial(self._describe, group, outcome)))
            elif self.is_counted and not self.dataset.may_divide and len(outcome) > self.group:
                fault = _Bad(0, "makes several examples, so the steps of an epoch cannot be counted. Set run.steps.")
                raise Halt(self._describe(group, fault))
            else:
                good.append((group, outcome))
                count += len(outcome) // self.group
        examples = self._examples(good)
        each = [example.tally() for _, examples in good for example in examples]
        counts = [sum(each[at : at + self.group], Counter[str]()) for at in range(0, len(each), self.group)]
        if self.shuffle and count > len(good):  # or the pieces of a document would share a step
            order = self._windows.shuffled_from(int(examples.rows[0]), count, epoch)
            examples, counts = examples.take(order), [counts[at] for at in order]
        after = reading.after and [reading.after.round, list(reading.after.taken), reading.after.start]
        return Chunk(examples, after, after is None, reading.done, tuple(faults), counts)

    def _describe(self, group: Group, bad: _Bad) -> str:
        return f"{self._windows.where(group.row, group.items[bad.nth])} {bad.fault}"

    def _examples(self, good: list[tuple[Group, list[Encoded]]]) -> Examples:
        rows = [group.row + at % self.group for group, examples in good for at in range(len(examples))]
        every = [example for _, examples in good for example in examples]
        sizes = np.array([example.size for example in every], dtype=np.int64).reshape(-1, 3)
        contents = [item for group, each in good for item in (group.items if len(each) == self.group else each)]
        openings = objects([example.opening for example in every])
        return Examples(np.array(rows, dtype=np.int64), sizes, self.group, None, objects(contents), openings)

    def _read_own(self, epoch: int, place: Place) -> _Reading | Refusal:
        windows, rows = self._windows, max(SAMPLE_ROWS, self.tokens // 128 if self.tokens else self.batch_size)
        try:
            before = windows.done(epoch, place)
            groups, after = windows.read(epoch, place, -(-rows // self.group))
            own = self._measure(groups[self.peers.rank :: self.peers.ranks])
            return _Reading(epoch, groups, after, (before, windows.done(epoch, after) if after else 1), own)
        except Refusal as refusal:  # the other ranks are waiting for this one's part
            return refusal

    def _measure(self, groups: list[Group]) -> list[list[Encoded] | _Bad]:
        """A few rows at a time, since an encoded recording is large."""
        measures, at_once = [], max(self.dataset.rows_at_once // self.group, 1)
        for some in (groups[start : start + at_once] for start in range(0, len(groups), at_once)):
            rows = [self._windows.parse(group.row, item) for group in some for item in group.items]
            with arrow.unpacking_for_now():
                encoded = list(encoded_or_bad(rows, self.dataset.encode))
                self._note_shared_inputs(rows, encoded)
            outcomes = iter(encoded)
            measures += [self._of_group(list(itertools.islice(outcomes, len(group.items)))) for group in some]
        return measures

    def _note_shared_inputs(self, rows: list[Row], outcomes: list[Outcome]) -> None:
        for row, outcome in zip(rows, outcomes, strict=True):
            if self.other_inputs and outcome and isinstance(outcome, list):
                own = input_hash(row, self.dataset.data.inputs)
                splits = [split for split, hashes in self.other_inputs.items() if own in hashes]
                outcome[0].counts.update({f"{WARNING}the input is in data.{split} too.": 1 for split in splits})

    def _of_group(self, outcomes: list[Outcome]) -> list[Encoded] | _Bad:
        """Its examples, to send to the other ranks. They keep their fields only if a row has made several."""
        examples: list[Encoded] = []
        for nth, outcome in enumerate(outcomes):
            if self.group > 1 and isinstance(outcome, list) and len(outcome) != 1:
                raise Refusal("data.stream cannot take a task that makes its groups from one row. Turn it off.")
            if len(outcomes) < self.group:
                outcome = BadRow(f"starts a group of {self.group}, but its file ends first.")
            if isinstance(outcome, BadRow):
                return _Bad(nth, str(outcome))
            examples += [replace(outcome[0], fields={})] if len(outcome) == 1 else outcome
        return examples

    def load_all(self, examples: Examples) -> list[Any]:
        assert examples.contents is not None
        pairs = zip(examples.rows.tolist(), examples.contents, strict=True)
        rows, loaded = [self._windows.parse(row, item) for row, item in pairs if not isinstance(item, Encoded)], []
        with arrow.unpacking_for_now():
            again = iter(self.dataset.encode(rows) if rows else ())
            for (row, epoch), item in zip(examples.with_epochs(), examples.contents, strict=True):
                fields = dict((item if isinstance(item, Encoded) else next(again)[0]).fields)
                reseed(self.seed, Purpose.EXAMPLE, epoch, row // self.group, held=self.generators)
                loaded.append(self.dataset.load(partial(_stored, row, fields), row))
        return loaded

    @cached_property
    def worst(self) -> Examples:
        """A step of the sample's longest group, with its text repeated if the task allows."""
        longest = self.known.longest(1)
        assert longest.contents is not None
        if self.unit == "tokens" and not isinstance(longest.contents[0], Encoded):
            rows = list(map(self._windows.parse, longest.rows.tolist(), longest.contents))
            if grown := stretched(rows, self.dataset.data, self.dataset.encode, self._planned_words):
                longest = replace(longest, contents=objects(grown[0]), sizes=np.array(grown[1], dtype=np.int64))
        copies = self.tokens // int(self.costs(longest)[0]) + 1 if self.tokens else self.usual_groups
        return joined([longest.take([0] * copies), self.known])

    @property
    def _planned_words(self) -> int:
        """A plan for the model's own limit would suit few streams. A longer row gets a new plan when it comes."""
        return _USUAL_WORDS if (most := self.dataset.data.max_length) == "auto" else most

    def first_rows(self, count: int) -> Examples:
        """The first examples of the first file, where lines are quick to count."""
        groups = Windows(self._windows.files, self.group, self.seed, shuffle=False).read(0, Place(), count)[0]
        measures = zip(groups, self._measure(groups), strict=True)
        return self._examples([(group, each) for group, each in measures if isinstance(each, list)]).first(count)

    @cached_property
    def count(self) -> int | None:
        if not self.is_counted:
            return None
        files = self._windows.files
        key = ["rows", [(file.table.path, cache.stamp(file.table.path)) for file in files], self.dataset.data]
        rows = int(cache.remember([key, self._sketch], partial(pieces.count_rows, files)))
        if not self.dataset.may_divide:
            return rows
        return rows + int(self.dataset.remember("further examples", self._count_further))

    def _count_further(self) -> int:
        def chunks() -> Iterator[tuple[list[Row]]]:
            rows = pieces.rows_of(self._windows.files, "to count the examples of its rows, since run.steps is not set")
            while some := list(itertools.islice(rows, self.dataset.rows_at_once)):
                yield (some,)

        return sum(in_parallel(self.dataset.further_examples, chunks(), self.dataset.data.workers != 0 and cores()))

    @cached_property
    def known(self) -> Examples:
        known = super().known
        if self.shuffle and not self.dataset.data.ignores("order"):
            check_mixed(self._windows, self.dataset.data, self._sketch)
        return known

    @cached_property
    def _sketch(self) -> str:
        return checksums.sketch(list(readers.tables(self.dataset.data, "train")))

    @cached_property
    def notes(self) -> Notes:
        """The notes on the sample. The fingerprint has all that decides which rows there are."""
        data, encodings = self.dataset.data, readers.encodings_of(file.table for file in self._windows.files[:16])
        reading = [data.max_rows.train, data.separator, data.quotes, data.columns, data.inputs, data.target]
        fingerprint = cache.key_of(self._sketch, reading, list(encodings.values()))
        counts = sum((counts for chunk in self.sample for counts in chunk.counts), Counter[str]())
        return Notes.of_counts(counts, fingerprint=fingerprint, encodings=encodings)

    def notes_until(self, cursor: Cursor) -> Notes:
        return Notes.of_counts(cursor.get("counts", {}))

    def where(self, row: int) -> str:
        return self._windows.where(row)


def _stored(own: int, fields: Example, row: int) -> Example:
    if row != own:
        raise Refusal("This task loads an example from several rows, which data.stream cannot give. Turn it off.")
    return fields
