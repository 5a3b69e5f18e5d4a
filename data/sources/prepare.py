"""Encoding a split's rows once, into the cache. Any process may make a `Part`; one `Writer` takes them in order."""

import contextlib
import functools
import hashlib
import itertools
import json
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from samestep.configs import Refusal
from samestep.configs.schema import Data, Split
from samestep.data import cache, readers
from samestep.data.cache import make_room
from samestep.data.generators import Purpose, keeping_rng_state, reseed
from samestep.data.privacy import among
from samestep.data.processes import cores, in_parallel
from samestep.data.readers.arrow import unpacked_media
from samestep.data.readers.row import BLANK, BadRow, Row, place
from samestep.data.sources.encoded import Encode, Outcome, TokenCounts, bad_rows_refusal, encoded_or_bad
from samestep.data.sources.examples import Ints
from samestep.data.sources.prepared import CLASS_NAME, FILE, OPENING, ROW_NUMBER
from samestep.wording import counted

_SHOWN = 5
_MEDIA = 256  # files that stand for all


def prepare(key: Any, data: Data, split: Split, encode: Encode, chunk: int, group: int, seed: int) -> Path:
    """The cache entry that `Prepared` reads. `chunk` rows are encoded at once, and `group` rows skipped together."""
    name, size = f"data.{split} ({', '.join(data.paths(split))})", max(chunk // group, 1) * group

    def chunks() -> Iterator[tuple[int, list[Row]]]:
        for source, remaining in enumerate(readers.sources(data, split)):
            while rows := list(itertools.islice(remaining, size)):
                yield source, rows

    def part(source: int, rows: list[Row]) -> Part:
        reseed(seed, Purpose.SETUP, source, rows[0].line)  # the same in whichever process
        return part_of(source, rows, _whole_groups(list(encoded_or_bad(rows, encode)), group), data.inputs)

    def fill(folder: Path) -> None:
        writer, told = Writer(folder), time.monotonic()
        with (
            keeping_rng_state(),
            contextlib.closing(in_parallel(part, chunks(), data.workers != 0 and cores())) as parts,
        ):
            for each in parts:
                writer.add(each)
                if writer.bad == writer.rows >= 1000 and not data.skip_bad:  # a wrong column, most likely
                    break
                if time.monotonic() - told > cache.NEWS_EVERY:
                    cache.tell(folder, f"Preparing {name}: {writer.rows:,} rows so far")
                    told = time.monotonic()
        if writer.bad and not (data.skip_bad and writer.examples):
            heading = f"{name} has {counted(writer.bad, 'bad row')}:"
            raise bad_rows_refusal(heading, writer.faults(), bool(writer.examples))
        if not writer.examples:
            raise Refusal(f"{name} has no rows.")
        writer.close(readers.encodings(data, split))

    def origins(folder: Path) -> list[Path]:
        return among(data.paths(split)) + list(map(Path, json.loads((folder / "notes.json").read_text())["media"]))

    folder = cache.entry([key, group], fill, media_unchanged, origins)
    make_room(cache.root())
    return folder


def _whole_groups(outcomes: list[Outcome], group: int) -> list[Outcome]:
    spoilt = {at // group for at, outcome in enumerate(outcomes) if isinstance(outcome, BadRow)}
    fellow = BadRow("is in a group with a bad row.")
    return [o if isinstance(o, BadRow) or at // group not in spoilt else fellow for at, o in enumerate(outcomes)]


_as_json = json.JSONEncoder(sort_keys=True, default=str).encode


@dataclass
class Part:
    """Some rows, ready to be written. It counts rows, examples and files from its own first."""

    rows: int
    source: int
    batch: Any = None
    index: Ints = field(default_factory=lambda: np.zeros((0, ROW_NUMBER + 1), dtype=np.int64))
    files: dict[str, int] = field(default_factory=dict)
    arrays: dict[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict)
    media: dict[str, list[int] | None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    longest_answer: int = 0
    bad: list[tuple[int, str, str]] = field(default_factory=list)  # the examples before it, its place and its fault
    # Checkpoints store hashes of these, so they follow the user's content: not our encoding, and not where media lie.
    content: str = ""
    optional: list[tuple[int, str]] = field(default_factory=list)


def part_of(source: int, rows: list[Row], outcomes: list[Outcome], inputs: list[str]) -> Part:
    part, records, index, content = Part(len(rows), source), list[dict[str, Any]](), [], []
    for number, (row, outcome) in enumerate(zip(rows, outcomes, strict=True)):
        if row.media:  # those that were unpacked from the table itself may leave the cache
            kept = (path for path in row.media.values() if path.parent != unpacked_media())
            part.media |= {str(path): cache.stamp(path) for path in kept}
        if isinstance(outcome, BadRow):
            part.bad.append((len(records), place(row.file, row.line), str(outcome)))
            continue
        cells, optional = _by_content(row)
        content.append(_as_json(cells))
        if optional:
            part.optional.append((len(records), _as_json(optional)))
        file, identity = part.files.setdefault(row.file, len(part.files)), input_hash(row, inputs)
        for nth, example in enumerate(outcome):
            records.append(example.fields | {OPENING: example.opening, CLASS_NAME: example.class_name or ""})
            part.longest_answer = max(part.longest_answer, example.answer)
            index.append(
                (*example.size, file, row.line, nth, TokenCounts.among(example.counts).truncated, identity, number)
            )
            part.counts.update(example.tally())
    part.content = "".join(content)
    if records:
        columns = {name: _plain(part, name, [record.get(name) for record in records]) for name in records[0]}
        part.batch, part.index = pa.RecordBatch.from_pydict(columns), np.array(index, dtype=np.int64)
    return part


def input_hash(row: Row, inputs: list[str]) -> int:
    """A hash of the input of a row that has been encoded.

    Rows that ask the same have the same, whatever their targets.
    """
    cells, optional = _by_content(row)
    given = repr([*map(cells.get, inputs), *optional.items()]).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(given, digest_size=7).digest())


def _plain(part: Part, name: str, values: list[Any]) -> list[Any]:
    if (array := next((value for value in values if isinstance(value, np.ndarray)), None)) is None:
        return values
    part.arrays[name] = array.dtype.str, array.shape[1:]
    return [value.tobytes() if isinstance(value, np.ndarray) else value for value in values]


@functools.lru_cache(1024)  # many rows may be segments of one recording
def _checksum(path: Path, stamp: str) -> str:
    return cache.sha256_of(path)


def _by_content(row: Row) -> tuple[Any, Any]:
    """What was read of a row, with checksums in place of the names of media."""
    if not row.media:
        return row.read, row.read_if_there
    digests = {cell: _checksum(path, str(cache.stamp(path))) for cell, path in row.media.items()}

    def content(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: content(item) for key, item in value.items()}
        return list(map(content, value)) if isinstance(value, list) else digests.get(str(value), value)

    return content(row.read), content(row.read_if_there)


def media_unchanged(folder: Path) -> bool:
    return all(cache.stamp(path) == stamp for path, stamp in json.loads((folder / "media.json").read_text()).items())


class Writer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.rows = self.examples = self.bad = self._longest_answer = 0
        self.gaps: list[int] = []
        self._faults: dict[str, tuple[str, int]] = {}  # where each of the first few came first, and how often
        self._file: Any = None
        self._schema: Any = None
        self._index: list[Ints] = []
        self._files: dict[tuple[str, int], int] = {}  # by name and source
        self._arrays: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._media: dict[str, list[int] | None] = {}
        self._counts: Counter[str] = Counter()
        self._fingerprint, self._optional = hashlib.sha256(), hashlib.sha256()

    def add(self, part: Part) -> None:
        part.index[:, ROW_NUMBER] += self.rows
        self.rows += part.rows
        self._media |= part.media
        self._arrays |= part.arrays
        self._counts.update(part.counts)
        self._longest_answer = max(self._longest_answer, part.longest_answer)
        self._fingerprint.update(part.content.encode())
        for before, cells in part.optional:
            self._optional.update(f"[{self.examples + before}, {cells}]".encode())
        for before, where, fault in part.bad:
            self._skip(self.examples + before, where, fault)
        if part.batch is None:
            return
        if self._file is None:
            self._schema = part.batch.schema
            self._file = pa.ipc.new_file(str(self.folder / "examples.arrow"), self._schema)
        is_alike = part.batch.schema == self._schema
        self._file.write_batch(
            part.batch if is_alike else pa.RecordBatch.from_pylist(part.batch.to_pylist(), self._schema)
        )
        files = np.array([self._files.setdefault((file, part.source), len(self._files)) for file in part.files])
        part.index[:, FILE] = files[part.index[:, FILE]]
        self._index.append(part.index)
        self.examples += len(part.index)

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
        has_optional = self._optional.digest() != hashlib.sha256().digest()
        notes = {
            "files": [file for file, _ in self._files],
            "entries": [source for _, source in self._files],
            "arrays": self._arrays,
            "counts": self._counts,
            "longest_answer": self._longest_answer,
            "media": list(self._media)[:: len(self._media) // _MEDIA + 1],
            "gaps": self.gaps,
            "faults": self.faults(),
            "encodings": encodings,
            "fingerprint": self._fingerprint.hexdigest(),
            "optional_cells": self._optional.hexdigest() if has_optional else None,
        }
        (self.folder / "notes.json").write_text(json.dumps(notes))
        (self.folder / "media.json").write_text(json.dumps(self._media))

    def _skip(self, before: int, where: str, fault: str) -> None:
        self.gaps.append(before)
        self.bad += fault != BLANK
        if fault in self._faults or len(self._faults) < _SHOWN:
            first, count = self._faults.get(fault, (where, 0))
            self._faults[fault] = first, count + 1
