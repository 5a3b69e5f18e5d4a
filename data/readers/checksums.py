"""Telling whether users' files have changed."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

from samestep.configs import Refusal
from samestep.configs.schema import Data, Split
from samestep.data.cache import remembered_sha256s
from samestep.data.readers import arrow, image_folder, reader, tables
from samestep.data.readers.table_file import HUB, TableFile

_HASHED, _SPOTS, _SPOT = 2**28, 1024, 2**12  # bytes that `sketch` reads whole, and what it reads of more


def digest(data: Data, split: Split) -> list[str]:
    """Changes whenever the content does, whatever a file's size and date say, and however its path is spelt."""
    found, files = [], []
    for table in tables(data, split):
        given = Path(table.path)
        if reader(table) is image_folder.rows:  # their content is checked as that of any media is
            found += [str(path.absolute()) for path in image_folder.files(given)]
            continue
        if table.path.startswith(HUB):
            found += [table.path, arrow.dataset(table)._fingerprint]
        else:  # media paths are relative to the table's folder
            found.append(str(given.parent.resolve() / given.name))
        found.append(table.part or "")
        files += _files_of(table)
    with _naming_the_file():
        return found + remembered_sha256s(files)


def sketch(of: list[TableFile]) -> str:
    """As `digest`, but wherever the files lie, and quick at any size: of much data, only the sizes and some spots."""
    found, files = hashlib.sha256(), [path for table in of for path in _files_of(table)]
    for table in of:
        found.update(f"{table.part} {table.path.startswith(HUB) and arrow.dataset(table)._fingerprint}".encode())
    with _naming_the_file():
        sizes = [path.stat().st_size for path in files]
        found.update(str(sizes).encode())
        if (total := sum(sizes)) <= _HASHED:
            found.update(str(remembered_sha256s(files)).encode())
            return found.hexdigest()
        for path, size in zip(files, sizes, strict=True):
            with path.open("rb") as file:
                for start in range(max(size - _SPOT, 0), -1, -(total // _SPOTS)):
                    found.update(os.pread(file.fileno(), _SPOT, start))
    return found.hexdigest()


def _files_of(table: TableFile) -> list[Path]:
    return list(filter(Path.is_file, [given := Path(table.path), *sorted(given.rglob("*"))]))


@contextlib.contextmanager
def _naming_the_file() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise Refusal(f"{error.filename} cannot be read: {error.strerror}.") from None
