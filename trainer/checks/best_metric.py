"""Whether `eval.best` names a metric that the run will have, found out as early as the task allows."""

from collections.abc import Sequence
from typing import Any

from samestep.configs import Refusal, did_you_mean
from samestep.trainer.step.loss import named_sums
from samestep.trainer.tasks import Task


def best_is_a_named_sum(task: Task) -> bool:
    """Then only a pass through the model shows whether `eval.best` is spelt right."""
    is_named = task.config.eval.best not in (None, "loss") and task.metric_names is None
    is_named = is_named and "/" not in (task.config.eval.best or "")
    return is_named and not task.capabilities.predicts_in_eval and not task.capabilities.has_step_loss


def try_evaluating(task: Task, model: Any, batch: Any) -> None:
    sums, _ = task.evaluate(model, batch)
    if best_is_a_named_sum(task):
        check_best(task, list(named_sums(sums)))


def check_best(task: Task, names: Sequence[str]) -> None:
    if (best := task.config.eval.best) and best not in names:
        raise Refusal(f"eval.best is {best!r}, but the metrics are {', '.join(names)}.{did_you_mean(best, names)}")
