"""The figures of the steps since the last training record."""

import math
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from samestep.configs import Refusal
from samestep.data.loader import Share
from samestep.data.packing import packings_in
from samestep.data.sources.source import Source, epochs_done
from samestep.trainer.checkpoint.progress import Progress
from samestep.trainer.step.stepper import Result, Stepper

_TAKEN = {"count", "epoch", "grad_norm", "loss_scale", "lr", "skipped"}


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
    scores: dict[str, float] | None = None  # the metrics, if the step ended with an evaluation


@dataclass
class StepMetrics:
    """The loss sums are kept in `progress`, so that a record means the same across a resume."""

    progress: Progress
    stepper: Stepper
    source: Source
    _totals: Any = field(default_factory=Counter)  # of steps, rows, tokens (all, saved) and seconds (all, loading)
    _began: float = 0.0
    _by_part: Mapping[str, float] = field(default_factory=dict)  # the losses of a mixture's sources in the last step

    def begin_step(self) -> None:
        self._began = time.perf_counter()

    def loaded(self) -> None:
        self._totals["loading"] += time.perf_counter() - self._began

    def add(self, share: Share, result: Result, lr: float) -> Report:
        progress, seconds = self.progress, time.perf_counter() - self._began
        rows, tokens = share.examples.rows.tolist(), int(share.examples.lengths.sum())
        saved = sum(each.saved for micro in share.passes if not micro.filler for each in packings_in(micro.batch))
        self._totals.update(steps=1, rows=len(rows), tokens=tokens, seconds=seconds, saved=saved)
        if taken := result.sums.keys() & _TAKEN:
            raise Refusal(
                f"The loss function returns a sum named {min(taken)!r}, which samestep logs itself. Rename it."
            )
        self._by_part = result.by_part
        if result.finite:
            progress.sums |= {name: progress.sums.get(name, 0) + total for name, total in result.sums.items()}
            for name in "loss", *result.further:
                progress.loss_terms[name] = progress.loss_terms.get(name, 0) + result.terms
        return Report(
            step=progress.step,
            loss=result.means["loss"],
            lr=lr,
            grad_norm=result.grad_norm,
            skipped=not result.finite,
            rows=rows,
            tokens=tokens,
            seconds=seconds,
            peak_bytes=int(result.flags["peak_bytes"]),
        )

    def speed(self) -> str:
        return f"{self._totals['tokens'] / self._totals['seconds']:,.0f} {self.source.unit}/s"

    def position(self, last: Report) -> dict[str, Any]:
        return {"step": last.step, "train/epoch": epochs_done(self.source, last.step, self.progress.cursor)}

    def data_figures(self) -> dict[str, float]:
        figures, bad = self.source.figures(self.progress.cursor), self.progress.bad_rows
        return figures | ({"bad_rows": figures.get("bad_rows", 0) + bad} if bad else {})

    def close(self, last: Report) -> dict[str, Any]:
        """The record. All ranks call it together, because their waits are averaged."""
        progress, totals, seconds = self.progress, self._totals, self._totals["seconds"]
        own = (totals["loading"], self.stepper.waits.take(), seconds), totals["saved"]
        waits, saved = zip(*self.stepper.mesh.gather(own), strict=True)
        counts = {name: progress.loss_terms.get(name, progress.loss_terms["loss"]) for name in progress.sums}
        means = {name: progress.sums[name] / count for name, count in counts.items() if count}
        figures = {
            "loss": math.nan,
            **means,
            "lr": last.lr,
            "grad_norm": last.grad_norm,
            "skipped": progress.skipped,
            "rows_per_s": totals["rows"] / seconds,
            "tokens_per_s": totals["tokens"] / seconds,
            "seconds_per_step": seconds / totals["steps"],
            "data_wait": sum(data / whole for data, _, whole in waits) / len(waits),
            "rank_wait": sum(others / whole for _, others, whole in waits) / len(waits),
        }
        if math.isnan(last.lr):  # a script need not show its optimizer
            del figures["lr"]
        if self.stepper.plan.reuses_prefixes:
            figures["tokens_saved"] = sum(saved) / totals["tokens"]
        if self.stepper.plan.precision == "fp16":
            figures["loss_scale"] = progress.scale.value
        progress.sums, progress.loss_terms, self._totals = {}, {}, Counter()
        record = {f"train/{name}": value for name, value in figures.items()}
        record |= {f"data/{name}": value for name, value in self.data_figures().items()}
        record |= {f"data/{name}/loss": loss for name, loss in self._by_part.items()}
        return self.position(last) | record | {"memory/peak_bytes": last.peak_bytes}
