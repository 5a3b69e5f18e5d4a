"""Reading users' tables, row by row. Cells stay text, and a row that is out of shape says so when it is read."""

import codecs
import contextlib
import glob
import itertools
import logging
import os
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from samestep.configs import Refusal
from samestep.configs.schema import Data, Split
from samestep.data.readers import arrow, conll, delimited, excel, image_folder, json_rows
from samestep.data.readers.grid import TOP
from samestep.data.readers.row import Row
from samestep.data.readers.table_file import HUB, TableFile, natural

log = logging.getLogger(__name__)

_READERS: dict[str, Callable[[TableFile], Iterator[Row]]] = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], delimited.rows),
    **dict.fromkeys([".json", ".jsonl", ".ndjson"], json_rows.rows),
    **dict.fromkeys([".xlsx", ".xlsm"], excel.rows),
    **dict.fromkeys([".conll", ".iob", ".iob2", ".bio"], conll.rows),
    ".parquet": arrow.parquet_rows,
}
_ANNOUNCED = 2**26  # bytes


def rows(data: Data, split: Split) -> Iterator[Row]:
    return itertools.chain.from_iterable(sources(data, split))


def sources(data: Data, split: Split) -> list[Iterator[Row]]:
    """The rows of each source of a mixture, or else of the whole split. `data.max_rows` holds for each."""
    entries = data.mixed() if split == "train" else [data]
    return [itertools.islice(_all_rows(entry, split), getattr(data.max_rows, split)) for entry in entries]


def first_rows(file: str, data: Data, split: Split) -> list[Row]:
    """`file` is that of a row."""
    part = next((part for name, _, part in (given.partition("#") for given in data.paths(split)) if name == file), "")
    with reading(table := TableFile(file, part or None, data, split)):
        return list(itertools.islice(reader(table)(table), TOP))


def _all_rows(data: Data, split: Split) -> Iterator[Row]:
    for table in tables(data, split):
        with reading(table):
            for row in reader(table)(table):
                row.media_folder = data.media_folder or ""
                yield row


@contextlib.contextmanager
def reading(table: TableFile) -> Iterator[None]:
    """Refuses a file that turns out to be damaged, or not to be text."""
    try:
        yield
    except UnicodeError as error:
        advice = (
            "data.encoding holds for all files: save them alike, or leave it unset."
            if table.data.encoding
            else "Save it as UTF-8, or set data.encoding: cp932 for Japanese, cp949 for Korean, gbk for Chinese, "
            "cp1252 for Western Europe."
        )
        raise Refusal(f"{table.path} is not text in the encoding that was tried: {error}. {advice}") from None
    except (OSError, EOFError, zlib.error, zipfile.BadZipFile) as error:
        raise Refusal(f"{table.path} cannot be read: {error}. Save or copy it again.") from None


def announce_pass(table: TableFile, why: str) -> None:
    if os.path.isfile(table.path) and os.path.getsize(table.path) > _ANNOUNCED:
        log.info("Reading %s once, %s.", table.path, why)


def download(data: Data, split: Split) -> None:
    """Fetch those of a split's datasets that are on the hub."""
    if any(name.startswith(HUB) for name in data.paths(split)):
        for table in tables(data, split):
            if table.path.startswith(HUB):
                arrow.dataset(table)


def encodings(data: Data, split: Split) -> dict[str, str]:
    return encodings_of(tables(data, split))


def encodings_of(files: Iterable[TableFile]) -> dict[str, str]:
    """The encodings of the text files that are not read as UTF-8."""
    texts = (table for table in files if reader(table) in (delimited.rows, json_rows.rows, conll.rows))
    found = {table.path: codecs.lookup(table.encoding).name for table in texts}
    return {path: name for path, name in found.items() if not name.startswith("utf-8")}


def tables(data: Data, split: Split) -> Iterator[TableFile]:
    if not data.paths(split):
        raise Refusal(f"data.{split} is not set. Give it a file, such as data.{split}={split}.csv.")
    for given in data.paths(split):
        name, _, part = (given, "", "") if _paths(given) and not given.startswith(HUB) else given.partition("#")
        if not (paths := _paths(name)):
            raise Refusal(f"There is no file {name}. Data paths are relative to {Path.cwd()}.")
        yield from (TableFile(path, part or None, data, split) for path in paths)


def _paths(name: str) -> list[str]:
    if name.startswith(HUB) or os.path.exists(name):
        return [name]
    return sorted(glob.glob(name.replace("\\", "/"), recursive=True), key=natural)


def reader(table: TableFile) -> Callable[[TableFile], Iterator[Row]]:
    if table.path.startswith(HUB) or os.path.isdir(table.path):
        if table.path.startswith(HUB) or {"state.json", "dataset_dict.json"} & set(os.listdir(table.path)):
            return arrow.dataset_rows
        if image_folder.files(Path(table.path)):
            return image_folder.rows
        raise Refusal(
            f"{table.path} is a folder, and not one of `datasets` or of images. Name its files, as {table.path}/*.csv."
        )
    if table.suffix in (".txt", ".tsv") and conll.is_conll(table):
        return conll.rows
    if table.suffix not in _READERS:
        raise Refusal(f"{table.path} has an unknown format. Save it as one of {', '.join(_READERS)}.")
    return _READERS[table.suffix]
