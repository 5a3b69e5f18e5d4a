"""What each command does in one process, be it alone or one of many ranks."""

import contextlib
import gc
import logging
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from samestep.configs import Config, Refusal, Restart, Split
from samestep.data.loader import Loader
from samestep.data.sources.source import Sources
from samestep.trainer.checkpoint import manifest, resume, state, weights
from samestep.trainer.checkpoint.changes import refuse_unless_accepted
from samestep.trainer.checks import agreement
from samestep.trainer.checks.schedule import Checks
from samestep.trainer.export.model import try_export
from samestep.trainer.logs.logger import RunLogger
from samestep.trainer.logs.profile import profiled
from samestep.trainer.logs.step_metrics import Report
from samestep.trainer.logs.terminal import collecting_warnings, printing, say
from samestep.trainer.run import config_loop, scoring
from samestep.trainer.run import optim as averaging
from samestep.trainer.run.evaluate import evaluate_split, write_predictions
from samestep.trainer.run.folder import overwritten
from samestep.trainer.run.optim import Optimizer
from samestep.trainer.run.planning import PlanManager
from samestep.trainer.run.precompute import with_precomputed
from samestep.trainer.run.scoring import trained_model
from samestep.trainer.run.setup import at_work, build_stepper
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import ALL_SPLITS, fetch, preflight, recall_data
from samestep.trainer.run.trainer import Trainer
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.rendezvous import join, leaving_together
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Restored, Task, create_task, load_model, overrides
from samestep.trainer.tasks.model import build_model

log = logging.getLogger(__name__)

Kind = type[Task] | None


def train(
    config: Config, place: Mesh, kind: Kind = None, stop: StopRequest | None = None
) -> Generator[Report, None, None]:
    stop = stop or StopRequest()

    def once() -> Iterator[Report]:
        with _joined(config, place) as mesh, collecting_warnings([]) as warnings:
            sources = prepare(task := resume.task_of_run(config, kind), ALL_SPLITS, mesh)
            with at_work(config, mesh, stop), training(task, sources, mesh, stop) as parts, stop.listening():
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


@contextlib.contextmanager
def training(
    task: Task, sources: Sources, mesh: Mesh, stop: StopRequest
) -> Iterator[tuple[Trainer, Optimizer, averaging.MovingAverage | None]]:
    """Ready for the next step."""
    start = resume.find_start(task, sources, mesh)
    if mesh.leads and not start.checkpoint:
        try_export(task, task.config.run.folder)
    sources = with_precomputed(task, sources, mesh, stop)
    with contextlib.ExitStack() as stack:
        trainer = Trainer(task, partial(build_model, task, mesh.device), sources, mesh, start, stop, stack)
        with trainer.planning.recovering(trainer.stepper):
            optimizer = Optimizer(task, trainer.stepper.strategy)
            if overrides(task, "state_dict"):
                trainer.keep("task", task)
            trainer.check()
            trainer.keep("optimizer", optimizer.inner)
            optimizer.allocate()
            decay, average = task.config.optim.ema, None
            if decay is not None:
                trainer.keep(weights.EMA, average := averaging.MovingAverage(decay, trainer.stepper.strategy.trained))
            trainer.begin()
            with trainer.logger, trainer.store:
                yield trainer, optimizer, average


def evaluate(config: Config, place: Mesh, kind: Kind = None, stop: StopRequest | None = None) -> dict[str, float]:
    def work(
        task: Task, stepper: Stepper, loader: Loader, logger: RunLogger, stop: StopRequest, step: int
    ) -> dict[str, float]:
        name = scoring.name_of_eval_rows(loader.source, task.config, step) if stepper.mesh.leads else None
        return evaluate_split(task, stepper, loader, logger, stop, step, name)

    return _with_trained(config, place, kind, stop or StopRequest(), "eval", work)


def predict(config: Config, place: Mesh, kind: Kind = None, stop: StopRequest | None = None) -> Path:
    return _with_trained(config, place, kind, stop or StopRequest(), "test", write_predictions)


def _with_trained(
    config: Config, place: Mesh, kind: Kind, stop: StopRequest, split: Split, work: Callable[..., T]
) -> T:
    def once() -> T:
        with _joined(config, place) as mesh, contextlib.ExitStack() as stack:
            task, exported, checkpoint, step = _trained_task(config, kind, mesh)
            sources = prepare(task, [split], mesh)
            stack.enter_context(at_work(config, mesh, stop))
            sources = with_precomputed(task, sources, mesh, stop)
            planning = PlanManager(task, partial(build_model, task), sources, mesh, None)
            build = partial(load_model, task, exported) if exported else partial(build_model, task, mesh.device)
            stepper, loaders = build_stepper(planning, build, checkpoint, stack)
            stack.enter_context(planning.recovering(stepper))
            if checkpoint:
                weights.load_average(stepper.model, checkpoint)
            if overrides(task, "state_dict") and step in manifest.saved_steps(config.run.folder):
                state.restore(task, "task", manifest.step_folder(config.run.folder, step))
            elif overrides(task, "state_dict") and step:
                gone = f"The checkpoint of step {step} is gone, so the task's own state cannot be restored."
                refuse_unless_accepted(config, gone, "Restore it from a copy.")
            stepper.plan = Checks(task, stepper).first(sources[split])
            result = work(task, stepper, loaders[split], stack.enter_context(RunLogger(config, mesh.leads)), stop, step)
            planning.past_checks(stepper.plan)
            return result

    while True:
        with _restarting_alone(place):
            return once()
        gc.collect()


def _trained_task(config: Config, kind: Kind, mesh: Mesh) -> tuple[Task, Path | None, Path | None, int]:
    """The task for the run's export, else for its best or latest checkpoint, else for `model.name`; and the step."""
    run, config = config.run.folder, resume.with_limits_of_run(config)
    exported, checkpoint, step = trained_model(run, mesh)
    log.info(
        "Using %s", exported or checkpoint or f"{config.model.name or 'a new model'}, since {run} has no trained model"
    )
    if checkpoint:
        model = resume.config_of(manifest.read(checkpoint)).model  # its settings decide which parameters there are
        model = replace(config.model, config=model.config, train_only=model.train_only, lora=model.lora)
        task = create_task(replace(config, model=model), kind, resume.restored(checkpoint))
    else:
        task = create_task(config, kind, Restored(exported) if exported else None)
    if task.restored_from:
        scoring.check_same_model(task)
        if doubt := recall_data(task, ["train"], resume.trained_on(run)):
            refuse_unless_accepted(config, doubt, "Restore those files.")
    return task, exported, checkpoint, step


@contextlib.contextmanager
def _joined(config: Config, place: Mesh) -> Iterator[Mesh]:
    with printing(place.leads), leaving_together(join(place, config.device)) as mesh:
        agreement.check_config(config, mesh)
        yield mesh


def prepare(task: Task, splits: Sequence[Split], mesh: Mesh) -> Sources:
    """Make sure that the run's folder is free, fetch what the task needs, and open the same sources on all ranks."""
    if fault := mesh.broadcast(mesh.leads and overwritten(task.config.run.folder, splits[0])):
        raise Refusal(fault)
    fetch(task, splits, mesh)
    sources = preflight(task, mesh, splits)
    agreement.check_data(task, sources, mesh)
    return sources


@contextlib.contextmanager
def _restarting_alone(place: Mesh) -> Iterator[None]:
    """A single rank has no launcher to restart it, and no other ranks to leave behind."""
    try:
        yield
    except Restart as restart:
        if place.ranks > 1:
            raise
        say(str(restart), sys.stdout)
