"""Whether a pass that is split over several ranks gives what it does on one."""

import math

import torch.distributed as dist

from samestep.configs import Refusal
from samestep.data.packing import Slice
from samestep.data.sources.examples import Examples
from samestep.data.sources.source import Source
from samestep.trainer.checks.diagnosis import TOLERANCE
from samestep.trainer.checks.probe import Group, Probe, Way
from samestep.trainer.step import context
from samestep.trainer.step.out_of_memory import OutOfMemory, is_out_of_memory
from samestep.trainer.step.plan import Depth, Plan
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task


class CannotSplit(Refusal):
    """The planner has chosen a split that this model does not allow. Offload may still make room."""

    def __init__(self, cause: str, most: int) -> None:
        super().__init__(cause, most)
        self.cause, self.most = cause, most

    def __str__(self) -> str:
        return (
            f"The longest rows fit on no single rank, and this model cannot be split over several: {self.cause}. "
            f"Set data.max_length={self.most}, or use larger GPUs."
        )


def check_split(task: Task, stepper: Stepper, plan: Plan, source: Source, chosen: Examples) -> None:
    """All ranks call it. A plan has a split only where it is asked for, or where some row needs it."""
    if not plan.may_split(source):
        return
    short = OutOfMemory(f"Rank {stepper.mesh.rank} ran out of memory in the checks.", None, in_place=False)
    if plan.depth < Depth.GRADIENTS:
        raise short
    if plan.traits_for(source).moves_buffers:
        raise _refusal(plan, "its buffers change with the tokens of a pass")
    if not plan.packs:
        raise _refusal(plan, "its rows cannot be packed, which a split builds on")
    mesh, probe = stepper.mesh, Probe(task, stepper, source, plan.traits_for(source))
    own, difference = Slice(mesh.rank % plan.context_parallel, plan.context_parallel), math.inf
    try:
        with probe.steady(), probe.going(Way(packed=True)), probe.attempting("a split pass"):
            difference = _difference(probe, probe.loaded(chosen), own)
    except (RuntimeError, MemoryError) as error:
        raise short if is_out_of_memory(error) else error from None
    if not all(mesh.gather(difference <= TOLERANCE)):
        raise _refusal(plan, "a split changes its result, as when a layer besides attention looks at other tokens")


def _difference(probe: Probe, groups: list[Group], own: Slice) -> float:
    """Relative: of the gradients, or of the outputs of a model that only evaluates."""
    split, strategy = Way(packed=True, slice=own), probe.strategy
    if not probe.source.training:
        whole = probe.outputs(groups)
        with probe.going(split):
            pairs = zip(probe.outputs(groups), whole, strict=True)
        return max(float((got - want).norm() / want.norm()) for got, want in pairs)
    probe.add_gradient(groups, 1 / own.count)
    norm = probe.norm() * (1 if strategy.lockstep else own.count)
    with probe.going(split):
        probe.add_gradient(groups, -1.0)
    for gradient in () if strategy.lockstep else strategy.gradients():
        dist.all_reduce(gradient, group=context.group_of(own.count))
    return probe.norm() / (norm or 1)


def _refusal(plan: Plan, cause: str) -> Refusal:
    if plan.splits_all:
        return Refusal(f"memory.context_parallel is set, but this model cannot be split: {cause}. Leave it at auto.")
    return CannotSplit(cause, plan.budget)
