"""From a task and its sources to a stepper: the model on its device, and the loaders that feed it."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn

from samestep.configs import Config, Split
from samestep.data.loader import Loader
from samestep.data.privacy import origins_of
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint import base, weights
from samestep.trainer.checks import agreement
from samestep.trainer.models.hub_kernels import without_hub_kernels
from samestep.trainer.run.folder import claim
from samestep.trainer.run.planning import PlanManager
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.watchdog import watching
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.module_state import broadcast_buffers
from samestep.trainer.step.parallel import Strategy
from samestep.trainer.step.parallel.blocks import compile_each, recompute
from samestep.trainer.step.parallel.replicated import Replicated
from samestep.trainer.step.passes import Collator
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import is_hugging_face, pack_of

# Seconds. After a collective, gloo's thread enters Python to free its tensors. Python 3.11 may deadlock in a process
# that is forked just then.
_SETTLING = 0.05


@contextlib.contextmanager
def at_work(config: Config, mesh: Mesh, stop: StopRequest) -> Iterator[None]:
    """With the run's folder locked, the watchdog on, and the device selected."""
    with (
        claim(config.run.folder, mesh, origins_of(config)),
        watching(mesh, config.run.folder, config.run.hang_timeout, stop.on_hang),
        devices.using(mesh.device, tf32=config.precision == "tf32"),
        without_hub_kernels(),
    ):
        yield


def build_stepper(
    planning: PlanManager, build: Callable[[], nn.Module], checkpoint: Path | None, stack: contextlib.ExitStack
) -> tuple[Stepper, dict[Split, Loader]]:
    """The weights are those that `build` gives, or else the checkpoint's. Closing `stack` ends the loaders."""
    task, sources, mesh = planning.task, planning.sources, planning.mesh
    used = {split: source for split, source in sources.items() if split != "test" or "train" not in sources}

    def start_loaders() -> dict[Split, Loader]:
        loaders = {split: start_loader(task, source, mesh) for split, source in used.items()}
        for loader in loaders.values():
            stack.callback(loader.stop)
        return loaders

    # Workers keep a copy of the memory that they were forked with, so they start before the weights are loaded.
    # A user's `model` may set attributes that `collate` needs, so there they start before the optimizer only.
    loaders = start_loaders() if task.model_key() else None
    with planning.recovering():
        strategy = _spread(planning, build, stack, is_new=not checkpoint)
        if checkpoint:
            weights.load_model(strategy.model, checkpoint)
        broadcast_buffers(strategy.model, mesh)
    return Stepper(strategy, mesh, planning.first, planning.lowered), loaders or start_loaders()


def start_loader(task: Task, source: Source, mesh: Mesh) -> Loader:
    # A stream's ranks exchange lengths as they load ahead, so all must load equally far ahead.
    workers = min(mesh.gather(_worker_count(task.config, mesh)))
    if workers and mesh.ranks > 1:
        time.sleep(_SETTLING)
    apart_every = task.config.log.every if source.part_names and not source.is_coupled else 0
    loader = Loader(
        source, Collator(task.collate, pack_of(task)), mesh.rank, mesh.ranks, workers, mesh.on_gpu, apart_every
    )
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
    planning: PlanManager, build: Callable[[], nn.Module], stack: contextlib.ExitStack, is_new: bool
) -> Strategy:
    """The model over the ranks. If it `is_new`, they make sure that they have built the same one."""
    task, mesh, plan, training = planning.task, planning.mesh, planning.first, "train" in planning.sources
    values = is_new or not is_hugging_face(task)  # which builds only a skeleton for a checkpoint to fill

    def summary(model: nn.Module) -> list[float]:
        return agreement.summary(model) if is_new and mesh.ranks > 1 else []

    def load() -> nn.Module:
        model = build()
        if is_new and training and mesh.leads:
            pretrained = task.files.root.weight_paths() if is_hugging_face(task) else []
            base.write(task.config.run.folder, weights.frozen(model), pretrained, task.save_assets)
        if task.config.run.compile and training:
            compile_each(task.blocks(model) or [model])
        if plan.recompute:
            recompute(task.blocks(model))
        return model if training else model.requires_grad_(False).eval()

    if not plan.uses_fsdp(mesh):
        # DDP gives all ranks the weights of rank 0, so a model may be built from an unseeded generator.
        agreement.check_weights(summary(model := load()), mesh, again=lambda: summary(build()))
        return Replicated(model, mesh, plan, values)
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
