"""Tasks that read rows from the user's files, and encode each once."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from samestep.configs import Refusal, Split
from samestep.configs.schema import ROWS, settings_with
from samestep.data import cache, readers
from samestep.data.privacy import among
from samestep.data.readers import checksums
from samestep.data.readers.row import BadRow, Row
from samestep.data.sources.encoded import Encoded
from samestep.data.sources.prepare import prepare
from samestep.data.sources.prepared import Example, Prepared, Stored, is_by_reference, with_arrays, without_arrays
from samestep.data.sources.stream import StreamedTable
from samestep.data.sources.survey import survey
from samestep.trainer.tasks.task import Task


class TableTask(Task):
    """Write `encode` in place of `dataset`."""

    rows_at_once = 512  # for `encode`

    #: A method (row) that says whether `encode` may make several examples of it, so that a stream can count them.
    may_divide: Callable[[Row], bool] | None = None

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        """Each row's examples. May raise BadRow. Test rows have no target."""
        raise Refusal(f"{type(self).__name__} needs a method encode(self, rows, split).")

    def cache_key(self) -> Any:
        """All that `encode` depends on besides the config, as a JSON value."""
        return None

    def load_example(self, stored: Stored, index: int, split: Split) -> Example:
        """What `collate` gets. `stored(index)` has the fields that `encode` gave. Random augmentation belongs here."""
        return stored(index)

    def dataset(self, split: Split) -> Any:
        self._check_split(split)
        if not self.config.data.paths(split):
            return None
        self._note_rows(split, dataset := self._table(split))
        return dataset

    def _check_split(self, split: Split) -> None:
        """Refuse what is wrong whatever the rows are, before they are read."""

    def _note_rows(self, split: Split, dataset: Prepared | StreamedTable) -> None:
        """Fit the model to what the rows hold."""

    def _table(self, split: Split) -> Prepared | StreamedTable:
        data = self.config.data
        encode = functools.partial(self.encode, split=split)
        is_light = self.length_unit == "frames" and is_by_reference(data, split)  # no recording goes to the cache

        def load(stored: Stored, index: int) -> Example:
            whole = functools.partial(with_arrays, encode, data, stored) if is_light else stored
            return self.load_example(whole, index, split)

        if self._is_streamed(split):
            return StreamedTable(data, encode, load, self.rows_at_once, self.may_divide, self._remember_encoded)
        group = self.config.batch.group if data.skip_bad and self.group == 1 else 1  # a video is whole groups
        key = [self._key(split), self.cache_key(), is_light]
        kept = functools.partial(without_arrays, encode) if is_light else encode
        return Prepared(prepare(key, data, split, kept, self.rows_at_once, group, self.config.seed), load)

    def _remember_encoded(self, name: str, compute: Callable[[], Any]) -> Any:
        return self.remember("train", [name, self.cache_key()], compute)

    def _is_streamed(self, split: Split) -> bool:
        return self.config.data.stream and split == "train"

    def fetch_files(self, splits: Sequence[Split]) -> None:
        for split in splits:
            readers.download(self.config.data, split)

    def rows(self, split: Split) -> Iterator[Row]:
        """A split's rows or, of a stream, a sample."""
        return survey(self.config.data) if self._is_streamed(split) else readers.rows(self.config.data, split)

    def first_rows_of(self, file: str, split: Split) -> list[Row]:
        """A few, which show what kind of rows one of a split's files has."""
        return readers.first_rows(file, self.config.data, split)

    @property
    def target(self) -> str:
        if self.config.data.target is None:
            raise Refusal(f"Task {self.config.task} needs data.target, the name of the target column.")
        return self.config.data.target

    def only_input(self, kind: str) -> str:
        """The input column of a task that takes one, which holds this `kind` of thing, and no text before it."""
        data = self.config.data
        if data.inputs[1:] or data.prefix or data.template:
            raise Refusal(
                f"Task {self.config.task} takes one column of {kind} as data.input, and no prefix or template."
            )
        return data.inputs[0]

    def leave_out(self, part: str, fault: str) -> dict[str, int]:
        """Refuse or count a part of a row that goes unused. It is a bad row, unless `data.ignore` names that part.

        `fault` completes "FILE:LINE", and the result is for `Encoded.counts`.
        """
        if not self.config.data.ignores(part):
            raise BadRow(f"{fault} If that is meant, set data.ignore=[{', '.join([*self.config.data.ignore, part])}].")
        return {f"rows with {part} ignored": 1}

    def remember(self, split: Split, key: Any, compute: Callable[[], Any]) -> Any:
        """A JSON value that is computed once from a split's rows. `key` names it, and whatever else it depends on."""
        return cache.remember([self._key(split), key], compute, among(self.config.data.paths(split)))

    def count_values(self, split: Split, key: Any, read: Callable[[Row], Iterable[str]]) -> dict[str, int]:
        """How often `read` yields each string, such as a label, over a split's rows. It is remembered under `key`."""

        def scan() -> dict[str, int]:
            counts = Counter[str]()
            for row in self.rows(split):
                try:
                    for value in read(row):
                        counts[value] += 1
                except BadRow:  # encoding names these rows later
                    continue
            return dict(sorted(counts.items()))

        return dict(self.remember(split, key, scan))

    def _digest(self, split: Split) -> list[str]:
        data = self.config.data
        if (key := (split, *data.paths(split))) not in self._digests:
            if self._is_streamed(split):
                tables = list(readers.tables(data, split))
                self._digests[key] = [checksums.sketch(tables), *(os.path.abspath(table.path) for table in tables)]
            else:
                self._digests[key] = checksums.digest(data, split)
        return self._digests[key]

    @functools.cached_property
    def _digests(self) -> dict[tuple[str, ...], list[str]]:
        return {}

    def _key(self, split: Split) -> Any:
        data = self.config.data
        reading = settings_with(ROWS, self.config)
        reading = {key: value for key, value in reading.items() if not key.startswith("data.max_rows.")}
        reading["max_rows"] = getattr(data.max_rows, split)
        mixed = data.mixed() if data.weights and split == "train" else ()
        reading["weights"] = [len(list(readers.tables(each, split))) for each in mixed]  # only which files go together
        more = None if self.capabilities.is_self_contained else [self.config.model, self.config.seed]
        return [self.capabilities.code, more, split, self._digest(split), reading]
