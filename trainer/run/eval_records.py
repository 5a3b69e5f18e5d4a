"""What a run keeps of its evaluations: which set each was of, which step is the best, and when patience ends."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

from samestep.configs import Refusal
from samestep.data.sources.fingerprint import Fingerprint, fingerprint, is_same
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint.progress import Progress
from samestep.trainer.checks.best_metric import check_best
from samestep.trainer.tasks import Task


@dataclass
class EvalRecords:
    """All that a resume needs of them is in `progress`."""

    task: Task
    progress: Progress
    other_metrics: set[str] = field(default_factory=set)  # of the sets that eval.best does not name
    _latest: tuple[int, float] | None = None  # value of eval.best, after its step
    _best_set: Fingerprint | None = None

    @property
    def is_out_of_patience(self) -> bool:
        return self.progress.evals_since_best >= (self.task.config.eval.patience or math.inf)

    @property
    def best(self) -> dict[str, Any] | None:
        """The best evaluation so far, as `samestep status` shows it."""
        metric, progress = self.task.config.eval.best, self.progress
        if not metric or progress.best_step is None:
            return None
        is_minimised = self._is_minimised(metric.rpartition("/")[2])
        return {"metric": metric, "value": progress.best_value, "step": progress.best_step, "minimised": is_minimised}

    def add(self, metrics: dict[str, float]) -> None:
        """Keep metrics of the present step. If eval.best is among them, the step competes for the export."""
        progress, best = self.progress, self.task.config.eval.best
        progress.metrics, progress.eval_step = progress.metrics | metrics, progress.step
        if best not in metrics:
            return
        sign = -1 if self._is_minimised(best.rpartition("/")[2]) else 1
        progress.evals_since_best += 1
        if sign * metrics[best] > (-math.inf if progress.best_value is None else sign * progress.best_value):
            progress.best_step, progress.best_value, progress.evals_since_best = progress.step, metrics[best], 0

    def _is_minimised(self, metric: str) -> bool:
        """Whether the task names it, or one of its words, as of val_loss."""
        return not {metric, *re.split(r"[\W_]", metric.lower())}.isdisjoint(self.task.minimise)

    def add_one_set(self, metrics: dict[str, float], name: str | None, in_loop: bool) -> bool:
        """The same for a script, which evaluates one set at a time. True if that has competed for the export."""
        step, best = self.progress.step, self.task.config.eval.best
        if best and in_loop and step:
            if best in metrics or best.rpartition("/")[0] == (name or ""):
                check_best(self.task, list(metrics))
                self._check_repeat(step, best, metrics[best])
                self.add(metrics)
                return True
            self.other_metrics.update(metrics)
        self.progress.metrics = self.progress.metrics | metrics
        return False

    def _check_repeat(self, step: int, best: str, value: float) -> None:
        if self._latest and self._latest[0] == step and not math.isclose(self._latest[1], value, rel_tol=1e-6):
            raise Refusal(
                f"Step {step} has two evaluations with other values of {best!r}, which is eval.best. "
                'Give the one that does not choose the best model a name, as in loop.evaluate(..., name="other").'
            )
        self._latest = step, value

    def name_of(self, source: Source, given: str | None, in_loop: bool) -> str | None:
        """The name of a script's set. Of those that were given none, the first within the loop needs none."""
        config, known = self.task.config, self.progress.eval_sets
        best = (in_loop and config.eval.best) or ""
        if given:
            if best.startswith(f"{given}/"):
                before, self._best_set = self._best_set, fingerprint(source, config)
                if before and not is_same(before, self._best_set):
                    raise Refusal(
                        f"loop.evaluate has been given two datasets as {given!r}, which eval.best names. Rename one."
                    )
            return given
        own = fingerprint(source, config)
        at = next((at for at, other in enumerate(known) if is_same(other, own)), len(known))
        if at and best and "/" not in best:
            raise Refusal(
                f"loop.evaluate has been given two datasets, and eval.best is {best!r}, which may be of either. "
                'Give the one that does not choose the best model a name, as in loop.evaluate(..., name="train").'
            )
        if at == len(known) and (in_loop or known):
            known.append(own)
        return f"set{at + 1}" if at else None
