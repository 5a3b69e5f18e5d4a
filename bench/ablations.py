"""What each speed-up gives on the CPU: the same steps with it and without it.

Usage: python bench/ablations.py DATA_FOLDER [--only SPEED_UP ...] [--on WORKLOAD ...]

A shared machine's speed drifts by more than most of these gains. So the two runs take each step at the same time on the
same core, where the drift slows both alike, and their CPU times are compared. "nothing" shows the error that is left.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Barrier
from typing import Any
from unittest import mock

import numpy as np
import torch.nn.functional as F
from torch import Tensor

import samestep
from samestep.launch.process import quieten_libraries
from samestep.trainer.models.families import Quirks
from samestep.trainer.models.packed import end_to_end
from samestep.trainer.step.plan import Plan

from workloads import WORKLOADS, Workload, stage  # isort: skip

_SPAWN = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Ablation:
    workloads: tuple[str, ...]
    replaced: dict[str, Any] = field(default_factory=dict)  # by their names within samestep
    overrides: tuple[str, ...] = ()


def _limited(**changes: bool) -> dict[str, Any]:
    limits = Plan.limits
    return {"trainer.step.plan.Plan.limits": lambda plan, *given: limits(replace(plan, **changes), *given)}


def _unsorted(shapes: Any, ranks: int, limits: Any) -> Any:
    """Equal shares of the rows as they come, in as few micro-batches as the budget allows."""
    room = np.clip(limits.budget // shapes.max(axis=0).sum(), 1, limits.groups)
    return [np.split(share, range(room, len(share), room)) for share in np.array_split(np.arange(len(shapes)), ranks)]


def _from_all_logits(model: Any, inputs: dict[str, Any], targets: dict[str, Tensor]) -> Tensor:
    at = targets["at"]
    if "packing" in inputs:
        at, inputs = inputs["packing"].places.flatten()[at], end_to_end(model, inputs)
    return F.cross_entropy(model(**inputs, use_cache=False).logits.flatten(0, 1)[at], targets["ids"], reduction="sum")


ABLATIONS = {
    "nothing": Ablation(("classification",)),
    "packing": Ablation(("classification", "lora", "embeddings"), _limited(packs=False, reuses_prefixes=False)),
    "shared prefixes": Ablation(("lora-prompt", "dpo"), _limited(reuses_prefixes=False)),
    "packing and the sorted cut": Ablation(
        ("classification", "summaries"),
        _limited(packs=False, reuses_prefixes=False) | {"data.cut._sorted_cut": _unsorted},
    ),
    "the loss at targets only": Ablation(("instructions",), {"tasks.token_loss": _from_all_logits}),
    "first tokens only": Ablation(("classification",), {"tasks.quirks": lambda _: Quirks()}),
    "the frozen encoder's cache": Ablation(("speech-head",), overrides=("options.cache_encoder=false",)),
    "one projection for a frozen head": Ablation(
        ("dpo",), {"trainer.models.token_loss._is_one_product": lambda *_: False}
    ),
    "LoRA's single addition": Ablation(("lora",), {"compat.of_peft.add_in_one_product": lambda _: None}),
    "GELU as one kernel": Ablation(("instructions",), {"trainer.models.pretrained.NewGELUActivation": None}),
    "keyed dropout": Ablation(("classification", "summaries"), overrides=("run.randomness=by_pass",)),
}


def cpu_seconds(speed_up: str, name: str, data: Path, folder: Path, together: Barrier) -> list[float]:
    """Of each step but the first. A frozen encoder's cache is filled from the start, so there all of it counts."""
    ablation = ABLATIONS[speed_up]
    for target, value in ablation.replaced.items():
        mock.patch(f"samestep.{target}", value).start()
    workload, seconds = _one_share(name), []
    words = [f"data.train={folder / 'train.jsonl'}", f"run.dir={folder / str(os.getpid())}", "device=cpu"]
    words += ["data.shuffle=false", "data.workers=0", f"run.epochs={workload.epochs}", *ablation.overrides]
    began = time.process_time()
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        for _ in samestep.steps(workload.settings(data), *words):
            seconds.append(time.process_time() - began)
            together.wait()
            began = time.process_time()
    return seconds if workload.head_only else seconds[1:]


def _one_share(name: str) -> Workload:
    """What each of two ranks has to do."""
    return replace(WORKLOADS[name], batch=WORKLOADS[name].batch // 2)


def compare(speed_up: str, name: str, data: Path) -> str:
    workload = _one_share(name)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["SAMESTEP_CACHE"] = str(folder / "cache")
        stage(workload, data, workload.steps, folder)
        together, runs = stack.enter_context(_SPAWN.Manager()).Barrier(2), []
        for without in ("nothing", speed_up):
            pool = stack.enter_context(ProcessPoolExecutor(1, _SPAWN))
            runs.append(pool.submit(cpu_seconds, without, name, data, folder, together))
            runs[-1].add_done_callback(lambda run: together.abort() if run.exception() else None)
        on, off = (sum(run.result()) for run in runs)
    return f"| {speed_up} | {name} | {off / on:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="+", choices=list(ABLATIONS), default=list(ABLATIONS))
    parser.add_argument("--on", nargs="+", choices=list(WORKLOADS), help="default: where it should gain most")
    args = parser.parse_args()
    quieten_libraries()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ["OMP_NUM_THREADS"] = "1"
    print("| Speed-up | Workload | Gain |\n| --- | --- | --- |")
    for speed_up in args.only:
        for name in args.on or ABLATIONS[speed_up].workloads:
            print(compare(speed_up, name, args.data), flush=True)


if __name__ == "__main__":
    main()
