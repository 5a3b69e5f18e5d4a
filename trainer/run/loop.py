"""The training loop. One for every task and any number of ranks."""

import dataclasses
from collections.abc import Iterator

from samestep.configs import Stopped
from samestep.trainer.run.evaluate import score
from samestep.trainer.run.export import export_run
from samestep.trainer.run.optim import Optimizer
from samestep.trainer.run.progress import Report
from samestep.trainer.run.sources import check_best
from samestep.trainer.run.trainer import Trainer


def train(trainer: Trainer, optimizer: Optimizer) -> Iterator[Report]:
    """Take the remaining steps, yielding a report for each, and export the model."""
    task, progress, patience = trainer.task, trainer.progress, trainer.config.eval.patience
    if _evaluation_is_due(trainer):  # a stop cut the last one short
        _evaluate(trainer)
        trainer.save()

    for share in trainer.shares():
        if patience and progress.scored_since_best >= patience:
            break
        result = trainer.backward(share, task.loss)
        lr = optimizer.set_learning_rate(progress.step, trainer.steps)
        if result.finite:
            optimizer.step(result.grad_norm)
        report = trainer.report(share, result, lr)

        if _evaluation_is_due(trainer) and not result.flags["stop"]:
            report = dataclasses.replace(report, scores=_evaluate(trainer))
        trainer.save_if_due(result)
        trainer.mesh.activity.mark("the caller's code", patient=True)
        yield report
        if result.flags["stop"]:
            trainer.stop()

    trainer.save()
    trainer.store.wait()
    trainer.journal.finished(progress, trainer.steps, export_run(task, trainer.mesh, progress))


def _evaluation_is_due(trainer: Trainer) -> bool:
    step, every = trainer.progress.step, trainer.config.eval.every or trainer.loaders["train"].source.steps_per_epoch
    is_new = "eval" in trainer.loaders and trainer.progress.scored_step < step
    return is_new and (step % every == 0 or step == trainer.steps)


def _evaluate(trainer: Trainer) -> dict[str, float]:
    task, best, step = trainer.task, trainer.config.eval.best, trainer.progress.step
    try:
        scores = score(task, trainer.stepper, trainer.loaders["eval"], trainer.journal, trainer.stop_request, step)
    except Stopped:
        trainer.stop()
    if best and best not in scores:
        trainer.save()
        check_best(best, list(scores))
    trainer.progress.note_scores(scores, best, best in task.minimise)
    return scores
