"""From the labels in the data to a model's classes, or to numbers with a decimal point or comma."""

import math
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

from samestep.tasks import BadRow, did_you_mean

YES_OR_NO = {"0": 0, "1": 1, "false": 0, "true": 1, "no": 0, "yes": 1}

_FORMS = {
    mark: re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:[{thousands} ']\d{{3}})+|\d*)(?:[{mark}]\d*)?(?:[eE][-+]?\d+)?")
    for mark, thousands in (".,", ",.")
}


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
