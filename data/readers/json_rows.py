"""JSON: an object on each line, objects one after another, an array of objects, or an object around one."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from samestep.configs import Refusal
from samestep.data.readers.row import MOST_CHARACTERS, Number, Row, plain_name
from samestep.data.readers.table_file import LONGEST_LINE, TableFile

MOST_DEPTH = 100

_DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None, strict=False)
_BETWEEN = re.compile(r"[\s,\ufeff]*")
_WRAPPER = re.compile(r"\{[^[]{1,100000}\[\s*\{")  # its first list holds objects
_BLOCK = LONGEST_LINE // 2**5  # characters. Doubling it comes to the limit
_LONGEST_WORD = 12  # such as -Infinity, or an escape. An error so near the end of the text may only be due to that end
_TOO_DEEP = f"is nested more than {MOST_DEPTH} levels deep."


def rows(table: TableFile) -> Iterator[Row]:
    for line, value, fault in _lines(table) if _is_by_line(table, _first_line(table)) else _values(table):
        if _is_wrapper(table, value):
            (inner,) = (item for item in value.values() if isinstance(item, list))
            yield from (_row(table, at, item, fault) for at, item in enumerate(inner, 1))
        else:
            yield _row(table, line, value, fault)


def has_a_row_on_each_line(table: TableFile) -> bool:
    return _is_by_line(table, first := _first_line(table)) and not _is_wrapper(table, _decoded(first)[0])


def row_of(table: TableFile, line: int, text: str) -> Row:
    return _row(table, line, *_decoded_line(text))


def _first_line(table: TableFile) -> str:
    with table.text() as file:
        lines = (line.lstrip("\ufeff").strip() for line in iter(lambda: file.readline(MOST_CHARACTERS), ""))
        return next(filter(None, lines), "")


def _is_by_line(table: TableFile, first: str) -> bool:
    return (table.suffix != ".json" and first != "{" and not first.startswith("[")) or _is_object(first)


def _row(table: TableFile, line: int, value: Any, fault: str | None) -> Row:
    if isinstance(value, dict):
        return Row(table.path, line, value, fault)
    return Row(table.path, line, {}, fault or "is not an object with named columns.")


def _is_object(text: str) -> bool:
    return text.startswith("{") and not _decoded(text)[1]


def _is_wrapper(table: TableFile, value: Any) -> bool:
    """Such as {"data": [ROW, ...]}."""
    lists = [item for item in value.values() if isinstance(item, list)] if isinstance(value, dict) else []
    if len(lists) != 1 or not lists[0] or not isinstance(lists[0][0], dict):
        return False
    return table.wanted.isdisjoint(map(plain_name, value)) and not table.wanted.isdisjoint(map(plain_name, lists[0][0]))


def _lines(table: TableFile) -> Iterator[tuple[int, Any, str | None]]:
    return ((line, *_decoded_line(text)) for line, text in enumerate(table.lines(), 1) if text.strip())


def _decoded_line(text: str) -> tuple[Any, str | None]:
    return _decoded(text.rstrip().removesuffix(","))


def _decoded(text: str) -> tuple[Any, str | None]:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        return None, f"is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
    except RecursionError:
        return None, _TOO_DEEP
    return value, _depth_fault(value, text)


def _values(table: TableFile) -> Iterator[tuple[int, Any, str | None]]:
    """The items of an array, or objects one after another."""
    with table.text() as file:
        reader = _Reader(table, file)
        is_array = reader.skip("[")
        while reader.next_character() not in ("", "]" if is_array else ""):
            yield reader.value(may_be_wrapper=not is_array)
        if is_array and not reader.skip("]"):
            raise Refusal(f"{table.path}:{reader.line} ends before its array does. Copy the file again.")
        if reader.next_character():
            raise Refusal(f"{table.path}:{reader.line} is not JSON: it goes on after its array.")


class _Reader:
    """It holds only the text of the value that is being read."""

    def __init__(self, table: TableFile, file: IO[str]) -> None:
        self._table, self._file, self._text, self._at, self.line = table, file, "", 0, 1

    def next_character(self) -> str:
        """The next character after any spaces and commas. Empty at the end of the file."""
        while True:
            self._move_to(_BETWEEN.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_on(_BLOCK):
                return self._text[self._at : self._at + 1]

    def skip(self, character: str) -> bool:
        is_next = self.next_character() == character
        self._at += is_next
        return is_next

    def value(self, may_be_wrapper: bool) -> tuple[int, Any, str | None]:
        """Its line, the value, and what is wrong with it. An object around all rows may have any size."""
        path, line = self._table.path, self.line
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                held, at = len(self._text) - self._at, line + self._text.count("\n", self._at, error.pos)
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_WORD
                if is_cut and held >= LONGEST_LINE and not (may_be_wrapper and _WRAPPER.match(self._text, self._at)):
                    raise Refusal(f"{path}:{line} has over {LONGEST_LINE:,} characters in one row. Split it.") from None
                if is_cut and self._read_on(max(held, _BLOCK)):
                    continue
                if is_cut and not may_be_wrapper and not self._text.rstrip().endswith("]"):
                    raise Refusal(f"{path}:{at} ends before its array does. Copy the file again.") from None
                raise Refusal(
                    f"{path}:{at} is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
                ) from None
            except RecursionError:
                raise Refusal(f"{path}:{line} {_TOO_DEEP}") from None
        fault = _depth_fault(value, self._text[self._at : end])
        self._move_to(end)
        return line, value, fault

    def _move_to(self, at: int) -> None:
        self.line, self._at = self.line + self._text.count("\n", self._at, at), at

    def _read_on(self, characters: int) -> bool:
        more = self._file.read(characters)
        self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _depth_fault(value: Any, text: str) -> str | None:
    if text.count("[") + text.count("{") <= MOST_DEPTH:
        return None
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = list(itertools.chain.from_iterable(nests))
    return _TOO_DEEP if nests else None
