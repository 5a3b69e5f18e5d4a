"""A file as numbered pieces, each of which can be read without those before it.

Cursors of checkpoints count in these pieces, so the sizes here must stay as they are.
"""

import codecs
import functools
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from samestep.configs import Refusal
from samestep.configs.schema import Data
from samestep.data import cache, readers
from samestep.data.readers import arrow, delimited, image_folder, json_rows
from samestep.data.readers.row import Row, place
from samestep.data.readers.table_file import LONGEST_LINE, SAMPLE, TableFile

BLOCK = 2**16  # bytes of text in a piece
_RANGE = 2**19  # bytes in a piece of an Arrow table, if its format allows so few
_PAGE = 1024  # rows that a Parquet file may keep in one page, which is unpacked whole
_OPEN_PAGES = 2**28  # bytes in the pages of all open pieces
_LANES = 16
_IMAGES = 256  # in a piece of a folder
_LEAST_SAMPLE = 2**18  # bytes of each file from which its encoding is detected
_LINE, _ROW = 64, 256  # what holding a line or a row counts for, in bytes, besides its content
_SEGMENT = 2**24  # bytes whose lines are counted at once

Item = tuple[int, Any]  # about how many bytes a row takes, and what `Pieces.parse` makes it from


@dataclass(frozen=True)
class Pieces(ABC):
    """Each piece holds whole groups."""

    table: TableFile
    group: int

    @property
    @abstractmethod
    def count(self) -> int: ...

    @abstractmethod
    def items(self, piece: int, skip: int = 0) -> Iterator[Item]: ...

    @property
    def lanes(self) -> int:
        """How many such pieces are worth having open at once."""
        return _LANES

    @property
    def is_whole(self) -> bool:
        """All rows are in the first piece."""
        return False

    def parse(self, item: Any) -> Row:
        return Row(item.file, item.line, item.cells, item.fault, media_folder=self.table.data.media_folder or "")

    def place(self, piece: int, row: Row) -> str:
        return place(row.file, row.line)

    def count_rows(self) -> int:
        return sum(1 for piece in range(self.count) for _ in self.items(piece))


