"""Cross-entropy over target tokens, without projecting the positions that have no target."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

IGNORE = -100


def targets(labels: Tensor) -> dict[str, Tensor]:
    """Where padded `labels` have a target, and which. Found while collating, so the device never waits."""
    flat = labels.reshape(-1)
    at = (flat != IGNORE).nonzero()[:, 0]
    return {"at": at, "ids": flat[at]}


def token_loss(model: Any, inputs: dict[str, Any], wanted: dict[str, Tensor]) -> Tensor:
    """The sum over targets. The model's own forward still runs, with any scaling of its logits."""

    def only_targets(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        return arguments[0].flatten(0, 1).index_select(0, wanted["at"])[None]

    with model.get_output_embeddings().register_forward_pre_hook(only_targets):
        logits = model(**inputs, use_cache=False).logits[0]
    return F.cross_entropy(logits.float(), wanted["ids"], reduction="sum")
