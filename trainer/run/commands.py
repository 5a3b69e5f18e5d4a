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
from samestep.trainer.run import config_loop, failures, scoring
from samestep.trainer.run.evaluate import Evaluator
from samestep.trainer.run.precompute import with_precomputed
from samestep.trainer.run.setup import at_work, heartbeat_of, inferring, prepare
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

    def attempt(mesh: Mesh) -> Iterator[Report]:
        heartbeat = heartbeat_of(config, mesh, stop)
        with heartbeat.beating(), failures.noting(mesh), collecting_warnings([]) as warnings:
            sources = prepare(task := resume.task_of_run(config, kind), ALL_SPLITS, mesh)
            training = config_loop.training(task, sources, mesh, stop, heartbeat)
            with at_work(config, mesh, stop), training as parts, stop.listening():
                stop.begin_work()
                reports = config_loop.train(*parts)
                yield from profiled(reports, config.run.folder, mesh) if config.log.profile else reports
                for warning in warnings:
                    log.warning(warning)

    return _attempts(config, place, attempt)


def evaluate(config: Config, place: Mesh, kind: Kind = None, stop: StopRequest | None = None) -> dict[str, float]:
    def attempt(mesh: Mesh) -> Iterator[dict[str, float]]:
        with _trained(config, mesh, kind, stop or StopRequest(), "eval") as (evaluator, loaders, step):
            for loader in loaders.values():
                name = scoring.name_of_eval_rows(loader.source, evaluator.task.config, step) if mesh.leads else None
                yield under(loader.source.set_name, evaluator.metrics(loader, step, mesh.broadcast(name)))

    return {key: value for metrics in _attempts(config, place, attempt) for key, value in metrics.items()}


def predict(config: Config, place: Mesh, kind: Kind = None, stop: StopRequest | None = None) -> Path:
    def attempt(mesh: Mesh) -> Iterator[Path]:
        with _trained(config, mesh, kind, stop or StopRequest(), "test") as (evaluator, loaders, _):
            yield evaluator.write_predictions(loaders["test"])

    return list(_attempts(config, place, attempt))[-1]


@contextlib.contextmanager
def _trained(
    config: Config, mesh: Mesh, kind: Kind, stop: StopRequest, split: Split
) -> Iterator[tuple[Evaluator, dict[str, Loader], int]]:
    task, exported, checkpoint, step = scoring.trained_task(config, kind, mesh)
    sources = prepare(task, [split], mesh)
    with at_work(config, mesh, stop):
        sources = with_precomputed(task, sources, mesh, stop)
        with inferring(task, sources, mesh, stop, checkpoint, exported, step) as (evaluator, loaders):
            yield evaluator, loaders, step


def _attempts(config: Config, place: Mesh, attempt: Callable[[Mesh], Iterator[T]]) -> Generator[T, None, None]:
    """A single rank starts again by itself: it has no launcher to do that, and no other ranks to leave behind."""
    while True:
        try:
            with printing(place.leads), leaving_together(join(place, config.device)) as mesh:
                agreement.check_config(config, mesh)
                yield from attempt(mesh)
            return
        except Restart as restart:
            if place.ranks > 1:
                raise
            say(str(restart), sys.stdout)
        gc.collect()  # the last attempt's model
