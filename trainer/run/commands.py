"""What each command does in one process, be it alone or one of many ranks."""

import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

from samestep.configs import Config, Restart, Split
from samestep.data.loader import Loader
from samestep.trainer.checkpoint import resume
from samestep.trainer.checkpoint.progress import under
from samestep.trainer.checks import agreement
from samestep.trainer.logs.profile import profiled
from samestep.trainer.logs.step_metrics import Report
from samestep.trainer.logs.terminal import collecting_warnings, printing, say
from samestep.trainer.run import config_loop, scoring
from samestep.trainer.run.evaluate import Evaluator
from samestep.trainer.run.precompute import with_precomputed
from samestep.trainer.run.setup import at_work, inferring, prepare
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import ALL_SPLITS
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.rendezvous import join, leaving_together
from samestep.trainer.tasks import Task

log = logging.getLogger(__name__)

Kind = type[Task] | None


def train(
    config: Config, place: Mesh, kind: Kind = None, stop: StopRequest | None = None
) -> Generator[Report, None, None]:
    stop = stop or StopRequest()

    def once() -> Iterator[Report]:
        with _joined(config, place) as mesh, collecting_warnings([]) as warnings:
            sources = prepare(task := resume.task_of_run(config, kind), ALL_SPLITS, mesh)
            with (
                at_work(config, mesh, stop),
                config_loop.training(task, sources, mesh, stop) as parts,
                stop.listening(),
            ):
                stop.begin_work()
                reports = config_loop.train(*parts)
                yield from profiled(reports, config.run.folder, mesh) if config.log.profile else reports
                for warning in warnings:
                    log.warning(warning)

    while True:
        with _restarting_alone(place):
            yield from once()
            return
        gc.collect()  # the last attempt's model


def evaluate(config: Config, place: Mesh, kind: Kind = None, stop: StopRequest | None = None) -> dict[str, float]:
    def work(evaluator: Evaluator, loaders: dict[str, Loader], step: int) -> dict[str, float]:
        found: dict[str, float] = {}
        for loader in loaders.values():
            source, mesh = loader.source, evaluator.stepper.mesh
            name = mesh.broadcast(
                scoring.name_of_eval_rows(source, evaluator.task.config, step) if mesh.leads else None
            )
            found |= under(source.set_name, evaluator.metrics(loader, step, name))
        return found

    return _with_trained(config, place, kind, stop or StopRequest(), "eval", work)


def predict(config: Config, place: Mesh, kind: Kind = None, stop: StopRequest | None = None) -> Path:
    def work(evaluator: Evaluator, loaders: dict[str, Loader], step: int) -> Path:
        return evaluator.write_predictions(loaders["test"])

    return _with_trained(config, place, kind, stop or StopRequest(), "test", work)


def _with_trained(
    config: Config, place: Mesh, kind: Kind, stop: StopRequest, split: Split, work: Callable[..., T]
) -> T:
    def once() -> T:
        with _joined(config, place) as mesh:
            task, exported, checkpoint, step = scoring.trained_task(config, kind, mesh)
            sources = prepare(task, [split], mesh)
            with at_work(config, mesh, stop):
                sources = with_precomputed(task, sources, mesh, stop)
                with inferring(task, sources, mesh, stop, checkpoint=checkpoint, exported=exported, step=step) as parts:
                    return work(*parts, step)

    while True:
        with _restarting_alone(place):
            return once()
        gc.collect()


@contextlib.contextmanager
def _joined(config: Config, place: Mesh) -> Iterator[Mesh]:
    with printing(place.leads), leaving_together(join(place, config.device)) as mesh:
        agreement.check_config(config, mesh)
        yield mesh


@contextlib.contextmanager
def _restarting_alone(place: Mesh) -> Iterator[None]:
    """A single rank has no launcher to restart it, and no other ranks to leave behind."""
    try:
        yield
    except Restart as restart:
        if place.ranks > 1:
            raise
        say(str(restart), sys.stdout)
