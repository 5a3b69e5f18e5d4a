"""What each speed-up gives on the CPU: the same work with it and without it, in turns. "nothing" shows the error.

Usage: python bench/ablations.py DATA_FOLDER [--only SPEED_UP ...] [--on WORKLOAD ...]
"""

import argparse
import contextlib
import sys
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from samestep.launch import cli
from samestep.launch.process import quieten_libraries
from samestep.trainer.models.families import Quirks
from samestep.trainer.models.packed import end_to_end
from samestep.trainer.step.plan import Plan

from jobs import our_inference  # isort: skip
from speed import our_run  # isort: skip
from turns import Timed, in_turns  # isort: skip
from workloads import WORKLOADS, stage  # isort: skip

_STEPS, _ROWS, _PREDICTING = 3, 96, "predict "


@dataclass(frozen=True)
class Ablation:
    workloads: tuple[str, ...]  # of speed.py, or "predict " and a job of jobs.py
    replaced: dict[str, Any] = field(default_factory=dict)  # by their names within samestep
    overrides: tuple[str, ...] = ()
    common: tuple[str, ...] = ()  # overrides of both runs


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
    "packing": Ablation(
        ("classification", "summaries", "lora", "embeddings"), _limited(packs=False, reuses_prefixes=False)
    ),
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
    "GELU as one kernel": Ablation(("instructions",), {"trainer.models.pretrained.NewGELUActivation": None}),
    "keyed dropout": Ablation(("classification", "summaries"), overrides=("run.randomness=by_pass",)),
    "embeddings' gradients by rows": Ablation(
        ("summaries",), {"trainer.run.setup.add_gradients_by_rows": lambda _: None}
    ),
    "the same with 250,000 tokens": Ablation(
        ("classification",),
        {"trainer.run.setup.add_gradients_by_rows": lambda _: None},
        common=("model.name=sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",),
    ),
    "passes near the cache": Ablation(("classification", "lora"), {"trainer.memory.planner._CACHED": 3072}),
    "compiling": Ablation(("lora", "classification"), overrides=("run.compile=false",), common=("run.compile=true",)),
    "refilling slots": Ablation(
        ("predict answers",), {"data.cut._REFILLS": 1}, common=("data.max_target_length=192", "memory.limit=1.5GiB")
    ),
    "the encoder by length": Ablation(
        ("predict summaries",), {"trainer.run.evaluate.encoding_once": lambda _: contextlib.nullcontext()}
    ),
    "our greedy loop": Ablation(
        ("predict transcripts",), {"trainer.models.generation._takes_shortcuts": lambda *_: False}
    ),
}


def compare(speed_up: str, name: str, data: Path, root: Path) -> float:
    """Each step but the first counts. A frozen encoder's cache is filled from the start, so there all of it does."""
    ablation, runs, workload = ABLATIONS[speed_up], list[Timed](), WORKLOADS.get(name)
    for without in "nothing", speed_up:
        (folder := root / str(len(runs))).mkdir()
        words = [*ablation.common, *ABLATIONS[without].overrides]
        if workload:
            steps = stage(workload, data, _STEPS, folder)["steps"] + (not workload.head_only)
            run = our_run(name, data, folder, *words)
        else:
            run = our_inference(name.removeprefix(_PREDICTING), data, folder, _ROWS, *words)
        runs.append(replace(run, command=[sys.executable, __file__, "--without", without, *run.command[3:]]))
    in_turns(*runs, steps=steps if workload else float("inf"))
    on, off = (run.steps[-1] - run.steps[0] * (not workload.head_only) if workload else run.seconds for run in runs)
    return off / on


def main() -> None:
    if sys.argv[1:2] == ["--without"]:  # as one of the two runs
        for target, value in ABLATIONS[sys.argv[2]].replaced.items():
            mock.patch(f"samestep.{target}", value).start()
        cli.main(sys.argv[3:])
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="+", choices=list(ABLATIONS), default=list(ABLATIONS))
    parser.add_argument("--on", nargs="+", help="default: where it should gain most")
    args = parser.parse_args()
    quieten_libraries()
    print("| Speed-up | Workload | Gain |\n| --- | --- | --- |")
    for speed_up in args.only:
        for name in args.on or ABLATIONS[speed_up].workloads:
            with tempfile.TemporaryDirectory() as folder:
                print(f"| {speed_up} | {name} | {compare(speed_up, name, args.data, Path(folder)):.2f} |", flush=True)


if __name__ == "__main__":
    main()
