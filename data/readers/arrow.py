"""Parquet files, and the datasets of the `datasets` library, in a folder or on the hub."""

import contextlib
import functools
import hashlib
import itertools
import json
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.configs import Refusal
from samestep.data import cache, hub
from samestep.data.readers.row import Row
from samestep.data.readers.table_file import HUB, TableFile
from samestep.text_files import replace_file

_BATCH, _BATCH_BYTES = 256, 2**18  # at most. A row keeps all of its batch in memory

_scratch = ContextVar[Path | None]("scratch", default=None)


def parquet_rows(table: TableFile, start: int = 0, end: int | None = None) -> Iterator[Row]:
    with _parquet(table) as file:
        counts, sizes = zip(*_row_groups(file) or [(0, 0)], strict=True)
        edges = [0, *itertools.accumulate(counts)]
        wanted = [at for at in range(len(counts)) if edges[at + 1] > start and (end is None or edges[at] < end)]
        if wanted:  # no threads, since a forked process may go on reading
            batches = file.iter_batches(_batch(edges[-1], sum(sizes)), wanted, use_threads=False)
            yield from _rows(table, file.schema_arrow, batches, edges[wanted[0]], range(start, end or edges[-1]))


def row_groups(table: TableFile) -> list[tuple[int, int]]:
    """The rows and the bytes of each."""
    with _parquet(table) as file:
        return _row_groups(file)


def _row_groups(file: Any) -> list[tuple[int, int]]:
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    return [(group.num_rows, group.total_byte_size) for group in groups]


def _batch(rows: int, size: int) -> int:
    return min(max(_BATCH_BYTES * rows // max(size, 1), 1), _BATCH)


@contextlib.contextmanager
def _parquet(table: TableFile) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with table.binary() if table.path.lower().endswith(".gz") else pyarrow.OSFile(table.path) as binary:
            yield pyarrow.parquet.ParquetFile(binary, buffer_size=2**18, pre_buffer=False)
    except pyarrow.ArrowException as error:
        raise Refusal(f"{table.path} is not a whole Parquet file: {error}") from None


def dataset_rows(table: TableFile) -> Iterator[Row]:
    return rows_of(table, dataset(table))


def rows_of(table: TableFile, found: Any, start: int = 0, end: int | None = None) -> Iterator[Row]:
    """The rows of a `datasets.Dataset`."""
    wanted, size = range(start, len(found) if end is None else end), _batch(len(found), found.data.nbytes)
    in_arrow = found.with_format("arrow")
    batches = (in_arrow[at : at + size] for at in wanted[::size])
    return _rows(table, found.features.arrow_schema, batches, start, wanted)


def dataset(table: TableFile) -> Any:
    import datasets

    try:
        whole = _from_hub(table.path) if table.path.startswith(HUB) else datasets.load_from_disk(table.path)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise Refusal(f"data.{table.split} is {table.path}, which cannot be loaded: {error}".splitlines()[0]) from None
    return whole[table.choose(list(whole), "split")] if isinstance(whole, dict) else whole


@functools.cache
def _from_hub(path: str) -> Any:
    name, _, config = path.removeprefix(HUB).removeprefix("//datasets/").partition(":")
    return hub.load_dataset(name, config or None)


def _rows(table: TableFile, schema: Any, batches: Iterable[Any], before: int, wanted: range) -> Iterator[Row]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    for batch in batches:
        column = functools.cache(functools.partial(_column, batch))
        for number in range(max(wanted.start, before), min(wanted.stop, before + batch.num_rows)):
            yield Row(table.path, number + 1, _Cells(schema.names, features, column, number - before))
        if (before := before + batch.num_rows) >= wanted.stop:
            return


def _column(batch: Any, name: str) -> list[Any]:
    try:
        return list(batch.column(name).to_pylist())
    except OverflowError:  # dates beyond Python's, which databases use for "never"
        return list(batch.column(name).cast("string").to_pylist())


@dataclass
class _Cells(Mapping[str, Any]):
    """A column is only decoded once a task reads it: it may hold media."""

    names: list[str]
    features: dict[str, Any]
    column: Callable[[str], list[Any]]
    at: int

    def __getitem__(self, name: str) -> Any:
        return _cell(self.column(name)[self.at], self.features.get(name))

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.names else default

    def __contains__(self, name: object) -> bool:
        return name in self.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        """Only this row goes to another process."""
        own = {name: [self.column(name)[self.at]] for name in self.names}
        return _Cells, (self.names, self.features, own.__getitem__, 0)

    def __repr__(self) -> str:
        return repr({name: self.column(name)[self.at] for name in self.names})


def _cell(value: Any, feature: Any) -> Any:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if value in range(len(feature["names"])) else None
    if isinstance(value, list) and isinstance(feature, dict) and "_type" in (inner := feature.get("feature") or {}):
        return value if inner["_type"] == "Value" else [_cell(item, inner) for item in value]
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return _as_file(value["bytes"], value["path"]) if value["bytes"] else value["path"]
    return None if value != value else value  # NaN is how pandas writes a missing value


def unpacked_media() -> Path:
    """The folder for audio and images that a table embeds. Each user has one, and reads it alone."""
    return cache.root() / cache.key_of("media", Path.home())


@contextlib.contextmanager
def unpacking_for_now() -> Iterator[None]:
    """Embedded media that are read meanwhile do not stay."""
    with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
        token = _scratch.set(Path(folder))
        try:
            yield
        finally:
            _scratch.reset(token)


def _as_file(content: bytes, name: str | None) -> str:
    """Tasks take media by path. Decoders go by the content, so the ending only has to be an image's."""
    file = hashlib.sha256(content).hexdigest() + (Path(name or "").suffix or ".png")
    path = (_scratch.get() or unpacked_media()) / file
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content, 0o600)
    return str(path)
