"""One row of a user's file, and the ways in which a task reads its cells."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep.configs.errors import nearest


class BadRow(Exception):
    """This row cannot be used. The message completes "FILE:LINE ..."."""


@dataclass
class Row:
    file: str
    line: int
    cells: Mapping[str, Any]
    # What was read decides the data's fingerprint and when its cache is stale.
    read: dict[str, Any] = field(default_factory=dict)
    media: set[Path] = field(default_factory=set)

    def value(self, column: str) -> Any:
        """A cell as the file has it. Dots reach into nested objects."""
        found: Any = self.cells
        for name in [column] if column in found else column.split("."):
            if not isinstance(found, Mapping) or name not in found:
                names = [str(key) for key in self.cells] or ["none"]
                raise BadRow(
                    f"has no column {column!r}. Its columns are {', '.join(names[:20])}; "
                    f"is {nearest(column, names)!r} meant? Set data.input and data.target to match."
                )
            found = found[name]
        self.read[column] = found
        return found

    def text(self, column: str, *, optional: bool = False) -> str:
        """A cell as text. It may be empty only if it is `optional`."""
        value = self.value(column)
        if isinstance(value, Mapping | list):
            raise BadRow(f"has a list or an object in column {column!r}, where text is needed.")
        text = "" if value is None else json.dumps(value) if isinstance(value, bool) else str(value)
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
        """The file that a cell names, relative to the table."""
        path = (Path(self.file).parent / Path(cell.strip()).expanduser()).absolute()
        if not path.is_file():
            raise BadRow(f"names {path}, which does not exist. Paths are relative to the table.")
        self.media.add(path)
        return path
