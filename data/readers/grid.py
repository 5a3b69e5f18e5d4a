"""From lines of cells, as in a CSV file or a sheet, to rows with named columns."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from samestep.configs import Refusal
from samestep.data.readers.row import BLANK, Row, plain_name
from samestep.data.readers.table_file import TableFile

Line = tuple[int, list[str]]  # its number, and its cells

TOP = 30  # lines in which to look for the header


class Header(NamedTuple):
    known: int  # how many of its names the task will ask for
    line: int  # 0 if the file has none
    names: list[str]


def find_header(table: TableFile, top: list[Line]) -> Header:
    """The first line that names most of the wanted columns. What stands above it is a title."""
    filled = [
        Header(len(table.wanted.intersection(map(plain_name, cells))), number, cells)
        for number, cells in top
        if "".join(cells).strip()
    ]
    if not filled:
        return Header(0, 0, [])
    if not (given := table.data.columns):
        usual, _ = Counter(len(header.names) for header in filled).most_common(1)[0]
        return max(filled, key=lambda header: (header.known, not header.known and len(header.names) == usual))
    first = filled[0]
    if first.known and set(map(plain_name, first.names)) <= set(map(plain_name, given)):
        return first  # another split's file is the one without a header
    without_target = [name for name in given if name != table.data.target]
    names = without_target if table.split == "test" and len(first.names) == len(without_target) else given
    return Header(int(len(first.names) == len(names)), 0, names)


def named(table: TableFile, header: Header, lines: Iterable[Line], hint: str = "") -> Iterator[Row]:
    """`hint` says how to mend a line that has another number of cells."""
    names = [name.strip() for name in header.names]
    for name, count in Counter(names).items():
        if count > 1 and plain_name(name) in table.wanted:
            raise Refusal(f"{table.path}:{header.line} has {count} columns called {name!r}. Rename all but one.")
    least = max((at + 1 for at, name in enumerate(names) if name), default=0)
    for number, cells in _without_filler(table, header, lines, least):
        if table.split == "test" and not "".join(cells).strip():
            yield Row(table.path, number, {}, BLANK)
            continue
        fits = len(cells) == least or (len(cells) > least and not "".join(cells[least:]).strip())
        fault = None if fits else f"has {len(cells)} cells, but there are {least} columns. {hint}".strip()
        yield Row(table.path, number, dict(zip(names, cells, strict=False)), fault)


def _without_filler(table: TableFile, header: Header, lines: Iterable[Line], columns: int) -> Iterator[Line]:
    """Blank lines go, but for the empty rows amid a test file: each prediction has to stay beside its row."""
    blanks: list[Line] = []
    for number, cells in lines:
        # A header that comes again is where two files were joined.
        if number <= header.line or (cells == header.names and columns > 1):
            continue
        if not "".join(cells).strip():
            blanks += [(number, cells)] if len(cells) > 1 or columns == 1 else []
            continue
        if blanks:
            yield from blanks if table.split == "test" else ()
            blanks = []
        yield number, cells
