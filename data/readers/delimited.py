"""CSV, TSV and plain text."""

import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from samestep.configs import Refusal
from samestep.data.readers.grid import TOP, Header, Line, find_header, named
from samestep.data.readers.row import MOST_CHARACTERS, Row
from samestep.data.readers.table_file import TableFile

_HINT = "Quote a cell that holds the separator or a line break, or set data.separator or data.quotes."


class Layout(NamedTuple):
    """How a file's lines make rows. It is JSON, too."""

    header: tuple[int, int, list[str]]
    dialect: dict[str, Any] | None  # None if each line is one cell

    @classmethod
    def of(cls, table: TableFile) -> "Layout":
        separator, header = _separator(table)
        if table.suffix == ".txt" and (column := _column_of_lines(table, separator, header)):
            return cls(Header(1, 0, [column]), None)
        quotes = table.data.quotes
        if quotes == "auto":
            quotes = separator != "\t" or not _quotes_are_text(table, header)
        dialect = {
            "delimiter": separator,
            "quoting": csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
            "skipinitialspace": len(header.names) > 1 and all(name.startswith(" ") for name in header.names[1:]),
        }
        if header.line:
            header = header._replace(names=next(_parsed(table, header.line, dialect))[1])
        return cls(header, dialect)

    def rows(self, table: TableFile, lines: Iterable[str], first: int) -> Iterator[Row]:
        """The rows of `lines`, the first of which has the number `first` and starts a row."""
        header = Header(*self.header)
        if self.dialect is None:
            return named(table, header, ((number, [line.rstrip("\n")]) for number, line in enumerate(lines, first)))
        return named(table, header, _single_spaced(_parsed(table, first, self.dialect, lines)), _HINT)


def rows(table: TableFile) -> Iterator[Row]:
    layout = Layout.of(table)
    above = Header(*layout.header).line
    return layout.rows(table, itertools.islice(table.lines(), above, None), above + 1)


def is_plain_text(table: TableFile) -> bool:
    return table.suffix == ".txt" and bool(_column_of_lines(table, *_separator(table)))


def row_of(table: TableFile, line: int, text: str) -> Row:
    """The row that a line of plain text makes."""
    return Row(table.path, line, {table.data.inputs[0].strip(): text})


def _column_of_lines(table: TableFile, separator: str, header: Header) -> str | None:
    """A text file that has to supply one column has an example on each line, unless it starts as a table does."""
    data = table.data
    if len(data.inputs) > 1 or len(data.columns) > 1 or (data.target and table.split != "test"):
        return None
    lines = _loosely(itertools.islice(table.lines(), TOP), separator)[: TOP - 1]  # the last may be cut short
    filled = [(number, cells) for number, cells in lines if cells]
    starts_with_header = header.known and filled[0][0] == header.line
    even = len(header.names) == 1 or all(len(cells) == len(header.names) for _, cells in filled)
    is_table = (starts_with_header and even) or header.known > 1 or (header.known and data.separator)
    return None if is_table else data.inputs[0]


def _separator(table: TableFile) -> tuple[str, Header]:
    """The separator under which a header shows best. Where all do alike, the file's ending decides."""
    top = list(itertools.islice(table.lines(), TOP))
    usual = ",\t;|" if table.suffix == ".csv" else "\t,;|"
    options = {separator: find_header(table, _loosely(top, separator)) for separator in table.data.separator or usual}
    return max(options.items(), key=lambda option: (option[1].known, not option[1].known and len(option[1].names)))


def _loosely(lines: Iterable[str], separator: str) -> list[Line]:
    csv.field_size_limit(4 * MOST_CHARACTERS)
    reader, found, number = csv.reader(lines, delimiter=separator), [], 1
    with contextlib.suppress(csv.Error):
        for cells in reader:
            found.append((number, [re.sub(r'^( +)"(.*)"$', r"\1\2", cell) for cell in cells]))
            number = reader.line_num + 1
    return found


def _parsed(
    table: TableFile, first: int, dialect: dict[str, Any], lines: Iterable[str] | None = None
) -> Iterator[Line]:
    """The rows from the line `first` on. `lines` are those, if they are at hand."""
    csv.field_size_limit(4 * MOST_CHARACTERS)
    lines = itertools.islice(table.lines(), first - 1, None) if lines is None else lines
    reader, number = csv.reader(lines, strict=True, **dialect), first
    try:
        for cells in reader:
            yield number, cells
            number = first + reader.line_num
    except csv.Error as error:
        raise Refusal(
            f"{table.path}:{number} has a quoted cell that does not end properly ({error}). Double each quote "
            "within a quoted cell, or set data.quotes=false if quotes are just text in this file."
        ) from None


def _single_spaced(lines: Iterator[Line]) -> Iterator[Line]:
    """Python's csv module on Windows often leaves a blank line after every row. Those are not empty cells."""
    top = list(itertools.islice(lines, TOP))
    doubled = len(top) > 2 and not any(cells for _, cells in top[::2])
    return (line for line in itertools.chain(top, lines) if line[1] or not doubled)


def _quotes_are_text(table: TableFile, header: Header) -> bool:
    """Many TSV files are written without quoting. Then every line is a row, and quotes stand where no
    quoting program would have left them."""
    odd = False
    for number, line in itertools.islice(enumerate(table.lines(), 1), max(header.line - 1, 0), None):
        cells = line.rstrip("\n").split("\t")
        if number == header.line and line.startswith('"'):
            return False
        if line.strip() and len(cells) != len(header.names):
            return False
        odd = odd or any(not _as_a_program_quotes(cell) for cell in cells if '"' in cell)
    return odd and (len(header.names) > 1 or not _parses(table, header))


def _as_a_program_quotes(cell: str) -> bool:
    inside = cell[1:-1]
    return cell[0] == cell[-1] == '"' and '"' not in inside.replace('""', "") and bool(re.search('[",;]', inside))


def _parses(table: TableFile, header: Header) -> bool:
    """With one column, a cell of several lines looks like several rows."""
    try:
        rows = list(_parsed(table, header.line + 1, {"delimiter": "\t"}))
        return any("\n" in cell for _, cells in rows for cell in cells)
    except Refusal:
        return False
