"""From a job to a live run: the model on its device, the optimizer, the logs and the checkpoints."""

import contextlib
import dataclasses
import hashlib
import logging
import os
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
from samestep.trainer.checks import agreement
from samestep.trainer.checks.exactness import check_model
from samestep.trainer.disk import replace_text, writing
from samestep.trainer.engine import Engine
from samestep.trainer.export import try_export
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
from samestep.trainer.ownership import is_saved_config
from samestep.trainer.parallel import Strategy
from samestep.trainer.parallel.blocks import compile_each, recompute
from samestep.trainer.parallel.replicated import Replicated
from samestep.trainer.progress import Progress
from samestep.trainer.run import Run
from samestep.trainer.signals import StopRequest
from samestep.trainer.world import World

log = logging.getLogger(__name__)


@contextlib.contextmanager
def build_run(job: Job, world: World, stop: StopRequest, *, bar: bool = True) -> Iterator[Run]:
    """A new run, or the folder's run at its newest whole checkpoint."""
    identity = resume.identity(job)
    checkpoint, stored = resume.resume_point(job, world, identity) or (None, {})
    progress = resume.stored_progress(stored) if checkpoint else world.leaders(Progress())

    if world.leads and not checkpoint:
        try_export(job.task, job.folder)
    with contextlib.ExitStack() as stack:
        engine = stack.enter_context(build_engine(job, world, stop, checkpoint=checkpoint, plan=stored.get("plan")))
        model = engine.strategy.model
        optimizer = Optimizer(model, job.config.optim)
        if checkpoint:
            state.load_optimizer(optimizer, checkpoint)
        log.info(_share_that_trains(model))
        verdict = check_model(job, engine.strategy, world, stored.get("verdict"))
        if progress.step < job.steps:
            try_worst(engine, optimizer)

        def facts() -> dict[str, Any]:
            return identity | {"plan": engine.allowance.record(), "verdict": dataclasses.asdict(verdict)}

        sinks = _open_sinks(job, progress, engine.allowance, stack) if world.leads else []
        journal = Journal(job, progress, sinks, engine.waits, stack.enter_context(Bar(bar and world.leads)))
        checkpoints = stack.enter_context(Store(job, world, model, optimizer, progress, facts))
        leaks = LeakWatch(world.device, engine.allowance.limit)
        yield Run(job, engine, optimizer, engine.loaders["train"], progress, journal, checkpoints, leaks)


@contextlib.contextmanager
def build_engine(
    job: Job,
    world: World,
    stop: StopRequest,
    *,
    exported: Path | None = None,
    checkpoint: Path | None = None,
    plan: dict[str, Any] | None = None,
) -> Iterator[Engine]:
    """The first thing to touch a GPU. The weights are the task's own, unless they are `exported` or in a `checkpoint`.

    `plan` is the one that a checkpoint recorded.
    """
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
            strategy = _strategy(job, world, allowance.plan.setting, exported, checkpoint, stack)
            if checkpoint:
                state.load_model(strategy.model, checkpoint)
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


def _strategy(
    job: Job,
    world: World,
    setting: Setting,
    exported: Path | None,
    checkpoint: Path | None,
    stack: contextlib.ExitStack,
) -> Strategy:
    def load() -> nn.Module:
        model = load_model(job.task, exported) if exported else create_model(job.task)
        if job.config.run.compile and "train" in job.examples:
            compile_each(job.task.blocks(model) or [model])
        if setting.recompute:
            recompute(job.task.blocks(model))
        return model if "train" in job.examples else model.requires_grad_(False).eval()

    def summary(model: nn.Module) -> list[float]:
        return agreement.summary(model) if world.size > 1 and not checkpoint else []

    if not setting.uses_fsdp(job.layout):
        # DDP gives all ranks the weights of rank 0, so a model may be built from an unseeded generator.
        agreement.check_weights(summary(model := load()), world, again=lambda: summary(load()))
        return Replicated(model, world)
    from samestep.trainer.parallel.sharded import Sharded, device_mesh  # FSDP is slow to import

    mesh = stack.enter_context(device_mesh(world, setting))
    # The ranks of a node take turns, so that its host holds one whole model and not one for each.
    turns = job.layout.per_node if setting.shard == "full" else 1
    for turn in range(turns):
        if turn == world.local_rank % turns:
            weights = summary(model := load())
            strategy = Sharded(model, job.task.blocks(model), world, setting, mesh)
        world.barrier()
    agreement.check_weights(weights, world, again=None)
    return strategy


def _share_that_trains(model: nn.Module) -> str:
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    total = sum(parameter.numel() for parameter in model.parameters())
    return f"Training {trained:,} of {total:,} parameters ({trained / total:.1%})"


@contextlib.contextmanager
def _stepping_down(allowance: Allowance) -> Iterator[None]:
    """Outside a pass, no finer cut can help."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        allowance.step_down(f"Rank {allowance.rank} ran out of memory for the weights or the optimizer.")


def _record_start(job: Job, start: dict[str, Any]) -> None:
    starts, saved, text = job.folder / "starts.jsonl", job.folder / "config.yaml", dump(job.config)
    with writing(job.folder):
        if not saved.exists() or is_saved_config(job.folder):
            replace_text(saved, text)
        else:
            log.info("%s was written by hand, and stays. Each checkpoint's manifest has the resolved config.", saved)
        checksum = {"config_sha256": hashlib.sha256(text.replace("\n", os.linesep).encode()).hexdigest()}
        replace_text(starts, as_lines([*read_records(starts), start | checksum]))


def _open_sinks(job: Job, progress: Progress, allowance: Allowance, stack: contextlib.ExitStack) -> list[Sink]:
    if progress.step < job.steps:
        _record_start(job, start_record(job, progress.step, allowance.plan, allowance.forecast))
    metrics = MetricsFile(job.folder / "metrics.jsonl")
    metrics.rewind(progress.step)
    mode = choose_mode(job.config.wandb.mode)
    if mode == "disabled":
        return [metrics]
    return [metrics, stack.enter_context(WandbRun(job.config, mode, job.folder, progress.wandb_id))]
