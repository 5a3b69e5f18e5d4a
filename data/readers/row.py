"""One row of a user's file, and the ways in which a task reads its cells."""

import ast
import contextlib
import functools
import json
import os
import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from samestep.configs import did_you_mean

MOST_CHARACTERS = 10_000_000  # in a cell
BLANK = "is blank."  # such a row of a test file gets the prediction null, even without data.skip_bad
WHOLE_FILE = 0  # the line of a row that is a file by itself, such as an image

_HALF_A_CHARACTER = re.compile("[\ud800-\udfff]")


class BadRow(Exception):
    """This row cannot be used. The message completes "FILE:LINE ..."."""


class Number(str):
    """A number of a JSON file, as it was written. 1.10 is not 1.1 until a task says that it is a number."""


@functools.lru_cache(1024)
def plain_name(name: str) -> str:
    """A column's name, apart from letter case and from what stands between and around its words."""
    return re.sub(r"[\s_\ufeff-]+", " ", unicodedata.normalize("NFKC", name[:200])).strip().casefold()


def place(file: str, line: int) -> str:
    return file if line == WHOLE_FILE else f"{file}:{line}"


@dataclass
class Row:
    file: str
    line: int
    cells: Mapping[str, Any]
    fault: str | None = None  # why the line makes no row
    # What was read decides the data's fingerprint and when its cache is stale.
    read: dict[str, Any] = field(default_factory=dict)
    media: dict[str, Path] = field(default_factory=dict)  # by the cell that names it
    read_if_there: dict[str, Any] = field(default_factory=dict)
    media_folder: str = ""  # seen from the table's folder

    @property
    def place(self) -> str:
        return place(self.file, self.line)

    def as_mapping(self) -> dict[str, Any]:
        """All cells, with the numbers of a JSON file as numbers."""
        return {name: _plain(self.cells[name], keeps_nulls=isinstance(self.cells, dict)) for name in self.cells}

    def value(self, column: str, *, parse_json: bool = False) -> Any:
        """A cell as the file has it. Dots reach into nested objects.

        With `parse_json`, a text cell may hold a list or an object, as in a CSV file, and numbers within are numbers.
        """
        if not parse_json and (usual := self._usual(column)):
            return usual
        if self.fault:
            raise BadRow(self.fault)
        found: Any = self.cells
        for name in [column] if _spellings(found, column) else column.split("."):
            keys = _spellings(found, name) if isinstance(found, Mapping) else []
            if len(keys) != 1:
                raise BadRow(self._lacks(column, found if isinstance(found, Mapping) else self.cells))
            found = found[keys[0]]
        self.read[column] = found
        found = self._structured(found) if parse_json else found
        _check_texts(found, column)
        return found

    def optional(self, column: str) -> Any:
        """A cell that rows need not have, read as with `parse_json`. None if it is missing or empty."""
        keys = _spellings(self.cells, column)
        if len(keys) != 1 or (found := self.cells[keys[0]]) is None or found == "":
            return None
        self.read_if_there[column] = found
        _check_texts(found := self._structured(found), column)
        return found

    def peek(self, column: str) -> Any:
        """As `optional`, for a cell that only decides whether the row is bad, and so is no part of its content."""
        return replace(self, read_if_there={}).optional(column)

    def text(self, column: str, *, optional: bool = False) -> str:
        """A cell as text. It may be empty only if it is `optional`."""
        if usual := self._usual(column):
            return usual
        value = self.value(column)
        if isinstance(value, Mapping | list | bytes):
            raise BadRow(f"has a list, an object or bytes in column {column!r}, where text is needed.")
        text = self.read[column] = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
        if not optional and not text.strip():
            raise BadRow(f"has nothing in column {column!r}.")
        return text

    def joined(self, columns: list[str]) -> str:
        """The cells that are not empty, one to a line."""
        texts = [text for column in columns if (text := self.text(column, optional=True)).strip()]
        if not texts:
            raise BadRow(f"has nothing in column {' or '.join(map(repr, columns))}.")
        return "\n".join(texts)

    def path(self, cell: str) -> Path:
        """The file that a cell names, relative to the table, as Windows or macOS may have written it."""
        names = cell.strip(), cell.strip().strip('"').replace("\\", "/")
        forms = [names[0], *(unicodedata.normalize(form, names[1]) for form in ("NFC", "NFD"))]
        paths = [
            (Path(self.file).parent / os.path.expanduser(self.media_folder) / os.path.expanduser(form)).absolute()
            for form in forms
        ]
        path = self.media[cell] = next(filter(os.path.isfile, paths), paths[1])
        if not os.path.isfile(path):
            raise BadRow(
                f"names {str(path)[:300]}, which does not exist. Paths start at the table, or at data.media_folder."
            )
        return path

    def _usual(self, column: str) -> str | None:
        """A shortcut for most cells: good text, under the very name."""
        cell = None if self.fault else self.cells.get(column)
        if type(cell) is not str or len(cell) > MOST_CHARACTERS or not cell or cell.isspace():
            return None
        if not cell.isascii() and _HALF_A_CHARACTER.search(cell):
            return None
        self.read[column] = cell
        return cell

    def __reduce__(self) -> tuple[Any, ...]:
        """It goes to another process unread, and this way is quicker."""
        return Row, (self.file, self.line, self.cells, self.fault, {}, {}, {}, self.media_folder)

    def _structured(self, cell: Any) -> Any:
        if isinstance(cell, dict | list):
            return _plain(cell, keeps_nulls=isinstance(self.cells, dict))  # Arrow gives each object the keys of all
        if isinstance(cell, str) and cell.lstrip()[:1] in ("[", "{"):
            with contextlib.suppress(ValueError, RecursionError):
                return json.loads(cell, strict=False)
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(cell) if cell.startswith("[{'") else cell  # as pandas writes a list
        return cell

    def _lacks(self, column: str, among: Mapping[str, Any]) -> str:
        names = [str(key)[:40] for key in among][:20] or ["none"]
        return (
            f"has no column {column!r}. Its columns are {', '.join(names)}.{did_you_mean(column, names)} "
            "Set data.input (or data.template) and data.target to match or, if the file has no header, data.columns."
        )


def _plain(value: Any, keeps_nulls: bool) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item, keeps_nulls) for key, item in value.items() if keeps_nulls or item is not None}
    if isinstance(value, list):
        return [_plain(item, keeps_nulls) for item in value]
    return json.loads(value) if isinstance(value, Number) else value


def _check_texts(cell: Any, column: str) -> None:
    waiting = [cell]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value
        elif isinstance(value, str) and len(value) > MOST_CHARACTERS:
            limit = f"The limit is {MOST_CHARACTERS:,}: split it."
            raise BadRow(f"has {len(value):,} characters in column {column!r}. {limit}")
        elif isinstance(value, str) and not value.isascii() and _HALF_A_CHARACTER.search(value):
            raise BadRow(f"has half of a character in column {column!r}, as when an emoji is cut in two.")


def _spellings(cells: Mapping[str, Any], name: str) -> list[str]:
    return [name] if name in cells else [key for key in cells if plain_name(key) == plain_name(name)]
