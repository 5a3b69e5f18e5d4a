"""Parquet files, and the datasets of the `datasets` library, in a folder or on the hub."""

import functools
import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.configs import Refusal
from samestep.data import cache, hub
from samestep.data.readers.row import Row
from samestep.data.readers.table_file import HUB, TableFile

_BATCH = 256


def parquet_rows(table: TableFile) -> Iterator[Row]:
    import pyarrow.parquet

    try:
        with table.binary() as binary:
            file = pyarrow.parquet.ParquetFile(binary)
            yield from _rows(table, file.schema_arrow, file.iter_batches(_BATCH))
    except pyarrow.ArrowException as error:
        raise Refusal(f"{table.path} is not a whole Parquet file: {error}") from None


def dataset_rows(table: TableFile) -> Iterator[Row]:
    found = dataset(table)
    return _rows(table, found.features.arrow_schema, found.with_format("arrow").iter(_BATCH))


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


def _rows(table: TableFile, schema: Any, batches: Iterable[Any]) -> Iterator[Row]:
    features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    number = 0
    for batch in batches:
        column = functools.cache(functools.partial(_column, batch, features))
        for at in range(batch.num_rows):
            yield Row(table.path, number := number + 1, _Cells(schema.names, column, at))


def _column(batch: Any, features: dict[str, Any], name: str) -> list[Any]:
    return [_cell(value, features.get(name)) for value in batch.column(name).to_pylist()]


@dataclass
class _Cells(Mapping[str, Any]):
    """A column is only decoded once a task reads it: it may hold media."""

    names: list[str]
    column: Callable[[str], list[Any]]
    at: int

    def __getitem__(self, name: str) -> Any:
        return self.column(name)[self.at]

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)


def _cell(value: Any, feature: Any) -> Any:
    if isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
        return feature["names"][value] if value in range(len(feature["names"])) else None
    if isinstance(value, list) and isinstance(feature, dict) and "_type" in (inner := feature.get("feature") or {}):
        return value if inner["_type"] == "Value" else [_cell(item, inner) for item in value]
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return _as_file(value["bytes"], value["path"]) if value["bytes"] else value["path"]
    return None if value != value else value  # NaN is how pandas writes a missing value


def unpacked_media() -> Path:
    """The folder for audio and images that a table embeds."""
    return cache.root() / cache.key_of("media")


def _as_file(content: bytes, name: str | None) -> str:
    """Tasks take media by path. Decoders go by the content, so the ending only has to be an image's."""
    path = unpacked_media() / (hashlib.sha256(content).hexdigest() + (Path(name or "").suffix or ".png"))
    path.parent.mkdir(parents=True, exist_ok=True)
    (draft := path.with_suffix(f".{os.urandom(4).hex()}")).write_bytes(content)
    draft.replace(path)
    return str(path)
