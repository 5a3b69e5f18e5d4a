"""From a job to a live run: the model on its device, the optimizer, the logs and the checkpoints."""

import contextlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.configs.load import dump
from samestep.configs.schema import Split
from samestep.data.loader import Loader
from samestep.trainer import devices
from samestep.trainer.checkpoint import resume, state
from samestep.trainer.checkpoint.store import Store
from samestep.trainer.disk import replace_text, writing
from samestep.trainer.engine import Engine
from samestep.trainer.hub_kernels import without_hub_kernels
from samestep.trainer.job import Job
from samestep.trainer.logs.journal import Journal, Sink
from samestep.trainer.logs.metrics_file import MetricsFile
from samestep.trainer.logs.records import as_lines, read_records
from samestep.trainer.logs.tables import start_record
from samestep.trainer.logs.terminal import Bar
from samestep.trainer.logs.timing import Waits
from samestep.trainer.logs.wandb_run import WandbRun, choose_mode
from samestep.trainer.memory.choose import choose_plan
from samestep.trainer.memory.leaks import LeakWatch
from samestep.trainer.memory.recovery import Allowance, is_out_of_memory
from samestep.trainer.memory.setting import Setting
from samestep.trainer.memory.trial import try_worst
from samestep.trainer.model import create_model, load_model
from samestep.trainer.optim import Optimizer
from samestep.trainer.parallel import Strategy
from samestep.trainer.parallel.blocks import compile_each, recompute
from samestep.trainer.parallel.replicated import Replicated
from samestep.trainer.progress import Progress
from samestep.trainer.run import Run
from samestep.trainer.signals import StopRequest
from samestep.trainer.world import World


@contextlib.contextmanager
def build_run(job: Job, world: World, stop: StopRequest, *, bar: bool = True) -> Iterator[Run]:
    """A new run, or the folder's run at its newest whole checkpoint."""
    identity = resume.identity(job)
    checkpoint, stored = resume.resume_point(job, world, identity) or (None, {})
    progress = resume.stored_progress(stored) if checkpoint else world.leaders(Progress())

    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(build_engine(job, world, stop, plan=stored.get("plan")))
        model = engine.strategy.model.train()
        optimizer = Optimizer(model, job.config.optim)
        if checkpoint:
            state.load_model(model, checkpoint)
            state.load_optimizer(optimizer, checkpoint)
        if progress.step < job.steps:
            try_worst(engine, optimizer)

        def facts() -> dict[str, Any]:
            return identity | {"plan": engine.allowance.record()}

        sinks = _open_sinks(job, progress, engine.allowance, stack) if world.leads else []
        journal = Journal(job, progress, sinks, engine.waits, stack.enter_context(Bar(bar and world.leads)))
        checkpoints = stack.enter_context(Store(job, world, model, optimizer, progress, facts))
        leaks = LeakWatch(world.device, engine.allowance.limit)
        yield Run(job, engine, optimizer, engine.loaders["train"], progress, journal, checkpoints, leaks)


@contextlib.contextmanager
def build_engine(
    job: Job, world: World, stop: StopRequest, *, exported: Path | None = None, plan: dict[str, Any] | None = None
) -> Iterator[Engine]:
    """The first thing to touch a GPU. `plan` is the one that a checkpoint recorded."""
    with (
        devices.using(world.device, tf32=job.precision == "tf32"),
        without_hub_kernels(),
        contextlib.ExitStack() as stack,
    ):
        allowance = choose_plan(job, world, plan)
        loaders = _loaders(job, world, allowance, stack)
        # Workers keep a copy of the memory that they were forked with, so they start before the weights are loaded.
        # A user's `model` may set attributes that `collate` needs, so there they start before the optimizer only.
        start_early = bool(job.task._model_key())
        with _stepping_down(allowance):
            if start_early:
                _start(loaders)
            strategy = _strategy(job, world, allowance.plan.setting, exported, stack)
            if not start_early:
                _start(loaders)
            yield Engine(job, world, strategy, allowance, loaders, stop, Waits(world))


def _loaders(job: Job, world: World, allowance: Allowance, stack: contextlib.ExitStack) -> dict[Split, Loader]:
    workers, lockstep = _worker_count(job, world), allowance.plan.setting.uses_fsdp(job.layout)

    def create(split: Split) -> Loader:
        loader = job.loader(split, lambda: job.limits(split, allowance.budget(split), lockstep), world.rank, workers)
        stack.callback(loader.stop)
        return loader

    return {split: create(split) for split in job.examples if split != "test" or "train" not in job.examples}


def _start(loaders: dict[Split, Loader]) -> None:
    for loader in loaders.values():
        loader.start()


def _worker_count(job: Job, world: World) -> int:
    asked, threads = job.config.data.workers, torch.get_num_threads()
    if sys.platform != "linux":  # they are forked
        return 0
    if asked != "auto":
        return asked
    # On CPU a worker takes its core from the model, which pays only where there are several.
    return max(1, min(threads - 1, 4)) if devices.is_gpu(world.device) else int(threads >= 4)


def _strategy(job: Job, world: World, setting: Setting, exported: Path | None, stack: contextlib.ExitStack) -> Strategy:
    def load() -> nn.Module:
        model = load_model(job.task, exported) if exported else create_model(job.task)
        if job.config.run.compile and "train" in job.examples:
            compile_each(job.task.blocks(model) or [model])
        if setting.recompute:
            recompute(job.task.blocks(model))
        return model if "train" in job.examples else model.requires_grad_(False)

    if not setting.uses_fsdp(job.layout):
        return Replicated(load(), world)
    from samestep.trainer.parallel.sharded import Sharded, device_mesh  # FSDP is slow to import

    mesh = stack.enter_context(device_mesh(world, setting))
    # The ranks of a node take turns, so that its host holds one whole model and not one for each.
    turns = job.layout.per_node if setting.shard == "full" else 1
    for turn in range(turns):
        if turn == world.local_rank % turns:
            strategy = Sharded(model := load(), job.task.blocks(model), world, setting, mesh)
        world.barrier()
    return strategy


@contextlib.contextmanager
def _stepping_down(allowance: Allowance) -> Iterator[None]:
    """Outside a pass, no finer cut can help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        allowance.step_down(f"Rank {allowance.rank} ran out of memory for the weights or the optimizer.")


def _open_sinks(job: Job, progress: Progress, allowance: Allowance, stack: contextlib.ExitStack) -> list[Sink]:
    starts, start = job.folder / "starts.jsonl", start_record(job, progress.step, allowance.plan, allowance.forecast)
    with writing(job.folder):
        replace_text(job.folder / "config.yaml", dump(job.config))
        if progress.step < job.steps:
            replace_text(starts, as_lines([*read_records(starts), start]))
    metrics = MetricsFile(job.folder / "metrics.jsonl")
    metrics.rewind(progress.step)
    mode = choose_mode(job.config.wandb.mode)
    if mode == "disabled":
        return [metrics]
    return [metrics, stack.enter_context(WandbRun(job.config, mode, job.folder, progress.wandb_id))]
