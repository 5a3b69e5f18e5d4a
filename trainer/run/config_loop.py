"""The training loop of a config. One for every task and any number of ranks."""

import contextlib
from collections.abc import Iterator
from functools import partial

from samestep.data.sources.source import Sources
from samestep.trainer.checkpoint import resume
from samestep.trainer.export.model import export
from samestep.trainer.logs.status import Heartbeat
from samestep.trainer.logs.step_metrics import Report
from samestep.trainer.run.optim import Optimizer
from samestep.trainer.run.precompute import with_precomputed
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.trainer import Trainer
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Task


def train(trainer: Trainer, optimizer: Optimizer) -> Iterator[Report]:
    """Take the remaining steps, yielding a report for each, and export the model."""
    if trainer.evaluate_if_due():  # eval.at_start, or a stop has cut the last evaluation short
        trainer.save()

    for share in trainer.shares():
        share, result = trainer.backward(share)
        lr = optimizer.set_learning_rate(trainer.progress.step, trainer.steps)
        if result.finite:
            optimizer.step(result.grad_norm)
            trainer.task.after_step(trainer.model, trainer.progress.step)
        report = trainer.end_step(share, result, lr)
        trainer.mesh.activity.mark("the caller's code", patient=True)
        yield report
        if result.flags["stop"]:
            trainer.stop()

    trainer.finish(partial(export, trainer.task))


@contextlib.contextmanager
def training(
    task: Task, sources: Sources, mesh: Mesh, stop: StopRequest, heartbeat: Heartbeat | None = None
) -> Iterator[tuple[Trainer, Optimizer]]:
    """A trainer and an optimizer that are ready for the next step."""
    start = resume.find_start(task, sources, mesh)
    sources = with_precomputed(task, sources, mesh, stop)
    with contextlib.ExitStack() as stack:
        trainer = Trainer(task, sources, mesh, start, stop, heartbeat or Heartbeat(task.config, None, []), stack)
        with trainer.recovering():
            optimizer = Optimizer(task, trainer.stepper.strategy)
            if task.capabilities.has_state_dict:
                trainer.keep("task", task)
            trainer.check()
            trainer.checks.warn_of_unreached()
            trainer.keep("optimizer", optimizer.inner)
            optimizer.allocate()
            trainer.begin()
            with trainer.open():
                yield trainer, optimizer
