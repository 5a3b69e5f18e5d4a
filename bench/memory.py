"""Predicted against measured peak memory.

Usage: python bench/memory.py DATA_FOLDER [--device cuda]

The peak of real training steps is read from the allocator: on CPU from the profiler's allocation
events, on a GPU from its own statistics. The prediction leaves out the allowance for CUDA's context.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

from samestep.configs.load import load
from samestep.launch.process import quieten_libraries
from samestep.trainer.checkpoint.state import flatten
from samestep.trainer.checks.memory_trial import worst_micro
from samestep.trainer.memory.estimate import Estimator
from samestep.trainer.run.config_loop import training
from samestep.trainer.run.setup import at_work
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import open_sources
from samestep.trainer.step.mesh import Mesh, torchrun_mesh
from samestep.trainer.step.parallel import local
from samestep.trainer.step.rendezvous import join
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.model import create_model

from workloads import WORKLOADS  # isort: skip

LLAMA, DISTILBERT = "model.name=HuggingFaceTB/SmolLM2-135M-Instruct", "model.name=distilbert/distilbert-base-uncased"
PAIRS = [
    ("classification", "batch.micro=3"),
    ("classification", "batch.micro=12", "data.max_length=128"),
    ("classification", "batch.micro=3", "memory.recompute=true"),
    ("classification", "batch.micro=4", "data.max_length=256", "precision=bf16"),
    ("instructions", "batch.micro=2"),
    ("instructions", "batch.micro=2", "data.max_length=128", LLAMA),
    ("instructions", "batch.micro=1", LLAMA, "model.lora.rank=8"),
    ("summaries", "batch.micro=2"),
    ("speech", "batch.micro=2", "data.max_rows.train=4", "model.config.layerdrop=0"),
    ("speech-head", "batch.micro=2", "data.max_rows.train=4"),
]
SHARDS = [
    ("classification", DISTILBERT, "batch.micro=2", "data.max_length=64", f"memory.shard={mode}")
    for mode in ("none", "optimizer", "full")
]


def allocated_during(work: Callable[[], None], device: torch.device) -> int:
    """The peak, beyond what was allocated before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        work()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    results: Any = profiler.profiler.kineto_results
    events = sorted((event for event in results.events() if event.name() == "[memory]"), key=lambda e: e.start_ns())
    return int(torch.tensor([0, *(event.nbytes() for event in events)]).cumsum(0).max())


def compare(data: Path, device: str, workload: str, *overrides: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        settings = WORKLOADS[workload].settings(data)
        mesh = join(torchrun_mesh() or Mesh(), device)
        folder = mesh.broadcast(scratch)
        config = load(settings, [f"device={device}", f"run.dir={folder}", "data.max_rows.train=256", *overrides])
        sources = open_sources(task := create_task(config), mesh, ["train"])
        with (
            at_work(config, mesh, StopRequest()),
            training(task, sources, mesh, StopRequest()) as (trainer, optimizer),
        ):
            model, stepper = trainer.model, trainer.stepper
            micro = worst_micro(stepper, trainer.loaders["train"], stepper.plan.budget)

            def step() -> None:
                for index in range(2):
                    stepper.backward_pass(sources["train"], micro, task.loss, 1e-3, last=index == 1)
                optimizer.step(1.0)

            flatten(optimizer.inner.state_dict(), "optimizer", state := dict[str, torch.Tensor]())
            held = [*model.parameters(), *model.buffers(), *state.values(), *stepper.strategy.gradients()]
            storages = {s.data_ptr(): s.nbytes() for s in (local(t.detach()).untyped_storage() for t in held)}
            measured = sum(storages.values()) + allocated_during(step, mesh.device)
            estimate = Estimator(task, sources, mesh, lambda: create_model(task)).estimate(stepper.plan)
    predicted = estimate.state + estimate.activations + estimate.exchange
    shape = f"{len(micro.rows)} x {micro.tokens // len(micro.rows)}"
    notes = ", ".join(o for o in overrides if o.startswith(("memory", "precision", "model.lora"))) or workload
    if mesh.leads:
        cells = config.model.name, shape, notes, f"{predicted / 2**20:,.0f}", f"{measured / 2**20:,.0f}"
        print("|", " | ".join(map(str, cells)), f"| {predicted / measured - 1:+.1%} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    quieten_libraries()
    if (torchrun_mesh() or Mesh()).rank == 0:
        print("| Model | Micro-batch | Setting | Predicted MiB | Measured MiB | Error |\n|---|---|---|---|---|---|")
    for pair in SHARDS if torchrun_mesh() else PAIRS:  # under torchrun it compares the sharding modes
        compare(args.data, args.device, *pair)
