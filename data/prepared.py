"""Rows encoded once into a memory-mapped Arrow file, which all ranks of a node share."""

import hashlib
import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.configs.errors import Refusal
from samestep.data import cache
from samestep.data.row import BadRow, Row
from samestep.data.sizes import Ints, Size

_SHOWN = 5


@dataclass(frozen=True)
class Encoded:
    """One example. Its fields are plain values, or arrays of any shape."""

    fields: dict[str, Any]
    size: Size
    tally: dict[str, int] = field(default_factory=dict)  # summed over the split, for the data report


# For each row its examples: one, unless the row is a video.
Encoder = Callable[[list[Row]], list[list[Encoded]]]


class Prepared:
    """A map-style data set of dicts."""

    def __init__(self, folder: Path) -> None:
        self.folder, notes = folder, json.loads((folder / "notes.json").read_text())
        self.fingerprint: str = notes["fingerprint"]
        self.tally: Counter[str] = Counter(notes["tally"])
        self._files: list[str] = notes["files"]
        self._arrays: dict[str, tuple[str, list[int]]] = notes["arrays"]
        index = np.load(folder / "index.npy")
        self.sizes: Ints = index[:, :3]
        self._origins: Ints = index[:, 3:]
        reader = pa.ipc.open_file(pa.memory_map(str(folder / "examples.arrow")))
        self._chunks = [reader.get_batch(at) for at in range(reader.num_record_batches)]
        self._starts = np.cumsum([0, *map(len, self._chunks)])

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, row: int) -> dict[str, Any]:
        at = int(self._starts.searchsorted(row, side="right")) - 1
        chunk = self._chunks[at]
        example = {name: chunk[name][row - self._starts[at]].as_py() for name in chunk.schema.names}
        for name, (dtype, shape) in self._arrays.items():
            example[name] = np.frombuffer(example[name], dtype).reshape(-1, *shape)
        return example

    def column(self, name: str) -> list[Any]:
        """All values of a field that is not an array."""
        return [value for chunk in self._chunks for value in chunk[name].to_pylist()]

    def where(self, row: int) -> str:
        file, line = self._origins[row]
        return f"{self._files[file]}:{line}"


def prepare(key: Any, name: str, rows: Callable[[], Iterable[Row]], encode: Encoder, chunk: int) -> Prepared:
    """Encode `rows`, `chunk` at a time, unless the cache has them under `key`."""

    def fill(folder: Path) -> None:
        writer = _Writer(folder)
        bad: list[str] = []
        source, seen = iter(rows()), 0
        while part := list(itertools.islice(source, chunk)):
            writer.add(list(_good(part, encode, bad)))
            seen += len(part)
            if len(bad) == seen >= 1000:  # a wrong column, most likely: no need to read on
                break
        if bad:
            raise Refusal(_listing(name, bad))
        if not writer.close():
            raise Refusal(f"{name} has no rows.")

    return Prepared(cache.entry(key, fill, _media_unchanged))


def _good(rows: list[Row], encode: Encoder, bad: list[str]) -> Iterator[tuple[Row, list[Encoded]]]:
    """Encode many rows at once, which is fast, and one by one where some are bad, to name them."""
    try:
        yield from zip(rows, encode(rows), strict=True)
    except BadRow as fault:
        if len(rows) == 1:
            bad.append(f"{rows[0].file}:{rows[0].line} {fault}")
        else:
            for row in rows:
                yield from _good([row], encode, bad)


def _listing(name: str, bad: list[str]) -> str:
    more = [f"and {len(bad) - _SHOWN} more."] * (len(bad) > _SHOWN)
    return "\n  ".join([f"{name} has {len(bad)} bad row{'s' * (len(bad) > 1)}:", *bad[:_SHOWN], *more])


def _stamp(path: Path) -> list[int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return [stat.st_size, stat.st_mtime_ns]


def _media_unchanged(folder: Path) -> bool:
    stamps = json.loads((folder / "media.json").read_text())
    return all(_stamp(Path(path)) == stamp for path, stamp in stamps.items())


class _Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.file: Any = None
        self.schema: Any = None
        self.index: list[Ints] = []
        self.files: dict[str, int] = {}
        self.arrays: dict[str, tuple[str, tuple[int, ...]]] = {}
        self.media: dict[str, list[int] | None] = {}
        self.tally: Counter[str] = Counter()
        self.fingerprint = hashlib.sha256()

    def add(self, rows: list[tuple[Row, list[Encoded]]]) -> None:
        records, index = [], []
        for row, examples in rows:
            self._identify(row)
            for example in examples:
                records.append({name: self._plain(name, value) for name, value in example.fields.items()})
                index.append((*example.size, self.files.setdefault(row.file, len(self.files)), row.line))
                self.tally.update(example.tally)
        if not records:
            return
        batch = pa.RecordBatch.from_pylist(records, schema=self.schema)
        if self.file is None:
            self.schema = batch.schema
            self.file = pa.ipc.new_file(str(self.folder / "examples.arrow"), self.schema)
        self.file.write_batch(batch)
        self.index.append(np.array(index, dtype=np.int64))

    def close(self) -> bool:
        """Whether there were any rows."""
        if self.file is None:
            return False
        self.file.close()
        np.save(self.folder / "index.npy", np.concatenate(self.index))
        notes = {
            "files": list(self.files),
            "arrays": self.arrays,
            "tally": self.tally,
            "fingerprint": self.fingerprint.hexdigest(),
        }
        (self.folder / "notes.json").write_text(json.dumps(notes))
        (self.folder / "media.json").write_text(json.dumps(self.media))
        return True

    def _plain(self, name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        self.arrays[name] = value.dtype.str, value.shape[1:]
        return value.tobytes()

    def _identify(self, row: Row) -> None:
        """Checkpoints store this fingerprint, so it follows the user's content and never our encoding."""
        self.fingerprint.update(json.dumps(row.read, sort_keys=True, default=str).encode())
        for path in sorted(row.media):
            self.media[str(path)] = _stamp(path)
            with path.open("rb") as file:
                self.fingerprint.update(hashlib.file_digest(file, "sha256").digest())
