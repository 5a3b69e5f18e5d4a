"""What each command does in one process, be it alone or one of many ranks."""

import contextlib
import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from samestep.configs.layout import Layout, Place
from samestep.configs.schema import Config, Split
from samestep.launch.preflight import preflight, summary
from samestep.trainer import evaluate as evaluation
from samestep.trainer import loop
from samestep.trainer.build import build_engine, build_run
from samestep.trainer.engine import Engine
from samestep.trainer.export import exported_step
from samestep.trainer.folder import claim
from samestep.trainer.job import create_task
from samestep.trainer.logs.journal import Journal, Sink
from samestep.trainer.logs.metrics_file import MetricsFile
from samestep.trainer.logs.terminal import Bar, printing
from samestep.trainer.predictions import write_predictions
from samestep.trainer.progress import Progress, Report
from samestep.trainer.signals import StopRequest
from samestep.trainer.task import Task
from samestep.trainer.verify import verify
from samestep.trainer.world import World, choose_device, join

log = logging.getLogger(__name__)


def train(config: Config, place: Place, kind: type[Task] | None = None) -> Generator[Report, None, None]:
    with _rank(config, place) as (world, stop):
        job = preflight(create_task(config, kind), world.layout)
        with claim(job.folder, world), build_run(job, world, stop) as run, stop.listening():
            yield from loop.train(run)


def evaluate(config: Config, place: Place, kind: type[Task] | None = None) -> dict[str, float]:
    with _trained(config, place, kind, "eval") as (engine, journal):
        return evaluation.score(engine, journal, journal.progress.step)


def predict(config: Config, place: Place, kind: type[Task] | None = None) -> Path:
    with _trained(config, place, kind, "test") as (engine, journal):
        results, folder = evaluation.predict(engine, journal), engine.job.folder
        if engine.world.leads:
            log.info("Wrote %s", write_predictions(results, folder))
        for _ in results:  # the other ranks still have their part to compute
            pass
        return folder / "predictions.jsonl"


def check(config: Config, gpus: int, nodes: int, *, shown: bool = True, verified: bool = False) -> dict[str, Any]:
    """The preflight for a layout that need not be this machine's."""
    device = choose_device(config, 1) if config.device == "auto" else config.device
    layout = Layout(device, gpus * nodes, gpus, "--nodes x --gpus" if nodes > 1 else "--gpus")
    with printing(shown):
        job = preflight(create_task(config), layout)
        if not verified:
            return summary(job)
        difference = verify(job)
        log.info("Verified: two cuts of real examples give the same gradient, within %.1e.", difference)
        return summary(job) | {"verified": difference}


@contextlib.contextmanager
def _rank(config: Config, place: Place) -> Iterator[tuple[World, StopRequest]]:
    with printing(place.rank == 0), join(config, place) as world:
        yield world, StopRequest()


@contextlib.contextmanager
def _trained(config: Config, place: Place, kind: type[Task] | None, split: Split) -> Iterator[tuple[Engine, Journal]]:
    """The run's exported model where there is one, else `model.name`."""
    with _rank(config, place) as (world, stop):
        folder = Path(config.run.dir).expanduser() / "model"
        exported = folder if folder.is_dir() else None
        log.info("Using %s", exported or f"{config.model.name or 'a new model'}, since there is no {folder}")
        job = preflight(create_task(config, kind, exported), world.layout, [split])
        with claim(job.folder, world), Bar(world.leads) as bar:
            sinks: list[Sink] = [MetricsFile(job.folder / "metrics.jsonl")] if world.leads else []
            progress = Progress(step=exported_step(folder))
            yield build_engine(job, world, stop, exported), Journal(job, progress, sinks, bar)
