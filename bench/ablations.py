"""One rank of samestep with a speed-up turned off. speed.py starts it under torchrun.

Usage: ablations.py SPEED_UP CONFIG [OVERRIDE ...]
"""

import contextlib
import sys
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn

import samestep
from samestep.trainer.step.plan import Plan
from samestep.trainer.tasks.huggingface.packed import end_to_end


@dataclass(frozen=True)
class Ablation:
    workloads: tuple[str, ...]
    replaced: dict[str, Any] = field(default_factory=dict)  # by their names within samestep
    overrides: tuple[str, ...] = ()
    variables: dict[str, str] = field(default_factory=dict)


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
    "packing": Ablation(("classification", "lora", "embeddings"), _limited(packs=False, shares=False)),
    "shared prefixes": Ablation(("lora-prompt", "dpo"), _limited(shares=False)),
    "the sorted cut": Ablation(("summaries",), {"data.cut._sorted_cut": _unsorted}),
    "the loss at targets only": Ablation(("instructions",), {"tasks.token_loss": _from_all_logits}),
    "first tokens only": Ablation(("classification",), {"trainer.tasks.text.classification._READ_THE_FIRST_TOKEN": ()}),
    "the frozen encoder's cache": Ablation(("speech-head",), overrides=("options.cache_encoder=false",)),
    "LoRA's single addition": Ablation(("lora",), {"trainer.tasks.huggingface.lora_linear.use_in": lambda _: None}),
    "GELU as one kernel": Ablation(("instructions",), {"trainer.tasks.huggingface.task.NewGELUActivation": None}),
    "attention in tiles": Ablation(
        ("classification",), {"trainer.step.cpu_attention.attention": F.scaled_dot_product_attention}
    ),
    "quick dropout": Ablation(("summaries",), {"trainer.tasks.huggingface.task.QuickDropout": nn.Dropout}),
    "sparse embedding gradients": Ablation(
        ("summaries",), {"trainer.step.parallel.replicated.Replicated._sparse_embeddings": contextlib.nullcontext}
    ),
    "huge pages": Ablation(("speech",), variables={"THP_MEM_ALLOC_ENABLE": "0"}),
}


def main(speed_up: str, config: str, *overrides: str) -> None:
    for name, value in ABLATIONS[speed_up].replaced.items():
        mock.patch(f"samestep.{name}", value).start()
    samestep.train(config, *overrides, *ABLATIONS[speed_up].overrides)


if __name__ == "__main__":
    main(*sys.argv[1:])
