"""`run.compile: auto`: whether a run is long enough to repay compiling, and whether that leaves its gradient alone."""

import logging

from torch import nn

from samestep.compat.attributes import replaced
from samestep.data.sources.source import Source
from samestep.trainer.checks.diagnosis import TOLERANCE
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
    if not is_plain or not all(mesh.gather(devices.compiles(mesh.device))):
        return
    log.info("Compiling the model's blocks, which a run of this length repays.")
    probe, plain = Probe(task, stepper, source, plan.traits), Way(packed=plan.packs)

    def error_of(way: Way) -> float:
        """Of the gradient in the run's precision, relative to the one in fp32."""
        groups = probe.loaded(choose_groups(source, 3))
        with leaving_no_trace(task, stepper.strategy):
            with devices.exact_arithmetic(), stepper.strategy.in_fp32(), probe.going(plain):
                probe.add_gradient(groups, 1.0)
            norm = probe.norm()
            with probe.going(way._replace(precision=plan.precision)):
                probe.add_gradient(groups, -1.0)
            return probe.norm() / norm

    def is_exact() -> bool:
        with replaced(compiled, "is_optional", False), probe.attempting("compiling"):
            rounding = 0 if plan.precision == "fp32" else error_of(plain)
            return error_of(plain._replace(compiled=True)) <= TOLERANCE + 2 * rounding
        return False

    compiled.is_on = True
    compiled.is_on = all(mesh.gather(if_it_fits(stepper, Depth.GRADIENTS, is_exact)))
    if not compiled.is_on:
        log.info("That failed, or changed the gradient, so the run goes without.")
