"""From a job to a live run: the model on its device, the optimizer, the logs and the checkpoints."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import torch

from samestep.configs.load import dump
from samestep.trainer.checkpoint import resume, state
from samestep.trainer.checkpoint.store import Store
from samestep.trainer.disk import replace_text, writing
from samestep.trainer.engine import Engine
from samestep.trainer.job import Job
from samestep.trainer.logs.journal import Journal, Sink
from samestep.trainer.logs.metrics_file import MetricsFile
from samestep.trainer.logs.terminal import Bar
from samestep.trainer.logs.wandb_run import WandbRun, choose_mode
from samestep.trainer.model import create_model
from samestep.trainer.optim import Optimizer
from samestep.trainer.parallel.replicated import Replicated
from samestep.trainer.progress import Progress
from samestep.trainer.run import Run
from samestep.trainer.signals import StopRequest
from samestep.trainer.world import World


@contextlib.contextmanager
def build_run(job: Job, world: World, stop: StopRequest, *, bar: bool = True) -> Iterator[Run]:
    """A new run, or the folder's run at its newest whole checkpoint."""
    identity = resume.identity(job)
    found = resume.resume_point(job, world, identity)
    progress = resume.stored_progress(found[1]) if found else world.leaders(Progress())

    engine = build_engine(job, world, stop)
    model = engine.strategy.model.train()
    optimizer = Optimizer(model, job.config.optim)
    if found:
        state.load_model(model, found[0])
        state.load_optimizer(optimizer, found[0])

    with contextlib.ExitStack() as stack:
        sinks = _open_sinks(job, progress, stack) if world.leads else []
        journal = Journal(job, progress, sinks, stack.enter_context(Bar(bar and world.leads)))
        checkpoints = stack.enter_context(Store(job, world, model, optimizer, progress, lambda: identity))
        yield Run(job, engine, optimizer, engine.loader("train"), progress, journal, checkpoints)


def build_engine(job: Job, world: World, stop: StopRequest, exported: Path | None = None) -> Engine:
    if world.device.type == "cuda":
        torch.cuda.set_device(world.device)
    model = job.task.load(exported) if exported else create_model(job.task)
    return Engine(job, world, Replicated(model, world), stop)


def _open_sinks(job: Job, progress: Progress, stack: contextlib.ExitStack) -> list[Sink]:
    with writing(job.folder / "config.yaml"):
        replace_text(job.folder / "config.yaml", dump(job.config))
    metrics = MetricsFile(job.folder / "metrics.jsonl")
    metrics.rewind(progress.step)
    mode = choose_mode(job.config.wandb.mode)
    if mode == "disabled":
        return [metrics]
    return [metrics, stack.enter_context(WandbRun(job.config, mode, job.folder, progress.wandb_id))]
