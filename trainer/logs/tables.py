"""The geometry and the memory plan, as they are shown."""

import time
from typing import Any

from samestep.configs.schema import Split
from samestep.configs.units import show_bytes
from samestep.data.split import split as split_step
from samestep.trainer.job import Job
from samestep.trainer.logs.terminal import table
from samestep.trainer.memory.plan import Forecast, Plan, Planner


def geometry_facts(job: Job, split: Split, plan: Plan) -> dict[str, Any]:
    shape, order = job.geometry[split], job.order(split)
    limits = job.limits(
        split, plan.budget if split == "train" else plan.eval_budget, plan.setting.uses_fsdp(job.layout)
    )
    cut = split_step(job.examples[split].shapes[order.batch(0)[1]], job.layout.ranks, limits)
    return {
        "rows": shape.rows,
        "global_batch": shape.size,
        "share_per_rank": shape.share,
        "micro_batches": max(map(len, cut)),  # of the first batch; lengths decide it anew for each
        "last_batch": shape.last,
        "steps": job.steps if split == "train" else shape.batches,
    }


def geometry_rows(job: Job, plan: Plan) -> list[list[str]]:
    rows = [["Batches", "rows", "global batch", "share per rank", "micro-batches", "last batch", "steps"]]
    for split in job.geometry:
        facts = geometry_facts(job, split, plan)
        spans = ("-".join(map(str, dict.fromkeys(v))) if isinstance(v, tuple) else str(v) for v in facts.values())
        rows.append([split, *spans])
    return rows


def memory_rows(forecast: Forecast) -> list[list[str]]:
    estimate = forecast.estimate
    parts = {
        "weights": estimate.weights,
        "gradients": estimate.gradients,
        "optimizer": estimate.optimizer,
        "activations, train": estimate.activations,
        "activations, eval": estimate.eval_activations,
        "gathered blocks": estimate.exchange,
        "copy for a checkpoint": estimate.checkpoint_copy,
        "CUDA and NCCL (allowance)": estimate.runtime,
        "peak": estimate.peak,
        "limit": forecast.limit,
        "host, per node": estimate.host,
    }
    return [[name, show_bytes(value or 0)] for at, (name, value) in enumerate(parts.items()) if value or at < 3]


def memory_table(job: Job, forecast: Forecast) -> str:
    estimate = forecast.estimate
    lines = [f"Memory per rank, {choice(job, forecast.plan)}", table(memory_rows(forecast))]
    if estimate.whole_state > estimate.state:
        lines.append(f"Held whole, weights, gradients and optimizer would take {show_bytes(estimate.whole_state)}.")
    if estimate.rough:
        lines.append("The model could not be traced, so its activations are only a rough estimate.")
    if forecast.limit is None:
        lines.append("The device is not here to ask. Set memory.limit, such as memory.limit=24GiB, to plan for it.")
    return "\n".join(lines)


def shortfall(planner: Planner, forecast: Forecast) -> str:
    assert forecast.limit is not None
    short = f"It does not fit: the leanest setting is {show_bytes(forecast.estimate.peak - forecast.limit)} short."
    close = " That is within the estimate's error, so `samestep train` will try it." * (not forecast.hopeless)
    return f"{short}{close}\n{planner.advice(forecast.limit)}"


def choice(job: Job, plan: Plan) -> str:
    return f"with {plan.setting}, and up to {plan.budget or plan.eval_budget:,} {job.task._unit} in a micro-batch"


def start_record(job: Job, step: int, plan: Plan, forecast: Forecast | None) -> dict[str, Any]:
    """A line of starts.jsonl. There is no `forecast` if the plan is the one that the run had before."""
    return {
        "step": step,
        "time": time.strftime("%Y-%m-%d %H:%M:%S %Z"),
        "job": job.title,
        "hardware": job.hardware,
        "plan": choice(job, plan).removeprefix("with "),
        "geometry": geometry_rows(job, plan),
        "memory": memory_rows(forecast) if forecast else None,
    }
