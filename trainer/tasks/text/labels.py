"""From the cells of the data to a model's classes, to lists of them, or to numbers with a decimal point or comma."""

import ast
import contextlib
import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from samestep.tasks import BadRow, Split, did_you_mean

YES_OR_NO = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}

_FORMS = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    for mark, thousands in (".,", ",.")
}
_QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
_PRINTED = re.compile(rf"\[\s*(?:(?:{_QUOTED}|[-+]?\d+(?:\.\d*)?(?![\d.]))\s*(?:,\s*)?)*+\]")


def read_number(cell: str, mark: str = ".") -> float | None:
    """`mark` is the decimal mark. The other one may part the thousands."""
    text = " ".join(cell.replace("\u2212", "-").split())
    if not _FORMS[mark].fullmatch(text):
        return None
    try:
        number = float(re.sub(f"[^-+eE\\d{mark}]", "", text).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def decimal_mark(cells: Collection[str]) -> str | None:
    """The mark that a column uses, or None if it only has cells like 1,234, which could be either."""
    commas = [cell for cell in cells if "," in cell and read_number(cell, ",") is not None]
    if not commas or any(read_number(cell, ",") is None and read_number(cell) is not None for cell in cells):
        return "."
    return "," if any(read_number(cell) is None for cell in commas) else None


def plain(label: str) -> str:
    """The same for labels that differ only by spaces, letter case, Unicode form, or as 1 does from 1.0."""
    text = " ".join(unicodedata.normalize("NFKC", label).split()).casefold()
    return re.sub(r"^([-+]?\d+)(?:\.0+|,00?)$", r"\1", text)


def class_names(counts: Mapping[str, int]) -> list[str]:
    """One name for each class, its most frequent spelling. Numbers are in numeric order."""
    names = {plain(label): label for label in sorted(counts, key=lambda label: (counts[label], label))}
    numbers = {key: number for key in names if (number := read_number(key)) is not None}
    if len(numbers) == len(names):
        return sorted(numbers, key=lambda key: (numbers[key], key))
    return [names[key] for key in sorted(names)]


def has_head(config: Any, auto_class: Any) -> bool:
    """Whether the checkpoint was saved with a head of this kind."""
    return any(auto_class.__name__.removeprefix("AutoModel") in name for name in config.architectures or [])


def fit_head(config: Any, given: list[str], found: list[str], is_trained: bool) -> None:
    """The `given` classes, else those of a trained head if they cover the ones `found` in the data, else those."""
    if given or not (is_trained and config.num_labels > 1 and covers(config.id2label, found)):
        name_outputs(config, given or found or ["0", "1"])  # with no label, encoding says what is wrong


def name_outputs(config: Any, names: list[str]) -> None:
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
    config.num_labels = len(names)  # PVT stores the count, where other models derive it


def reorder_head(model: Any, trained: Mapping[int, str]) -> Any:
    """If the model's classes are those that its head was `trained` on, in another order, each keeps its weights."""
    old = {plain(name): index for index, name in trained.items()}
    order = [old.get(plain(name), -1) for _, name in sorted(model.config.id2label.items())]
    if sorted(order) == list(range(len(trained))) != order:
        *_, head = (layer for layer in model.modules() if getattr(layer, "out_features", None) == len(order))
        for parameter in head.parameters():
            parameter.data = parameter.data[order]
    return model


def covers(id2label: Mapping[int, str], names: list[str]) -> bool:
    """Whether a trained head already has the data's classes, by name or by index."""
    found = set(map(plain, names))
    return found <= set(map(plain, id2label.values())) or found == set(map(str, id2label))


class Classes:
    """The ways in which data may name each class."""

    def __init__(self, id2label: Mapping[int, str]) -> None:
        self.names = id2label
        self._exact = {name: index for index, name in id2label.items()}
        numbered = any(read_number(name) is not None for name in self._exact)
        self._plain = {} if numbered else {str(index): index for index in id2label}
        self._plain |= {plain(name): index for name, index in self._exact.items()}

    def index(self, label: str) -> int | None:
        return self._exact[label] if label in self._exact else self._plain.get(plain(label))

    def find(self, label: str, counts: dict[str, int]) -> int:
        """The index of a row's label. Another spelling of a class is noted in `counts`."""
        if (index := self.index(label)) is None:
            hint = did_you_mean(label[:80], self.names.values()) or " To have it, list all labels in options.labels."
            raise BadRow(f"has the label {label[:80]!r}, which is not a training label.{hint}")
        if label != self.names[index]:
            counts[f"labelled {label!r} count as {self.names[index]!r}"] = 1
        return index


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
    is_no_number = any(read_number(cell) is None and read_number(cell, ",") is None for cell in numbers)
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
    return set(map(plain, items)) <= {"0", "1"}


@dataclass(frozen=True)
class Reader:
    """The labels in a cell, for known classes."""

    classes: Classes
    flag_count: Callable[[Split], int]

    def __call__(self, cell: str, split: Split) -> list[str]:
        items, names = labels_in(cell), self.classes.names
        if not items or self.flag_count(split) != len(names):
            return items
        return [names[index] for index, item in enumerate(items) if plain(item) == "1"]
