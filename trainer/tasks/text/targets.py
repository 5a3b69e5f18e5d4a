"""What a classifier predicts for a row: one class, several, or a number."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.tasks import BadRow, Split
from samestep.trainer.tasks.text import labels

# A weighted mean divides by the sum of the weights, and the step counts terms in whole numbers. So the lightest class
# counts as this many terms, which is finer than fp32.
_TERMS = 2**24


class Target(NamedTuple):
    label: Any
    class_name: str | None = None
    terms: int = 1  # of the loss


@dataclass
class OneClass:
    classes: labels.Classes
    weights: list[float] | None
    metric_names = ("accuracy", "f1")

    @cached_property
    def _terms(self) -> list[int] | None:
        if self.weights is None:
            return None
        return [round(weight / min(filter(None, self.weights)) * _TERMS) for weight in self.weights]

    def read(self, cell: str, split: Split, counts: dict[str, int]) -> Target:
        index = self.classes.find(cell, counts)
        return Target(index, self.classes.names[index], self._terms[index] if self._terms else 1)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, _beside(logits, self._terms), reduction="sum")

    def decide(self, logits: Tensor) -> list[Any]:
        return [self.classes.names[index] for index in logits.argmax(dim=1).tolist()]

    def shown(self, label: Any) -> Any:
        return self.classes.names[label]

    def metrics(self, predictions: list[Any], truth: list[Any]) -> dict[str, float]:
        from sklearn import metrics

        guesses = list(map(self.classes.index, predictions))
        f1 = metrics.f1_score(truth, guesses, average="macro", zero_division=0)
        return {"accuracy": metrics.accuracy_score(truth, guesses), "f1": f1}


@dataclass
class SeveralClasses:
    classes: labels.Classes
    weights: list[float] | None  # of each class's positive rows
    listed: Callable[[str, Split], list[str]]  # the labels in a cell
    metric_names = ("accuracy", "f1", "micro_f1")

    def read(self, cell: str, split: Split, counts: dict[str, int]) -> Target:
        found = {self.classes.find(label, counts) for label in self.listed(cell, split)}
        counts.update({f"labelled {self.classes.names[index]!r}": 1 for index in found})
        return Target([float(index in found) for index in range(len(self.classes.names))])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        weights = _beside(logits, self.weights)
        return F.binary_cross_entropy_with_logits(logits, targets, pos_weight=weights) * len(logits)

    def decide(self, logits: Tensor) -> list[Any]:
        return list(map(self.shown, (logits > 0).tolist()))

    def shown(self, label: Any) -> Any:
        return [self.classes.names[index] for index, is_on in enumerate(label) if is_on]

    def metrics(self, predictions: list[Any], truth: list[Any]) -> dict[str, float]:
        names = [self.classes.names[index] for index in range(len(self.classes.names))]
        guesses, right = np.array([[name in guess for name in names] for guess in predictions]), np.array(truth) > 0
        hits, totals = 2 * (guesses & right).sum(axis=0), guesses.sum(axis=0) + right.sum(axis=0)
        return {
            "accuracy": (guesses == right).all(axis=1).mean(),
            "f1": (hits / totals.clip(1)).sum() / max(np.count_nonzero(totals), 1),
            "micro_f1": hits.sum() / max(totals.sum(), 1),
        }


@dataclass
class Number:
    mark: Callable[[Split], str | None]  # the decimal mark of a split's targets
    metric_names = ("mse", "mae")

    def read(self, cell: str, split: Split, counts: dict[str, int]) -> Target:
        if (mark := self.mark(split)) is None and "," in cell:
            raise BadRow(
                f"has the target {cell!r}, which can be read in two ways. Set options.decimal: point or comma."
            )
        if (number := labels.read_number(cell, mark or ".")) is None:
            raise BadRow(f"has the target {cell[:80]!r}, but regression needs a number (options.regression, .decimal).")
        return Target(number)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(logits[:, 0], targets.float(), reduction="sum")

    def decide(self, logits: Tensor) -> list[Any]:
        return logits[:, 0].tolist()

    def shown(self, label: Any) -> Any:
        return label

    def metrics(self, predictions: list[Any], truth: list[Any]) -> dict[str, float]:
        errors = np.subtract(predictions, truth)
        return {"mse": np.square(errors).mean(), "mae": np.abs(errors).mean()}


class Relevance:
    """One logit for yes or no, as a reranker has it. A prediction is the probability of yes."""

    metric_names = ("accuracy", "f1", "average_precision")

    def read(self, cell: str, split: Split, counts: dict[str, int]) -> Target:
        if (label := labels.YES_OR_NO.get(labels.plain(cell))) is None:
            raise BadRow(f"has the label {cell[:80]!r}, but this model takes 0 or 1.")
        return Target(float(label), str(label))

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits[:, 0], targets.float(), reduction="sum")

    def decide(self, logits: Tensor) -> list[Any]:
        return logits[:, 0].double().sigmoid().tolist()

    def shown(self, label: Any) -> Any:
        return int(label)

    def metrics(self, predictions: list[Any], truth: list[Any]) -> dict[str, float]:
        from sklearn import metrics

        guesses = np.greater(predictions, 0.5)
        precision = metrics.average_precision_score(truth, np.nan_to_num(predictions)) if any(truth) else 0
        f1 = metrics.f1_score(truth, guesses, zero_division=0)
        return {"accuracy": metrics.accuracy_score(truth, guesses), "f1": f1, "average_precision": precision}


def balanced_weights(rows: Mapping[int, int], total: int, classes: int, is_multi_label: bool) -> list[float]:
    """Class weights from each class's number of `rows`, of the `total`.

    As scikit-learn has them, or else negatives / positives.
    """
    counts = Counter(rows)
    if is_multi_label:
        return [max(total - counts[index], 1) / max(counts[index], 1) for index in range(classes)]
    return [total / classes / counts[index] if counts[index] else 1.0 for index in range(classes)]


def _beside(tensor: Tensor, values: list[Any] | None) -> Tensor | None:
    return None if values is None else torch.tensor(values, dtype=torch.float32).to(tensor.device, non_blocking=True)
