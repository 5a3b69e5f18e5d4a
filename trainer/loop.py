"""The training loop. One for every task and any number of ranks."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import NoReturn

from samestep.configs.errors import Refusal, Stopped, did_you_mean
from samestep.trainer.evaluate import score
from samestep.trainer.export import export_run
from samestep.trainer.progress import Report
from samestep.trainer.run import Run
from samestep.trainer.step import take_step


def train(run: Run) -> Iterator[Report]:
    """Take the remaining steps, yielding a report for each, and export the model."""
    every = run.job.config.checkpoint.every
    if _score_is_due(run):  # a stop cut the last evaluation short
        _score(run)
        run.checkpoints.save()

    began = time.perf_counter()
    for share in run.loader.shares(run.progress.step):
        if _out_of_patience(run):
            break
        report, agreed = take_step(run, share, began)
        run.journal.step(report)
        if agreed.leak:
            run.leaks.report(run.engine.world)
        run.leaks.note(report.step)

        if _score_is_due(run) and not agreed.stop:
            report = dataclasses.replace(report, scores=_score(run))
        is_best = run.progress.best_step == report.step
        if agreed.stop or agreed.save or is_best or (every and report.step % every == 0):
            run.checkpoints.save()
        run.engine.world.status.mark("the caller's code", patient=True)
        yield report
        run.engine.world.status.mark("the loading of rows")
        if agreed.stop:
            _stop(run)
        began = time.perf_counter()

    run.checkpoints.save()
    run.journal.finished(export_run(run.job, run.engine.world, run.checkpoints, run.progress))


def _score_is_due(run: Run) -> bool:
    job, step = run.job, run.progress.step
    every = job.config.eval.every or job.geometry["train"].batches
    return "eval" in job.examples and run.progress.scored_step < step and (step % every == 0 or step == job.steps)


def _score(run: Run) -> dict[str, float]:
    scores, best = None, run.job.config.eval.best
    with contextlib.suppress(Stopped):
        scores = score(run.engine, run.journal, run.progress.step)
    if scores is None:
        _stop(run)
    if best and best not in scores:
        run.checkpoints.save()
        raise Refusal(f"eval.best is {best!r}, but the scores are {', '.join(scores)}.{did_you_mean(best, scores)}")
    run.progress.note_scores(scores, best, best in run.job.task.minimise)
    return scores


def _out_of_patience(run: Run) -> bool:
    patience = run.job.config.eval.patience
    return patience is not None and run.progress.scored_since_best >= patience


def _stop(run: Run) -> NoReturn:
    run.checkpoints.save()
    run.checkpoints.wait()
    raise Stopped(f"Stopped and saved at step {run.progress.step}. The same command resumes.")