def of_training(data: Data, group: int) -> list[Pieces]:
    tables = list(readers.tables(data, "train"))
    if data.max_rows.train:
        return [Whole(tables[0], group, lambda: readers.rows(data, "train"))]
    files = []
    for table in tables:
        with readers.reading(table):
            files.append(_of(replace(table, sample=max(SAMPLE // len(tables), _LEAST_SAMPLE)), group))
    return files


def count_rows(files: list[Pieces]) -> int:
    total = 0
    for file in files:
        with readers.reading(file.table):
            readers.announce_pass(file.table, "to count its rows, since run.steps is not set")
            total += file.count_rows()
    return total


def rows_of(files: list[Pieces], why: str) -> Iterator[Row]:
    for file in files:
        with readers.reading(file.table):
            readers.announce_pass(file.table, why)
            yield from (file.parse(item) for piece in range(file.count) for _, item in file.items(piece))


def _of(table: TableFile, group: int) -> Pieces:
    reader, is_compressed = readers.reader(table), table.path.lower().endswith(".gz")
    if reader is arrow.dataset_rows:
        return OfDataset(table, group)
    if reader is image_folder.rows:
        return OfImages(table, group)
    if reader is arrow.parquet_rows and not is_compressed:
        return OfParquet(table, group)
    if reader in (delimited.rows, json_rows.rows) and not is_compressed:
        if group == 1 and (reader is json_rows.rows or delimited.is_plain_text(table)):
            return Lines(table, group)
        if _can_seek(table):
            return Indexed(table, group)
    return _whole(table, group)


def _whole(table: TableFile, group: int) -> "Whole":
    return Whole(table, group, lambda: readers.reader(table)(table))


def _can_seek(table: TableFile) -> bool:
    """Whether a row's start can be found by seeking: each starts a line, and a newline's byte means nothing else."""
    with table.binary() as file:
        start = file.read(BLOCK)
    if (b"\r" in start and b"\n" not in start) or codecs.lookup(table.encoding).name.startswith(("utf-16", "utf-32")):
        return False
    return readers.reader(table) is delimited.rows or json_rows.has_a_row_on_each_line(table)


def _weighed(rows: Iterable[Row], skip: int) -> Iterator[Item]:
    return ((len(str(row.cells)) + _ROW, row) for row in itertools.islice(rows, skip, None))


@dataclass(frozen=True)
class Whole(Pieces):
    """What can only be read from its start is one piece."""

    rows: Callable[[], Iterator[Row]]
    count, is_whole = 1, True

    def items(self, piece: int, skip: int = 0) -> Iterator[Item]:
        return _weighed(self.rows(), skip)


class Lines(Pieces):
    """A piece has the lines that start in its block of bytes. Nothing is read in advance, and no line parsed early."""

    lanes = 128

    @cached_property
    def count(self) -> int:
        return -(-os.path.getsize(self.table.path) // BLOCK)

    @cached_property
    def _instead(self) -> Whole | None:
        """Of many files, each is only looked into when its turn comes."""
        return None if _can_seek(self.table) else _whole(self.table, self.group)

    @property
    def is_whole(self) -> bool:
        return self._instead is not None

    @cached_property
    def _row_of(self) -> Callable[[TableFile, int, str], Row]:
        return json_rows.row_of if readers.reader(self.table) is json_rows.rows else delimited.row_of

    def items(self, piece: int, skip: int = 0) -> Iterator[Item]:
        if self._instead:
            return iter(()) if piece else self._instead.items(0, skip)
        lines = enumerate(self._block(piece)[1].splitlines(), 1)
        filled = ((len(line) + _LINE, (number, line)) for number, line in lines if self._is_filled(line))
        return itertools.islice(filled, skip, None)

    def _is_filled(self, line: bytes) -> bool:
        return line[:1] == b"{" or bool(line.decode(self.table.encoding, "replace").removeprefix("\ufeff").strip())

    def _block(self, piece: int) -> tuple[int, bytes]:
        """The place of a block's first line, and its lines."""
        with self.table.binary() as file:
            if piece:
                file.seek(piece * BLOCK - 1)
                file.readline(BLOCK + 1)
            start = file.tell()
            content = file.read((piece + 1) * BLOCK - start)
            rest = file.readline(LONGEST_LINE) if content and not content.endswith(b"\n") else b""
        if len(rest) == LONGEST_LINE:
            raise Refusal(f"{self.table.path} has a line of over {len(rest):,} bytes. Put each row on a line.")
        return start, content + rest

    def parse(self, item: Any) -> Row:
        if isinstance(item, Row):
            return super().parse(item)
        (number, line), table = item, self.table
        try:
            return super().parse(self._row_of(table, number, line.decode(table.encoding).removeprefix("\ufeff")))
        except UnicodeError:
            name = codecs.lookup(table.encoding).name.removesuffix("-sig")
            return Row(table.path, number, {}, f"is not text in {name}. Mend it, or set data.encoding.")

    def place(self, piece: int, row: Row) -> str:
        """The lines before a piece are only counted when a row has to be named."""
        if self._instead:
            return super().place(piece, row)
        start = self._block(piece)[0]
        path, stamp = self.table.path, str(cache.stamp(self.table.path))
        before = sum(_line_ends(path, stamp, at, min(_SEGMENT, start - at)) for at in range(0, start, _SEGMENT))
        return place(row.file, before + row.line)


@functools.lru_cache(2**16)
def _line_ends(path: str, stamp: str, start: int, size: int) -> int:
    with open(path, "rb") as file:
        file.seek(start)
        content = file.read(size + 1)
    return content.count(b"\n", 0, size) + content.count(b"\r", 0, size) - content.count(b"\r\n")


class Indexed(Pieces):
    """Only a pass from the start tells where a CSV row or a group begins. It is made once, and remembered."""

    lanes = 128

    @cached_property
    def _index(self) -> dict[str, Any]:
        table, data = self.table, self.table.data
        reading = [table.encoding, data.separator, data.quotes, data.columns, data.inputs, data.target, self.group]
        file = [os.path.abspath(table.path), cache.stamp(table.path)]
        return dict(cache.remember(["pieces", file, reading], self._scan))

    def _scan(self) -> dict[str, Any]:
        readers.announce_pass(self.table, "to find where its rows start")
        layout = delimited.Layout.of(self.table) if readers.reader(self.table) is delimited.rows else None
        starts: list[tuple[int, int]] = []  # the offset and the line of each piece
        with self.table.binary() as file:
            sizes = (len(line) for lines in file for line in lines.splitlines(keepends=True))
            offset, line, count = 0, 1, 0
            for count, row in enumerate(readers.reader(self.table)(self.table), 1):
                offset, line = offset + sum(itertools.islice(sizes, row.line - line)), row.line
                if (count - 1) % self.group == 0 and (not starts or offset >= starts[-1][0] + BLOCK):
                    starts.append((offset, line))
        return {"layout": layout, "starts": [*starts, (os.path.getsize(self.table.path), 0)], "rows": count}

    @property
    def count(self) -> int:
        return len(self._index["starts"]) - 1

    def count_rows(self) -> int:
        return int(self._index["rows"])

    def items(self, piece: int, skip: int = 0) -> Iterator[Item]:
        table, ((start, first), (end, _)) = self.table, self._index["starts"][piece : piece + 2]
        with table.binary() as file:
            file.seek(start)
            content = file.read(end - start)
        lines = [line.decode(table.encoding).removeprefix("\ufeff") + "\n" for line in content.splitlines()]
        if layout := self._index["layout"]:
            return _weighed(delimited.Layout(*layout).rows(table, lines, first), skip)
        filled = ((number, line) for number, line in enumerate(lines, first) if line.strip())
        return _weighed((json_rows.row_of(table, number, line) for number, line in filled), skip)


class _Ranges(Pieces):
    """Runs of rows of a table that knows its size."""

    @property
    @abstractmethod
    def _parts(self) -> list[tuple[int, int, int]]:
        """The rows and the bytes of each part of the table, and how many pieces it makes."""

    @abstractmethod
    def _rows(self, start: int, end: int) -> Iterable[Row]: ...

    @cached_property
    def _edges(self) -> list[int]:
        edges, before = {self.count_rows()}, 0
        for rows, _, count in self._parts:
            edges |= {(before + rows * at // max(count, 1)) // self.group * self.group for at in range(max(count, 1))}
            before += rows
        return sorted(edges)

    @property
    def count(self) -> int:
        return len(self._edges) - 1

    def count_rows(self) -> int:
        return sum(rows for rows, _, _ in self._parts)

    def items(self, piece: int, skip: int = 0) -> Iterator[Item]:
        return ((self._weight, row) for row in self._rows(self._edges[piece] + skip, self._edges[piece + 1]))

    @cached_property
    def _weight(self) -> int:
        return sum(size for _, size, _ in self._parts) // self.count_rows() + _ROW


class OfParquet(_Ranges):
    """A row group can only be decoded from its start, so it makes few pieces, and no two share a page."""

    @cached_property
    def _parts(self) -> list[tuple[int, int, int]]:
        return [(rows, size, min(size // _RANGE, rows // _PAGE, _LANES)) for rows, size in arrow.row_groups(self.table)]

    @property
    def lanes(self) -> int:
        page = max((size * min(rows, _PAGE) // rows for rows, size, _ in self._parts if rows), default=0)
        return min(max(_OPEN_PAGES // max(page, 1), 2), _LANES)

    def _rows(self, start: int, end: int) -> Iterable[Row]:
        return arrow.parquet_rows(self.table, start, end)


class OfDataset(_Ranges):
    @cached_property
    def _dataset(self) -> Any:
        return arrow.dataset(self.table)

    @cached_property
    def _parts(self) -> list[tuple[int, int, int]]:
        rows, size = len(self._dataset), self._dataset.data.nbytes
        return [(rows, size, min(size // _RANGE, rows))]

    def _rows(self, start: int, end: int) -> Iterable[Row]:
        return arrow.rows_of(self.table, self._dataset, start, end)


class OfImages(_Ranges):
    lanes = 128

    @cached_property
    def _all(self) -> list[Row]:
        return list(image_folder.rows(self.table))

    @cached_property
    def _parts(self) -> list[tuple[int, int, int]]:
        return [(len(self._all), 0, len(self._all) // _IMAGES)]

    def _rows(self, start: int, end: int) -> Iterable[Row]:
        return self._all[start:end]
