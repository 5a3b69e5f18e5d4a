"""JSON: an object on each line, objects one after another, an array of objects, or an object around one."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from samestep.configs import Refusal
from samestep.data.readers.row import MOST_CHARACTERS, Number, Row, plain_name
from samestep.data.readers.table_file import LONGEST_LINE, TableFile

MOST_DEPTH = 100

_DECODER = json.JSONDecoder(parse_float=Number, parse_int=Number, parse_constant=lambda _: None, strict=False)
_BETWEEN = re.compile(r"[\s,]*")
_QUOTE = re.compile(r'"(?<=[^\\]")')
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
    text = "".join(_blocks(table)).lstrip("\ufeff").rstrip()
    at, end, line, counted = len(text) - len(text.lstrip()), len(text), 1, 0
    if text.startswith("[", at):
        if not text.endswith("]"):
            raise Refusal(f"{table.path}:{text.count(chr(10)) + 1} ends before its array does. Copy the file again.")
        at, end = at + 1, end - 1
    while (at := _BETWEEN.match(text, at).end()) < end:  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, at), at
        try:
            value, at = _DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise Refusal(
                f"{table.path}:{error.lineno} is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
            ) from None
        except RecursionError:
            raise Refusal(f"{table.path}:{line} {_TOO_DEEP}") from None
        yield line, value, _depth_fault(value, text[counted:at])


def _blocks(table: TableFile) -> Iterator[str]:
    """The whole text, unless one value in it goes on and on. Between two values, a string begins or ends."""
    with table.text() as file:
        unbroken = 0
        while block := file.read(MOST_CHARACTERS):
            unbroken = 0 if _QUOTE.search(block) else unbroken + len(block)
            if unbroken >= LONGEST_LINE:
                raise Refusal(f"{table.path} has a value of over {unbroken:,} characters. Split it into rows.")
            yield block


def _depth_fault(value: Any, text: str) -> str | None:
    if text.count("[") + text.count("{") <= MOST_DEPTH:
        return None
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        nests = [item.values() if isinstance(item, dict) else item for item in level if isinstance(item, dict | list)]
        level = list(itertools.chain.from_iterable(nests))
    return _TOO_DEEP if nests else None
