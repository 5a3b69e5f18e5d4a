"""Reading users' tables, row by row."""

import csv
import hashlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from samestep.configs.errors import Refusal
from samestep.data.row import Row

Records = Iterator[tuple[int, Any]]


def rows(source: str) -> Iterator[Row]:
    path = _existing(source)
    if path.suffix.lower() not in _READERS:
        raise Refusal(f"{source} has an unknown format. The name must end in {', '.join(_READERS)}.")
    try:
        for line, cells in _READERS[path.suffix.lower()](path):
            if not isinstance(cells, dict):
                raise Refusal(f"{source}:{line} is not an object with named columns.")
            yield Row(str(path), line, cells)
    except (ValueError, csv.Error) as error:
        raise Refusal(f"{source} cannot be read as UTF-8 {path.suffix}: {error}") from None


def digest(source: str) -> str:
    """Changes whenever the content does, whatever the file's size and date say."""
    with _existing(source).open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _existing(source: str) -> Path:
    path = Path(source).expanduser()
    if not path.is_file():
        raise Refusal(f"There is no file {source}. Data paths are relative to {Path.cwd()}.")
    return path


def _delimited(path: Path) -> Records:
    csv.field_size_limit(2**26)
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",", strict=True)
        header, line = next(reader, []), reader.line_num + 1
        for cells in reader:
            if cells and len(cells) != len(header):
                raise Refusal(f"{path}:{line} has {len(cells)} cells, but the header has {len(header)}.")
            if cells:
                yield line, dict(zip(header, cells, strict=True))
            line = reader.line_num + 1


def _json(path: Path) -> Records:
    with path.open(encoding="utf-8-sig") as file:
        array = file.read(4096).lstrip().startswith("[")
        file.seek(0)
        if array:
            yield from enumerate(json.load(file), 1)
        else:
            yield from ((line, json.loads(text)) for line, text in enumerate(file, 1) if text.strip())


def _parquet(path: Path) -> Records:
    from pyarrow.parquet import ParquetFile

    yield from enumerate((row for batch in ParquetFile(path).iter_batches(1024) for row in batch.to_pylist()), 1)


_READERS: dict[str, Callable[[Path], Records]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".json": _json,
    ".jsonl": _json,
    ".parquet": _parquet,
}
