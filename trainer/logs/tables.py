"""The geometry and the memory plan, as they are shown."""

import math
from typing import Any

from samestep.configs import Config
from samestep.data.cut import cut
from samestep.data.sources.source import Source, Sources, total_steps
from samestep.trainer.logs.terminal import table
from samestep.trainer.memory.advice import advice
from samestep.trainer.memory.estimate import Estimate
from samestep.trainer.memory.planner import Planner
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.plan import Plan
from samestep.wording import counted, show_bytes


def title(config: Config) -> str:
    return f"{config.task} of {config.model.name}" if config.model.name else config.task


def hardware(mesh: Mesh, precision: str) -> str:
    return f"{counted(mesh.ranks, f'{mesh.device_type} rank')}, {precision}"


def geometry_facts(config: Config, source: Source, mesh: Mesh, plan: Plan) -> dict[str, Any]:
    """Lengths decide the micro-batches anew for each step, and with `batch.tokens` the rows too. These are typical."""
    share = source.usual_groups / mesh.data_axis.size
    is_cut_short = source.steps_per_epoch and source.ends_step_with_epoch
    size = source.usual_groups * source.group
    return {
        "rows": source.count,
        "global_batch": size,
        "share_per_rank": (math.floor(share) * source.group, math.ceil(share) * source.group),
        "micro_batches": max(map(len, cut(source.typical, mesh.data_axis.size, plan.limits(source, mesh)))),
        "last_batch": source.count % size or size if source.count and is_cut_short else None,
        "steps": total_steps(source, config.run) if source.training else source.steps_per_epoch,
    }


def geometry_rows(config: Config, sources: Sources, mesh: Mesh, plan: Plan) -> list[list[str]]:
    rows = [["Batches", "rows", "global batch", "share per rank", "micro-batches", "last batch", "steps"]]
    for split, source in sources.items():
        facts = geometry_facts(config, source, mesh, plan)
        if source.tokens:
            facts["global_batch"] = f"{source.tokens} {source.unit}, about {facts['global_batch']} rows"
        spans = ("-".join(map(str, dict.fromkeys(v))) if type(v) is tuple else str(v or "-") for v in facts.values())
        rows.append([split, *spans])
    return rows


def memory_rows(estimate: Estimate, limit: int | None) -> list[list[str]]:
    parts = {
        "weights": estimate.weights,
        "gradients": estimate.gradients,
        "optimizer": estimate.optimizer,
        "activations, train": estimate.activations,
        "activations, eval": estimate.eval_activations,
        "loss over the whole step": estimate.step_loss,
        "gathered blocks": estimate.exchange,
        "copy for a checkpoint": estimate.checkpoint_copy,
        "CUDA and NCCL (allowance)": estimate.runtime,
        "peak": estimate.peak,
        "limit": limit,
        "host, per node": estimate.host,
    }
    return [[name, show_bytes(value or 0)] for at, (name, value) in enumerate(parts.items()) if value or at < 3]


def memory_table(planner: Planner, plan: Plan, limit: int | None) -> str:
    estimate = planner.estimate(plan)
    lines = [f"Memory per rank, with {describe(plan, planner)}", table(memory_rows(estimate, limit))]
    if estimate.whole_state > estimate.state:
        lines.append(f"Unsharded, weights, gradients and optimizer would take {show_bytes(estimate.whole_state)}.")
    if plan.offload and planner.anatomy.is_mostly_frozen:
        lines.append("Offloading is slow. model.frozen_dtype=nf4 may fit without it, but changes the result.")
    if estimate.rough:
        lines.append("The model could not be traced, so its activations are only a rough estimate.")
    if limit is None:
        lines.append("This machine does not have the device. To plan for it, set memory.limit, as memory.limit=24GiB.")
    return "\n".join(lines)


def shortfall(planner: Planner, plan: Plan, limit: int) -> str:
    estimate = planner.estimate(plan)
    message = f"It does not fit: the plan that needs least is {show_bytes(estimate.peak - limit)} short."
    if not estimate.is_hopeless(limit):
        message += " That is within the estimate's error, so `samestep train` will try it."
    return f"{message}\n{advice(planner, limit)}"


def host_shortfall(estimate: Estimate, plan: Plan, room: int | None) -> str | None:
    """Why a node with `room` bytes of host memory cannot run the plan, if it cannot."""
    if room is None or estimate.host_tensors <= room:
        return None
    ways = (
        "more GPUs or larger ones, so that nothing is offloaded"
        if plan.offload or plan.offload_activations
        else "memory.shard=full"
    )
    return (
        f"It does not fit in host memory: a node needs at least {show_bytes(estimate.host_tensors)}, and has "
        f"{show_bytes(room)}. What would help: more memory (under SLURM, slurm.memory), more nodes, {ways}, "
        "or training fewer parameters."
    )


def describe(plan: Plan, planner: Planner) -> str:
    source = planner.train or planner.evaluated
    assert source is not None
    frozen = "nf4" if planner.anatomy.quantised else plan.frozen_dtype
    held = f", frozen weights in {frozen}" if frozen != "fp32" and planner.anatomy.is_mostly_frozen else ""
    if not plan.traits_for(source).is_cut_free:
        return f"{plan}{held}, and {counted(plan.limits(source, planner.mesh).groups * source.group, 'row')} in a pass"
    return f"{plan}{held}, and up to {plan.budget_for(source):,} {source.unit} in a micro-batch"
