"""Encoding a split's rows once, into the cache, and naming the bad ones."""

import functools
import hashlib
import itertools
import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.configs import Refusal
from samestep.configs.schema import Data, Split
from samestep.data import cache, readers
from samestep.data.cache_limit import make_room
from samestep.data.readers.arrow import unpacked_media
from samestep.data.readers.row import BLANK, BadRow, Row, place
from samestep.data.sources.examples import Ints, Size
from samestep.wording import counted

_SHOWN = 5


@dataclass(frozen=True)
class Encoded:
    """One example. Its fields are plain values, or arrays of any shape."""

    fields: dict[str, Any]
    size: Size
    counts: dict[str, int] = field(default_factory=dict)  # summed over the split, for the data report


Outcome = list[Encoded] | BadRow
Encode = Callable[[list[Row]], list[list[Encoded]]]  # for each row its examples: one, unless it is a video


def prepare(key: Any, data: Data, split: Split, encode: Encode, chunk: int, group: int) -> Path:
    """The cache entry that `Prepared` reads. `chunk` rows are encoded at once, and `group` rows skipped together."""
    name = f"data.{split} ({', '.join(data.paths(split))})"

    def fill(folder: Path) -> None:
        writer, remaining, seen, told = _Writer(folder, data.inputs), readers.rows(data, split), 0, time.monotonic()
        while rows := list(itertools.islice(remaining, max(chunk // group, 1) * group)):
            writer.add(rows, _whole_groups(list(_encoded(rows, encode)), group))
            seen += len(rows)
            if writer.bad == seen >= 1000 and not data.skip_bad:  # a wrong column, most likely
                break
            if time.monotonic() - told > cache.NEWS_EVERY:
                cache.tell(folder, f"Preparing {name}: {seen:,} rows so far")
                told = time.monotonic()
        if writer.bad and not (data.skip_bad and writer.examples):
            way_out = "\nFix them, or set data.skip_bad=true to go on without them." if writer.examples else ""
            raise Refusal("\n  ".join([f"{name} has {counted(writer.bad, 'bad row')}:", *writer.faults()]) + way_out)
        if not writer.examples:
            raise Refusal(f"{name} has no rows.")
        writer.close(readers.encodings(data, split))

    folder = cache.entry([key, group], fill, _media_unchanged)
    make_room(cache.root())
    return folder


def _encoded(rows: list[Row], encode: Encode) -> Iterator[Outcome]:
    """Many rows at once, which is fast, and by halves where some are bad, to name them."""
    try:
        yield from encode(rows)
    except BadRow as fault:
        if len(rows) == 1:
            yield fault.with_traceback(None)
        else:
            yield from _encoded(rows[: len(rows) // 2], encode)
            yield from _encoded(rows[len(rows) // 2 :], encode)


def _whole_groups(outcomes: list[Outcome], group: int) -> list[Outcome]:
    spoilt = {at // group for at, outcome in enumerate(outcomes) if isinstance(outcome, BadRow)}
    fellow = BadRow("is in a group with a bad row.")
    return [o if isinstance(o, BadRow) or at // group not in spoilt else fellow for at, o in enumerate(outcomes)]


def _media_unchanged(folder: Path) -> bool:
    return all(cache.stamp(path) == stamp for path, stamp in json.loads((folder / "media.json").read_text()).items())


class _Writer:
    def __init__(self, folder: Path, inputs: list[str]) -> None:
        self.folder, self.inputs = folder, inputs
        self.examples = self.bad = 0
        self.gaps: list[int] = []
        self._faults: dict[str, tuple[str, int]] = {}  # where each of the first few came first, and how often
        self._file: Any = None
        self._schema: Any = None
        self._index: list[Ints] = []
        self._files: dict[str, int] = {}
        self._arrays: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._media: dict[str, list[int] | None] = {}
        self._unpacked = unpacked_media()
        self._counts: Counter[str] = Counter()
        self._fingerprint, self._optional = hashlib.sha256(), hashlib.sha256()
        self._checksum = functools.lru_cache(1024)(cache.sha256_of)  # many rows may be segments of one recording

    def add(self, rows: list[Row], outcomes: list[Outcome]) -> None:
        records, index = [], []
        for row, outcome in zip(rows, outcomes, strict=True):
            # Media that were unpacked from the table itself may leave the cache.
            self._media |= {
                str(path): cache.stamp(path) for path in row.media.values() if path.parent != self._unpacked
            }
            if isinstance(outcome, BadRow):
                self._skip(row, str(outcome))
                continue
            origin, identity = (self._files.setdefault(row.file, len(self._files)), row.line), self._identify(row)
            for nth, example in enumerate(outcome):
                records.append({name: self._plain(name, value) for name, value in example.fields.items()})
                index.append((*example.size, *origin, nth, example.counts.pop("truncated", 0), identity))
                self._counts.update(example.counts)
            self.examples += len(outcome)
        if not records:
            return
        batch = pa.RecordBatch.from_pylist(records, schema=self._schema)
        if self._file is None:
            self._schema = batch.schema
            self._file = pa.ipc.new_file(str(self.folder / "examples.arrow"), self._schema)
        self._file.write_batch(batch)
        self._index.append(np.array(index, dtype=np.int64))

    def faults(self) -> list[str]:
        lines = [
            f"{first} (and {count - 1:,} more) {fault}" if count > 1 else f"{first} {fault}"
            for fault, (first, count) in self._faults.items()
        ]
        others = len(self.gaps) - sum(count for _, count in self._faults.values())
        return [*lines, f"and {others:,} more."] if others else lines

    def close(self, encodings: dict[str, str]) -> None:
        self._file.close()
        np.save(self.folder / "index.npy", np.concatenate(self._index))
        notes: dict[str, Any] = {
            "files": list(self._files),
            "arrays": self._arrays,
            "counts": self._counts,
            "gaps": self.gaps,
        }
        notes |= {"faults": self.faults(), "fingerprint": self._fingerprint.hexdigest(), "encodings": encodings}
        notes["optional_cells"] = (
            self._optional.hexdigest() if self._optional.digest() != hashlib.sha256().digest() else None
        )
        (self.folder / "notes.json").write_text(json.dumps(notes))
        (self.folder / "media.json").write_text(json.dumps(self._media))

    def _skip(self, row: Row, fault: str) -> None:
        self.gaps.append(self.examples)
        self.bad += fault != BLANK
        if fault in self._faults or len(self._faults) < _SHOWN:
            first, count = self._faults.get(fault, (place(row.file, row.line), 0))
            self._faults[fault] = first, count + 1

    def _plain(self, name: str, value: Any) -> Any:
        if not isinstance(value, np.ndarray):
            return value
        self._arrays[name] = value.dtype.str, value.shape[1:]
        return value.tobytes()

    def _identify(self, row: Row) -> int:
        """Add the row to the fingerprint, and return a hash of its inputs.

        Checkpoints store the fingerprint, so it follows the user's content: not our encoding, and not where media lie.
        """
        digests = {cell: self._checksum(path) for cell, path in row.media.items()}

        def content(value: Any) -> Any:
            if isinstance(value, dict):
                return {key: content(item) for key, item in value.items()}
            return list(map(content, value)) if isinstance(value, list) else digests.get(str(value), value)

        cells, optional = (content(read) if digests else read for read in (row.read, row.read_if_there))
        self._fingerprint.update(json.dumps(cells, sort_keys=True, default=str).encode())
        if optional:
            self._optional.update(json.dumps([self.examples, optional], sort_keys=True, default=str).encode())
        inputs = repr([*map(cells.get, self.inputs), *optional.items()]).encode(errors="backslashreplace")
        return int.from_bytes(hashlib.blake2b(inputs, digest_size=7).digest())
