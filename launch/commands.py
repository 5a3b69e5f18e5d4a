"""What each command does in one process, be it alone or one of many ranks."""

import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from samestep.configs import typed
from samestep.configs.display import say
from samestep.configs.errors import Refusal, Restart
from samestep.configs.layout import Place
from samestep.configs.schema import Config, Split
from samestep.data import hub
from samestep.data.prepared import Prepared
from samestep.launch.preflight import ALL_SPLITS, preflight
from samestep.trainer import evaluate as evaluation
from samestep.trainer import loop
from samestep.trainer.build import build_engine, build_run
from samestep.trainer.checkpoint import manifest
from samestep.trainer.checkpoint.resume import task_at, task_of_run, trained_on
from samestep.trainer.checks import agreement
from samestep.trainer.checks.exactness import check_model
from samestep.trainer.engine import Engine
from samestep.trainer.export import trained_model
from samestep.trainer.export_folder import read_note
from samestep.trainer.folder import claim
from samestep.trainer.job import Job, create_task, recall_data
from samestep.trainer.logs.journal import Journal, Sink
from samestep.trainer.logs.metrics_file import MetricsFile
from samestep.trainer.logs.terminal import Bar, printing
from samestep.trainer.logs.timing import profiled
from samestep.trainer.ownership import overwritten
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
            agreement.check_config(config, world)
            job = _prepared(task_of_run(config, kind), ALL_SPLITS, world)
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
    """`work` with the run's model: its export, else its best or latest checkpoint, else `model.name`."""
    run = Path(config.run.dir).expanduser()

    def once() -> T:
        with printing(place.rank == 0), join(config, place) as world:
            agreement.check_config(config, world)
            exported, checkpoint = trained_model(run, world)
            untrained = f"{config.model.name or 'a new model'}, since {run} has no trained model"
            log.info("Using %s", exported or checkpoint or untrained)
            stored = manifest.read(checkpoint) if checkpoint else {}
            task = (
                task_at(_as_trained(config, stored), kind, checkpoint)
                if checkpoint
                else create_task(config, kind, exported)
            )
            if (exported or checkpoint) and (doubt := recall_data(task, ["train"], trained_on(run))):
                log.warning(doubt)
            job = _prepared(task, [split], world)
            step = stored["progress"]["step"] if checkpoint else read_note(run / "model").get("step") or 0
            with (
                _settled(job, world, on_hang),
                build_engine(job, world, stop, exported=exported, checkpoint=checkpoint) as engine,
                Bar(world.leads) as bar,
            ):
                check_model(job, engine.strategy, world)
                sinks: list[Sink] = [MetricsFile(job.folder / "metrics.jsonl")] if world.leads else []
                return work(engine, Journal(job, Progress(step=step), sinks, engine.waits, bar))

    while True:
        with _restarting_alone(place):
            return once()
        gc.collect()


def _as_trained(config: Config, stored: manifest.Manifest) -> Config:
    """With the settings that decide which parameters the checkpoint has."""
    model = typed.build(Config, stored["config"]).model
    return replace(
        config, model=replace(config.model, config=model.config, train_only=model.train_only, lora=model.lora)
    )


def _prepared(task: Task, splits: Sequence[Split], world: World) -> Job:
    if fault := world.leaders(world.leads and overwritten(Path(task.config.run.dir).expanduser(), splits[0])):
        raise Refusal(fault)
    job = preflight(_downloaded(task, splits, world), world.layout, splits)
    agreement.check_data(job, world)
    return job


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
