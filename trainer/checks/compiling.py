"""`run.compile: auto`: whether a run is long enough to repay compiling, and whether that leaves its gradient alone."""

import logging

from torch import nn

from samestep.data.sources.source import Source
from samestep.trainer.checks.examination import choose_groups
from samestep.trainer.checks.probe import Probe, Way, leaving_no_trace
from samestep.trainer.checks.schedule import if_it_fits
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.parallel.compiled import Compiled
from samestep.trainer.step.plan import Depth, Plan
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import weight_count

log = logging.getLogger(__name__)

# Weights times tokens, on one rank. It is not a time, so that every start of a run decides alike.
_LONG_ENOUGH = {"cuda": 2e16, "cpu": 1e14}
_TOLERANCE = {"fp32": 1e-4, "tf32": 3e-3, "fp16": 1e-2, "bf16": 5e-2}  # relative. Fused kernels round less often


def may_repay(task: Task, model: nn.Module, plan: Plan, mesh: Mesh, tokens: float) -> bool:
    """A few rows stand for all only in code whose passes are alike. Long rows leave no memory to spare."""
    is_known = task.has_plain_path and task.capabilities.is_self_contained and bool(task.blocks(model))
    is_tight = plan.tiles or plan.offload_activations or plan.context_parallel > 1
    return is_known and not is_tight and weight_count(model) * tokens / mesh.ranks >= _LONG_ENOUGH[mesh.device_type]


def switch_on_if_exact(compiled: Compiled, task: Task, stepper: Stepper, source: Source) -> None:
    """All ranks call it, after the other checks."""
    plan, mesh = stepper.plan, stepper.mesh
    is_plain = not (plan.unoptimised or plan.rows_alone or plan.traits.batch_norm or plan.traits.moves_buffers)
    is_plain &= not plan.traits.is_random  # each draw breaks the graph, which leaves too little to fuse
    if not (compiled.is_optional and compiled.has_blocks and is_plain) or not all(
        mesh.gather(devices.compiles(mesh.device))
    ):
        return
    log.info("Compiling the model's blocks, which a run of this length repays.")
    probe, compiled.is_on = Probe(task, stepper, source, plan.traits), True

    def is_exact() -> bool:
        groups = probe.loaded(choose_groups(source, 3))
        with leaving_no_trace(task, stepper.strategy), probe.attempting("compiling"):
            with probe.going(way := Way(packed=plan.packs, precision=plan.precision)):
                probe.add_gradient(groups, 1.0)
            norm = probe.norm()
            with probe.going(way._replace(compiled=True)):
                probe.add_gradient(groups, -1.0)
            return probe.norm() < _TOLERANCE[plan.precision] * norm
        return False

    compiled.is_on = all(mesh.gather(if_it_fits(stepper, Depth.GRADIENTS, is_exact)))
    if not compiled.is_on:
        log.info("The compiled blocks do not give the same gradient, so the run goes without them.")
