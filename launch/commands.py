"""What each command does in one process, be it alone or one of many ranks."""

import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path

from samestep.configs.display import say
from samestep.configs.errors import Restart
from samestep.configs.layout import Place
from samestep.configs.schema import Config, Split
from samestep.data import hub
from samestep.data.prepared import Prepared
from samestep.launch.preflight import ALL_SPLITS, preflight
from samestep.trainer import evaluate as evaluation
from samestep.trainer import loop
from samestep.trainer.build import build_engine, build_run
from samestep.trainer.engine import Engine
from samestep.trainer.export import exported_step
from samestep.trainer.folder import claim
from samestep.trainer.job import Job, create_task
from samestep.trainer.logs.journal import Journal, Sink
from samestep.trainer.logs.metrics_file import MetricsFile
from samestep.trainer.logs.terminal import Bar, printing
from samestep.trainer.logs.timing import profiled
from samestep.trainer.parallel import T
from samestep.trainer.predictions import write_predictions
from samestep.trainer.progress import Progress, Report
from samestep.trainer.signals import StopRequest
from samestep.trainer.task import Task
from samestep.trainer.watch import watching
from samestep.trainer.world import World, join

log = logging.getLogger(__name__)

OnHang = Callable[[str], None] | None


def train(
    config: Config,
    place: Place,
    kind: type[Task] | None = None,
    stop: StopRequest | None = None,
    on_hang: OnHang = None,
) -> Generator[Report, None, None]:
    stop = stop or StopRequest()

    def once() -> Iterator[Report]:
        with printing(place.rank == 0), join(config, place) as world:
            job = preflight(_downloaded(create_task(config, kind), ALL_SPLITS, world), world.layout)
            with _settled(job, world, on_hang), build_run(job, world, stop) as run, stop.listening():
                stop.begin_work()
                trace = job.folder / "logs" / f"trace-rank-{world.rank}.json"
                yield from profiled(loop.train(run), trace) if config.log.profile else loop.train(run)

    while True:
        with _restarting_alone(place):
            yield from once()
            return
        gc.collect()  # the last attempt's model


def evaluate(
    config: Config,
    place: Place,
    kind: type[Task] | None = None,
    stop: StopRequest | None = None,
    on_hang: OnHang = None,
) -> dict[str, float]:
    def score(engine: Engine, journal: Journal) -> dict[str, float]:
        return evaluation.score(engine, journal, journal.progress.step)

    return _with_trained(config, place, kind, stop or StopRequest(), on_hang, "eval", score)


def predict(
    config: Config,
    place: Place,
    kind: type[Task] | None = None,
    stop: StopRequest | None = None,
    on_hang: OnHang = None,
) -> Path:
    def write(engine: Engine, journal: Journal) -> Path:
        results, folder = evaluation.predict(engine, journal), engine.job.folder
        if engine.world.leads:
            dataset = engine.job.examples["test"].dataset
            gaps = dataset.gaps if isinstance(dataset, Prepared) else []
            log.info("Wrote %s", write_predictions(results, folder, gaps))
        for _ in results:  # the other ranks still have their part to compute
            pass
        return folder / "predictions.jsonl"

    return _with_trained(config, place, kind, stop or StopRequest(), on_hang, "test", write)


def _with_trained(
    config: Config,
    place: Place,
    kind: type[Task] | None,
    stop: StopRequest,
    on_hang: OnHang,
    split: Split,
    work: Callable[[Engine, Journal], T],
) -> T:
    """`work` with the run's exported model where there is one, else with `model.name`."""
    folder = Path(config.run.dir).expanduser() / "model"
    exported = folder if folder.is_dir() else None

    def once() -> T:
        with printing(place.rank == 0), join(config, place) as world:
            log.info("Using %s", exported or f"{config.model.name or 'a new model'}, since there is no {folder}")
            job = preflight(_downloaded(create_task(config, kind, exported), [split], world), world.layout, [split])
            with (
                _settled(job, world, on_hang),
                build_engine(job, world, stop, exported=exported) as engine,
                Bar(world.leads) as bar,
            ):
                sinks: list[Sink] = [MetricsFile(job.folder / "metrics.jsonl")] if world.leads else []
                return work(engine, Journal(job, Progress(step=exported_step(folder)), sinks, engine.waits, bar))

    while True:
        with _restarting_alone(place):
            return once()
        gc.collect()


def _downloaded(task: Task, splits: Sequence[Split], world: World) -> Task:
    """Rank 0 asks the hub for all ranks. Another node asks only if it does not share the local cache."""
    if world.leads:
        task._download(splits)
    hub.pins.update(world.leaders(hub.pins))
    if world.local_rank == 0:
        task._download(splits)
    world.barrier()
    return task


@contextlib.contextmanager
def _settled(job: Job, world: World, on_hang: OnHang) -> Iterator[None]:
    with claim(job.folder, world), watching(world, job.folder, job.config.run.hang_timeout, on_hang):
        yield


@contextlib.contextmanager
def _restarting_alone(place: Place) -> Iterator[None]:
    """A single rank has no launcher to restart it, and no other ranks to leave behind."""
    try:
        yield
    except Restart as restart:
        if place.ranks > 1:
            raise
        say(str(restart), sys.stdout)
