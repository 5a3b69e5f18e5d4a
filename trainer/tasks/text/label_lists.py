"""Cells that hold a list, in the ways in which people write one."""

import ast
import contextlib
import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from samestep.tasks import Split
from samestep.trainer.tasks.text import labels

_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED = re.compile(rf"\[\s*(?:(?:{_QUOTED}|[-+]?\d+(?:\.\d*)?(?![\d.]))\s*(?:,\s*)?)*+\]")


def bracketed(cell: str) -> list[str] | None:
    """The items of a list as JSON, Python or numpy prints it. numpy puts no commas. None if it is no such list."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(cell, parse_int=str, parse_float=str), list):
            return [item if isinstance(item, str) else json.dumps(item) for item in items]
    with contextlib.suppress(ValueError, SyntaxError):
        if _PRINTED.fullmatch(cell := cell.strip()):
            items = re.findall(rf"{_QUOTED}|[-+.\d]+", cell)
            return [ast.literal_eval(item) if item[0] in "'\"" else item.rstrip(".") for item in items]
    return None


def labels_in(cell: str) -> list[str]:
    """Outside brackets, they are parted by a semicolon or a bar, else by commas. Numbers may be parted by spaces."""
    if (items := bracketed(cell)) is None:
        separator = "[;|]" if re.search("[;|]", cell) else r"[,\s]" if re.fullmatch(r"[\d,\s]*", cell) else ","
        items = re.split(separator, cell.removeprefix("[").removesuffix("]") if cell[:1] + cell[-1:] == "[]" else cell)
    return [item.strip() for item in items if item.strip()]


def are_lists(cells: Mapping[str, int]) -> bool:
    """By each cell and its count: mostly in brackets, or as numbers that make no single one, such as 1,2,5."""
    numbers = (cell for cell in cells if re.fullmatch(r"\d+(?:(?:\s*[,;|]\s*|\s+)\d+)+", cell))
    is_no_number = any(labels.read_number(cell) is None and labels.read_number(cell, ",") is None for cell in numbers)
    in_brackets = sum(count for cell, count in cells.items() if bracketed(cell) is not None)
    return 2 * in_brackets > sum(cells.values()) or (is_no_number and _are_all_whole(cells))


def list_or_number(cells: Collection[str]) -> str | None:
    """A cell such as 1,2, unless the column shows that its commas are decimal ones, as 1,05 or 2,2 would."""
    pairs = [cell.split(",") for cell in cells if re.fullmatch(r"\d+,\d+", cell)]
    if not pairs or not _are_all_whole(cells) or any(a == b or re.match(r"0\d", b) for a, b in pairs):
        return None
    if len(pairs) > 1 and {b for _, b in pairs} <= {"0", "5", "25", "50", "75"}:  # as ratings are
        return None
    # Decimals of several digits are mostly larger than every whole part. Labels are of one range in both places.
    largest = max(int(re.split(r"\D", cell)[0]) for cell in cells)
    return ",".join(pairs[0]) if all(int(b) <= max(10 * largest, 99) for _, b in pairs) else None


def _are_all_whole(cells: Collection[str]) -> bool:
    return all(re.fullmatch(r"\d[\d,;|\s]*", cell) for cell in cells)


def combined(names: Collection[str]) -> list[str]:
    """The classes whose names list others, or share a part with another such list."""
    parts = {name: set(labels_in(name)) for name in names}
    lists = [name for name in names if len(parts[name]) > 1]
    return [name for name in lists[:100] if any(parts[name] & parts[other] for other in names if other != name)]


def flag_count(cells: Collection[str]) -> int:
    """How many classes there are, if each cell has a 0 or a 1 for every one of them. Otherwise 0."""
    lengths = {len(items) if _are_flags(items) else 0 for items in map(labels_in, cells)}
    return lengths.pop() if len(lengths) == 1 and lengths != {1} else 0


def _are_flags(items: list[str]) -> bool:
    return set(map(labels.plain, items)) <= {"0", "1"}


@dataclass(frozen=True)
class Reader:
    """The labels in a cell, for known classes."""

    classes: labels.Classes
    flag_count: Callable[[Split], int]

    def __call__(self, cell: str, split: Split) -> list[str]:
        items, names = labels_in(cell), self.classes.names
        if not items or self.flag_count(split) != len(names):
            return items
        return [names[index] for index, item in enumerate(items) if labels.plain(item) == "1"]
