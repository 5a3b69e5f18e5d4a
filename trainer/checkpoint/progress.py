"""Where a run stands. None of it belongs to a rank, so it resumes on any number of them."""

import secrets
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
    loss_terms: dict[str, float] = field(default_factory=dict)  # of "loss", and of a step's further losses
    eval_step: int = 0
    metrics: dict[str, float] = field(default_factory=dict)  # of `eval_step`
    best_step: int | None = None
    best_value: float | None = None
    evals_since_best: int = 0
    eval_sets: list[dict[str, Any]] = field(default_factory=list)  # fingerprints of those that a script has not named
    run_id: str = field(default_factory=lambda: secrets.token_hex(6))  # by which exports and trackers know the run

    @staticmethod
    def of(stored: dict[str, Any]) -> "Progress":
        """The progress that a checkpoint's manifest holds."""
        return Progress(**stored["progress"] | {"scale": LossScale(**stored["progress"]["scale"])})


def under(name: str | None, metrics: dict[str, float]) -> dict[str, float]:
    """The metrics of an eval set by their full names, such as news/loss."""
    return {f"{name}/{key}" if name else key: value for key, value in metrics.items()}
