"""Where a run stands. None of it belongs to a rank, so it resumes on any number of them."""

import re
import secrets
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from samestep.data.sources.source import Cursor
from samestep.trainer.step.precision import LossScale


@dataclass
class Progress:
    step: int = 0  # steps taken
    cursor: Cursor = field(default_factory=dict)  # the position in the data
    skipped: int = 0  # steps that were not finite
    skipped_in_a_row: int = 0
    bad_rows: int = 0  # that were left out of their steps, because their loss was not finite
    scale: LossScale = field(default_factory=LossScale)
    sums: dict[str, float] = field(default_factory=dict)  # of the loss function, since the last training record
    loss_terms: dict[str, float] = field(default_factory=dict)  # of each sum. A script may leave one out of some steps
    eval_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # of `eval_step`
    best_step: int | None = None
    best_value: float | None = None
    evals_since_best: int = 0
    eval_sets: list[dict[str, Any]] = field(default_factory=list)  # fingerprints of those that a script has not named
    wandb_id: str = field(default_factory=lambda: secrets.token_hex(6))

    @staticmethod
    def of(stored: dict[str, Any]) -> "Progress":
        """The progress that a checkpoint's manifest holds."""
        return Progress(**stored["progress"] | {"scale": LossScale(**stored["progress"]["scale"])})

    def note_candidate(self, value: float, lower_is_better: bool) -> None:
        """The present step has this value of the metric that chooses the best."""
        sign = -1 if lower_is_better else 1
        self.evals_since_best += 1
        if sign * value > (float("-inf") if self.best_value is None else sign * self.best_value):
            self.best_step, self.best_value, self.evals_since_best = self.step, value, 0


def is_minimised(metric: str, names: Collection[str]) -> bool:
    """Whether it is one of `names`, or has one among its words, as val_loss does."""
    return metric in names or any(word in names for word in re.split(r"[\W_]", metric.lower()))


def under(name: str | None, metrics: dict[str, float]) -> dict[str, float]:
    """The metrics of an eval set by their full names, such as news/loss."""
    return {f"{name}/{key}" if name else key: value for key, value in metrics.items()}
