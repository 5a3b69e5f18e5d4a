"""Encoded rows in a memory-mapped Arrow file, which all ranks of a node share. prepare.py writes it.

A split that is prepared by reference has no recordings there, but the cells from which loading encodes them again.
"""

import copy
import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from samestep.configs.schema import Data, Split
from samestep.data import cache, readers
from samestep.data.cache import hold
from samestep.data.readers import arrow
from samestep.data.readers.row import WHOLE_FILE, Row, place
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.encoded import Encode, Encoded
from samestep.data.sources.examples import Examples, Ints, objects
from samestep.data.sources.source import Cursor, Notes

Example = dict[str, Any]
Stored = Callable[[int], Example]

# The columns of index.npy, after the three of a Size.
FILE, LINE, NTH, TRUNCATED, INPUT, ROW_NUMBER = range(3, 9)
# Columns of examples.arrow beside the examples' fields.
OPENING, CLASS_NAME = "(opening)", "(class)"
_ROW = "row to encode"


class TableSource(DatasetSource):
    """The source of a prepared table, which knows each example's size, file and line."""

    dataset: "Prepared"

    @cached_property
    def known(self) -> Examples:
        return Examples(np.arange(len(self)), self.dataset.index[:, :FILE], self.group)

    def read(self, cursor: Cursor, groups: int) -> tuple[Examples, Cursor]:
        examples, after = super().read(cursor, groups)
        return self._with_openings(examples), after

    @property
    def specimen(self) -> Examples:
        return self._with_openings(super().specimen)

    def _with_openings(self, examples: Examples) -> Examples:
        return replace(examples, openings=objects([self.dataset.cell(row, OPENING) for row in examples.rows]))

    def where(self, row: int) -> str:
        file, line = self.dataset.index[row, [FILE, LINE]]
        return place(self.dataset.facts["files"][file], line)

    @property
    def media(self) -> list[Path]:
        return list(map(Path, self.dataset.facts["media"]))

    def own_file(self, row: int) -> str | None:
        return self.where(row) if self.dataset.index[row, LINE] == WHOLE_FILE else None

    @property
    def starts_row(self) -> Any:
        return self.dataset.index[:, NTH] == 0

    @property
    def row_numbers(self) -> list[int]:
        """For each example, which of the split's rows it was made of. Bad rows count too. A line may hold many."""
        return list(self.dataset.index[:, ROW_NUMBER].tolist())

    def of_entry(self, entry: int) -> Self:
        """The rows that come from one entry of the split's setting."""
        return self.take(np.flatnonzero(np.array(self.dataset.facts["entries"])[self.dataset.index[:, FILE]] == entry))

    @cached_property
    def notes(self) -> Notes:
        dataset, facts = self.dataset, self.dataset.facts
        return Notes.of_counts(
            facts["counts"],
            **{name: facts[name] for name in ("fingerprint", "optional_cells", "gaps", "faults", "encodings")},
            truncated=int(dataset.index[:, TRUNCATED].sum()),
            classes=Counter(filter(None, dataset.column(CLASS_NAME))),
            input_hashes=dataset.index[:, INPUT],
        )

    def take(self, rows: Ints) -> Self:
        return replace(self, dataset=self.dataset.take(rows))


class Prepared:
    """A map-style dataset of dicts. `load` makes an example from the stored ones."""

    def __init__(self, folder: Path, load: Callable[[Stored, int], Example]) -> None:
        self.folder, self._load, self._held = folder, load, hold(folder)
        self.facts = json.loads((folder / "notes.json").read_text())
        self.index: Ints = np.asarray(np.load(folder / "index.npy", mmap_mode="r"))
        self._rows: Ints = np.arange(len(self.index))
        reader = pa.ipc.open_file(pa.memory_map(str(folder / "examples.arrow")))
        self._chunks = [reader.get_batch(at) for at in range(reader.num_record_batches)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])
        self.fields = [name for name in reader.schema.names if name not in (OPENING, CLASS_NAME)]
        self.longest_answer: int = self.facts["longest_answer"]
        self._added: dict[str, list[Any]] = {}

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Example:
        return self._load(self._stored, row)

    def cell(self, row: int, name: str) -> Any:
        stored = self._rows[row]
        at = int(self._starts.searchsorted(stored, side="right")) - 1
        return self._chunks[at][name][stored - self._starts[at]].as_py()

    def _stored(self, row: int) -> Example:
        example = {name: self.cell(row, name) for name in self.fields}
        for name, (dtype, shape) in self.facts["arrays"].items():
            example[name] = np.frombuffer(example[name], dtype).reshape(-1, *shape)
        return example | {name: values[row] for name, values in self._added.items()}

    def column(self, name: str) -> list[Any]:
        """All values of a field that is not an array."""
        return list(pa.chunked_array([chunk[name] for chunk in self._chunks]).take(self._rows).to_pylist())

    def content_key(self) -> str:
        """The same for the same examples, wherever their files lie."""
        return cache.key_of(cache.remembered_sha256(self.folder / "examples.arrow"), self.facts["fingerprint"])

    def with_field(self, name: str, values: list[Any]) -> Self:
        whole = copy.copy(self)
        whole._added = self._added | {name: values}
        return whole

    def take(self, rows: Ints) -> Self:
        part = copy.copy(self)
        part.index, part._rows = self.index[rows], self._rows[rows]
        part._added = {name: [values[row] for row in rows] for name, values in self._added.items()}
        fingerprint = hashlib.sha256(f"{self.facts['fingerprint']}{rows.tolist()}".encode()).hexdigest()
        part.facts = self.facts | {"fingerprint": fingerprint}
        return part


def is_by_reference(data: Data, split: Split) -> bool:
    """Beside a stream. Arrow tables may embed their recordings, which then have no file to refer to."""
    if not data.stream or split == "train":
        return False
    return not {arrow.parquet_rows, arrow.dataset_rows} & set(map(readers.reader, readers.tables(data, split)))


def without_arrays(encode: Encode, rows: list[Row]) -> list[list[Encoded]]:
    def light(row: Row, nth: int, example: Encoded) -> Encoded:
        plain = {name: value for name, value in example.fields.items() if not isinstance(value, np.ndarray)}
        origin = [os.path.abspath(row.file), row.line, row.read | row.read_if_there, nth]
        return replace(example, fields=plain | {_ROW: json.dumps(origin, default=str)})

    encoded = zip(rows, encode(rows), strict=True)
    return [[light(row, nth, example) for nth, example in enumerate(examples)] for row, examples in encoded]


def with_arrays(encode: Encode, data: Data, stored: Stored, index: int) -> Example:
    example = dict(stored(index))
    file, line, cells, nth = json.loads(example.pop(_ROW))
    (encoded,) = encode([Row(file, line, cells, media_folder=data.media_folder or "")])
    return {**example, **encoded[nth].fields}
