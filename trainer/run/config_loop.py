"""The training loop. One for every task and any number of ranks."""

import contextlib
import dataclasses
from collections.abc import Iterator
from functools import partial

from samestep.configs import Stopped
from samestep.data.sources.epochs import ends_epoch
from samestep.trainer.checkpoint.progress import is_minimised
from samestep.trainer.checks.memory_trial import check_best
from samestep.trainer.export.model import export
from samestep.trainer.logs.step_metrics import Report
from samestep.trainer.run.evaluate import evaluate_split
from samestep.trainer.run.optim import MovingAverage, Optimizer
from samestep.trainer.run.trainer import Trainer
from samestep.trainer.tasks.objective import objective_of


def train(trainer: Trainer, optimizer: Optimizer, average: MovingAverage | None) -> Iterator[Report]:
    """Take the remaining steps, yielding a report for each, and export the model."""
    task, progress, patience = trainer.task, trainer.progress, trainer.config.eval.patience
    if _evaluation_is_due(trainer):  # eval.at_start, or a stop has cut the last one short
        _evaluate(trainer, average)
        trainer.save()

    for share in trainer.shares():
        if patience and progress.evals_since_best >= patience:
            break
        share, result = trainer.backward(share, objective_of(task))
        lr = optimizer.set_learning_rate(progress.step, trainer.steps)
        if result.finite:
            optimizer.step(result.grad_norm)
            task.after_step(trainer.model, progress.step)
            if average:
                average.update()
        report = trainer.report(share, result, lr)

        if _evaluation_is_due(trainer) and not result.flags["stop"]:
            report = dataclasses.replace(report, scores=_evaluate(trainer, average))
        trainer.save_if_due(result)
        trainer.mesh.activity.mark("the caller's code", patient=True)
        yield report
        if result.flags["stop"]:
            trainer.stop()

    trainer.finish(partial(export, task))


def _evaluation_is_due(trainer: Trainer) -> bool:
    config, step = trainer.config.eval, trainer.progress.step
    if "eval" not in trainer.loaders:
        return False
    if step == 0:
        return config.at_start
    source = trainer.loaders["train"].source
    is_due = step % config.every == 0 if config.every else ends_epoch(source, step, trainer.progress.cursor)
    return trainer.progress.eval_step < step and (is_due or step == trainer.steps)


def _evaluate(trainer: Trainer, average: MovingAverage | None) -> dict[str, float]:
    task, best, step = trainer.task, trainer.config.eval.best, trainer.progress.step
    try:
        with average.in_model() if average else contextlib.nullcontext():
            metrics = evaluate_split(
                task, trainer.stepper, trainer.loaders["eval"], trainer.logger, trainer.stop_request, step
            )
    except Stopped:
        trainer.stop()
    if best and best not in metrics:
        trainer.save()
        check_best(task, list(metrics))
    if step:  # the untrained model has no checkpoint, and so cannot be the best
        trainer.progress.note_metrics(metrics, best, is_minimised(best or "", task.minimise))
    return metrics
