"""The one set-up of training, evaluation and prediction: from a task to its model on the device, and its loaders."""

import contextlib
import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samestep.configs import Config, Refusal, Split
from samestep.data.loader import Loader
from samestep.data.privacy import origins_of
from samestep.data.sources.source import Source, Sources
from samestep.trainer.checkpoint import base, manifest, state, weights
from samestep.trainer.checkpoint.changes import refuse_unless_accepted
from samestep.trainer.checks import agreement, compiling
from samestep.trainer.checks.schedule import Checks
from samestep.trainer.export.model import try_export
from samestep.trainer.logs import phases
from samestep.trainer.logs.logger import RunLogger
from samestep.trainer.logs.phases import phase
from samestep.trainer.logs.status import Heartbeat
from samestep.trainer.models.hub_kernels import without_hub_kernels
from samestep.trainer.run.evaluate import Evaluator
from samestep.trainer.run.folder import claim, overwritten
from samestep.trainer.run.planning import PlanManager
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import fetch, preflight
from samestep.trainer.run.watchdog import watching
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.module_state import broadcast_buffers
from samestep.trainer.step.parallel import Strategy
from samestep.trainer.step.parallel.blocks import recompute
from samestep.trainer.step.parallel.compiled import Compiled
from samestep.trainer.step.parallel.embeddings import add_gradients_by_rows
from samestep.trainer.step.parallel.replicated import Replicated
from samestep.trainer.step.parallel.tiles import tile
from samestep.trainer.step.passes import Collator
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task, load_model
from samestep.trainer.tasks.model import has_4_bits

log = logging.getLogger(__name__)

# Seconds. After a collective, gloo's thread enters Python to free its tensors. Python 3.11 may deadlock in a process
# that is forked just then.
_SETTLING = 0.05
_TOKENS_IN_TIME = 2**14  # of the longest row, for each run.hang_timeout


@contextlib.contextmanager
def at_work(config: Config, mesh: Mesh, stop: StopRequest) -> Iterator[None]:
    """Lock the run's folder, start the watchdog and select the device."""
    with (
        claim(config.run.folder, mesh, origins_of(config)),
        watching(mesh, config.run.folder, config.run.hang_timeout, stop.on_hang),
        devices.using(mesh.device, tf32=config.precision == "tf32"),
        without_hub_kernels(),
    ):
        yield


def heartbeat_of(config: Config, mesh: Mesh, stop: StopRequest) -> Heartbeat:
    """What shows a run to `samestep status`, and lets `samestep stop` reach it."""
    heartbeat = Heartbeat(config, mesh.rank, list(dict.fromkeys(mesh.hosts)))
    stop.run_file = heartbeat.stop_file
    return heartbeat


@dataclass
class Setup:
    task: Task
    plans: PlanManager
    stepper: Stepper
    loaders: dict[str, Loader]
    checks: Checks
    compiled: Compiled


