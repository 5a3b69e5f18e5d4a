"""Encoded rows in a memory-mapped Arrow file, which all ranks of a node share. prepare.py writes it."""

import copy
import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from samestep.data.cache_limit import hold
from samestep.data.sizes import Ints

# The columns of index.npy, after the three of a Size.
FILE, LINE, NTH, CUT, INPUT = range(3, 8)


class Prepared:
    """A map-style data set of dicts."""

    def __init__(self, folder: Path) -> None:
        self.folder, notes = folder, json.loads((folder / "notes.json").read_text())
        self._held = hold(folder)
        self.fingerprint: str = notes["fingerprint"]
        self.tally: Counter[str] = Counter(notes["tally"])
        self.gaps: list[int] = notes["gaps"]  # for each skipped row, how many examples came before it
        self.faults: list[str] = notes["faults"]  # of the first few skipped rows
        self.encodings: dict[str, str] = notes["encodings"]  # of the files that are not UTF-8
        self._files: list[str] = notes["files"]
        self._arrays: dict[str, tuple[str, list[int]]] = notes["arrays"]
        self._index: Ints = np.load(folder / "index.npy")
        self._rows: Ints = np.arange(len(self._index))
        reader = pa.ipc.open_file(pa.memory_map(str(folder / "examples.arrow")))
        self._chunks = [reader.get_batch(at) for at in range(reader.num_record_batches)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> dict[str, Any]:
        stored = self._rows[row]
        at = int(self._starts.searchsorted(stored, side="right")) - 1
        chunk = self._chunks[at]
        example = {name: chunk[name][stored - self._starts[at]].as_py() for name in chunk.schema.names}
        for name, (dtype, shape) in self._arrays.items():
            example[name] = np.frombuffer(example[name], dtype).reshape(-1, *shape)
        return example

    @property
    def sizes(self) -> Ints:
        return self._index[:, :FILE]

    @property
    def truncated(self) -> int:
        return int(self._index[:, CUT].sum())

    @property
    def starts_row(self) -> Any:
        """For each example, whether it is the first that its row of the file gave."""
        return self._index[:, NTH] == 0

    @property
    def input_hashes(self) -> Ints:
        return self._index[:, INPUT]

    def column(self, name: str) -> list[Any]:
        """All values of a field that is not an array."""
        return list(pa.chunked_array([chunk[name] for chunk in self._chunks]).take(self._rows).to_pylist())

    def where(self, row: int) -> str:
        return f"{self._files[self._index[row, FILE]]}:{self._index[row, LINE]}"

    def take(self, rows: Ints) -> Self:
        part = copy.copy(self)
        part._index, part._rows = self._index[rows], self._rows[rows]
        part.fingerprint = hashlib.sha256(f"{self.fingerprint}{rows.tolist()}".encode()).hexdigest()
        return part
