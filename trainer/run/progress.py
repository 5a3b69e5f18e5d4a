"""Where a run stands. None of it belongs to a rank, so it resumes on any number of them."""

import secrets
from dataclasses import dataclass, field
from typing import Any

from samestep.data.sources.source import Cursor
from samestep.trainer.step.precision import LossScale


@dataclass
class Progress:
    step: int = 0  # steps taken
    cursor: Cursor | None = None  # the position in the data. Release 0.1 stored none
    skipped: int = 0  # steps that were not finite
    skipped_in_a_row: int = 0
    scale: LossScale = field(default_factory=LossScale)
    sums: dict[str, float] = field(default_factory=dict)  # of the loss function, since the last training record
    loss_terms: int = 0
    scored_step: int = 0
    scores: dict[str, float] = field(default_factory=dict)  # of `scored_step`
    best_step: int | None = None
    best_score: float | None = None
    scored_since_best: int = 0
    wandb_id: str = field(default_factory=lambda: secrets.token_hex(6))

    @staticmethod
    def of(stored: dict[str, Any]) -> "Progress":
        """From a checkpoint's manifest."""
        fields = stored["progress"] | {"scale": LossScale(**stored["progress"]["scale"])}
        if "loss_sum" in fields:  # release 0.1
            fields["sums"] = {"loss": fields.pop("loss_sum")}
        return Progress(**fields)

    def note_scores(self, scores: dict[str, float], best: str | None, lower_is_better: bool) -> None:
        self.scored_step, self.scores = self.step, scores
        if best is None:
            return
        sign, score = -1 if lower_is_better else 1, scores[best]
        self.scored_since_best += 1
        if sign * score > (float("-inf") if self.best_score is None else sign * self.best_score):
            self.best_step, self.best_score, self.scored_since_best = self.step, score, 0


@dataclass(frozen=True)
class Report:
    """What one optimizer step did, over all ranks."""

    step: int  # counted from 1
    loss: float  # the mean over the step's loss terms
    lr: float
    grad_norm: float  # before clipping
    skipped: bool  # the loss or a gradient was not finite, so the weights stayed as they were
    rows: list[int]  # indices into the training set
    tokens: int  # without padding
    seconds: float
    peak_bytes: int  # of the rank that has needed most
    scores: dict[str, float] | None = None  # if the step ended with an evaluation