def set_up(
    task: Task,
    sources: Sources,
    mesh: Mesh,
    stack: contextlib.ExitStack,
    checkpoint: Path | None = None,
    stored_plan: dict[str, Any] | None = None,
    exported: Path | None = None,
    steps: int = 0,
) -> Setup:
    """The weights are the `checkpoint`'s, the `exported` ones, or else the task's. Closing `stack` ends the loaders."""
    with phase("planning memory"):
        plans = PlanManager(task, sources, mesh, stored_plan)
    is_script = task.capabilities.given_model is not None  # whose export needs no model
    if mesh.leads and "train" in sources and not checkpoint and not is_script:
        try_export(task, plans.planner, task.config.run.folder)
    mesh.activity.patience = max(1, *(each.worst.longest(1).padded // _TOKENS_IN_TIME for each in sources.values()))
    used = {name: source for name, source in sources.items() if name != "test" or "train" not in sources}

    def start_loaders() -> dict[str, Loader]:
        loaders = {name: start_loader(task, source, mesh) for name, source in used.items()}
        for loader in loaders.values():
            stack.callback(loader.stop)
        return loaders

    # Workers keep a copy of the memory that they were forked with, so they start before the weights are loaded.
    # Some tasks' `model` sets attributes that `collate` needs, so there they start before the optimizer only.
    loaders = start_loaders() if task.model_key() else None
    with plans.recovering(), phase("loading the model"):
        fresh = partial(plans.planner.built, mesh.device, plans.first.uses_fsdp(mesh))
        build = partial(load_model, task, exported) if exported else fresh
        compiled = Compiled(is_optional=task.config.run.compile == "auto")
        strategy = _spread(plans, build, stack, partial(_compile, compiled, plans, steps), is_new=not checkpoint)
        if checkpoint:
            weights.load_model(strategy.model, checkpoint)
        broadcast_buffers(strategy.model, mesh)
    stepper = Stepper(strategy, mesh, plans.first, plans.lowered)
    return Setup(task, plans, stepper, loaders or start_loaders(), Checks(task, stepper), compiled)


def _compile(compiled: Compiled, plans: PlanManager, steps: int, model: nn.Module) -> None:
    task, train = plans.task, plans.sources.get("train")
    if train is None or not task.config.run.compile:
        return
    tokens = steps * train.usual_groups * train.usual_cost
    if not compiled.is_optional or compiling.may_repay(task, model, plans.first, plans.mesh, tokens):
        compiled.wrap(task.blocks(model) or [model])
    if compiled.is_on:
        log.info("The model's blocks are compiled in their first passes, which takes a while.")


@contextlib.contextmanager
def inferring(
    task: Task,
    sources: Sources,
    mesh: Mesh,
    stop: StopRequest,
    checkpoint: Path | None = None,
    exported: Path | None = None,
    step: int = 0,
) -> Iterator[tuple[Evaluator, dict[str, Loader]]]:
    """Set up a model that only evaluates or predicts. Its weights are as in `set_up`, and are those of `step`."""
    with contextlib.ExitStack() as stack:
        setup = set_up(task, sources, mesh, stack, checkpoint, exported=exported)
        stack.enter_context(setup.plans.recovering(setup.stepper))
        if checkpoint:
            weights.load_average(setup.stepper.model, checkpoint)
        if step and task.capabilities.has_state_dict:
            _restore_task(task, step)
        with phase("checking the model"):
            setup.stepper.plan = setup.checks.first(next(iter(sources.values())))
        phases.report()
        logger = stack.enter_context(RunLogger(task.config, mesh.leads))
        yield Evaluator(task, setup.stepper, logger, stop), setup.loaders
        setup.plans.past_checks(setup.stepper.plan)


def _restore_task(task: Task, step: int) -> None:
    if step in manifest.saved_steps(run := task.config.run.folder):
        state.restore(task, "task", manifest.step_folder(run, step))
    else:
        gone = f"The checkpoint of step {step} is gone, so the task's own state cannot be restored."
        refuse_unless_accepted(task.config, gone, "Restore it from a copy.")


def start_loader(task: Task, source: Source, mesh: Mesh) -> Loader:
    # A stream's ranks exchange lengths as they load ahead, so all must load equally far ahead.
    workers = min(mesh.gather(_worker_count(task.config, mesh)))
    if workers and mesh.ranks > 1:
        time.sleep(_SETTLING)
    apart_every = task.config.log.every if source.part_names and not source.is_coupled else 0
    collator = Collator(task.collate, task.capabilities.pack)
    loader = Loader(source, collator, *mesh.data_axis, workers, mesh.on_gpu, apart_every)
    loader.start()
    return loader


def _worker_count(config: Config, mesh: Mesh) -> int:
    asked, threads = config.data.workers, torch.get_num_threads()
    if sys.platform != "linux":  # they are forked
        return 0
    if asked != "auto":
        return asked
    # On CPU a worker takes its core from the model, which pays only where there are several.
    return max(1, min(threads - 1, 4)) if mesh.on_gpu else int(threads >= 4)


def _spread(
    plans: PlanManager,
    build: Callable[[], nn.Module],
    stack: contextlib.ExitStack,
    compile: Callable[[nn.Module], None],
    is_new: bool,
) -> Strategy:
    """The model over the ranks. If it `is_new`, they make sure that they have built the same one."""
    task, mesh, plan, training = plans.task, plans.mesh, plans.first, "train" in plans.sources
    held = task.capabilities.pretrained
    values = is_new or not held  # which builds only a skeleton for a checkpoint to fill

    def summary(model: nn.Module) -> list[float]:
        return agreement.summary(model) if is_new and mesh.ranks > 1 else []

    def load() -> nn.Module:
        model = build()
        if is_new and training and mesh.leads:
            pretrained = held.source.files.root.weight_paths() if held else []
            base.write(task.config.run.folder, weights.frozen(model), pretrained, task.save_assets)
        if plan.tiles:
            tile(task.blocks(model), task.capabilities.balances_experts())
        compile(model)
        if plan.recompute:
            recompute(task.blocks(model), plan.offload_activations)
        return model if training else model.requires_grad_(False).eval()

    if not plan.uses_fsdp(mesh):
        # DDP gives all ranks the weights of rank 0, so a model may be built from an unseeded generator.
        agreement.check_weights(summary(model := load()), mesh, again=lambda: summary(build()))
        # `train_only` may freeze new weights, and cards of different kinds may round to 4 bits differently.
        are_as_stored = bool(held) and not (task.config.model.train_only or has_4_bits(task))
        replicated = Replicated(model, mesh, plan, values, are_as_stored and task.capabilities.is_self_contained)
        if task.capabilities.is_self_contained and not mesh.on_gpu:  # a user's loss may ask for the gradient itself
            add_gradients_by_rows(model)
        return replicated
    from samestep.trainer.step.parallel.sharded import Sharded, device_mesh  # FSDP is slow to import

    grid = stack.enter_context(device_mesh(mesh, plan))
    # What is not mapped from a file is built whole. The ranks of a node take turns, so that its host holds that once.
    turns = mesh.per_node if plan.shard == "full" and values else 1
    for turn in range(turns):
        if turn == mesh.local_rank % turns:
            own = summary(model := load())
            strategy = Sharded(model, task.blocks(model), mesh, plan, grid, values)
        mesh.barrier()
    agreement.check_weights(own, mesh, again=None)
    return strategy


def prepare(task: Task, splits: Sequence[Split], mesh: Mesh) -> Sources:
    """Make sure that the run's folder is free, fetch what the task needs, and open the same sources on all ranks."""
    if fault := mesh.broadcast(mesh.leads and overwritten(task.config.run.folder, splits[0])):
        raise Refusal(fault)
    with phase("fetching files"):
        fetch(task, splits, mesh)
    with phase("preparing data"):
        sources = preflight(task, mesh, splits)
        agreement.check_data(task, sources, mesh)
    return sources
