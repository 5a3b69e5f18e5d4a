"""The load-balancing loss of a mixture of experts, over all real tokens of a step.

It is the product of two means over tokens and layers: how often each expert is chosen, and its probability.
transformers takes both within one forward pass, so its loss changes with the cut.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samestep.compat import of_transformers
from samestep.trainer.step import context
from samestep.trainer.step.coupled import Coupled
from samestep.trainer.step.loss import Loss, Sums

_USUAL = ["gate_logits", "num_experts", "top_k", "attention_mask"]


def is_asked_for(config: Any) -> bool:
    return any(getattr(each, "output_router_logits", False) for each in (config, config.get_text_config()))


def is_added(config: Any, auto_class: Any) -> bool:
    """Whether the model's own loss has this term, in Mixtral's form, as nearly all do that have one."""
    kind = of_transformers.models_of(auto_class).get(type(config), None) if is_asked_for(config) else None
    function = kind and getattr(inspect.getmodule(kind), "load_balancing_loss_func", None)
    if not kind or not function or list(inspect.signature(function).parameters) != _USUAL:
        return False
    return kind.can_generate() and not config.is_encoder_decoder


def with_balancing(loss: Loss) -> Coupled:
    def forward(model: Any, batch: Any, rows: int) -> tuple[Sums, Tensor]:
        found = []

        def note(_: Any, __: Any, inputs: dict[str, Any], output: Any) -> None:
            found.append(_totals(output.router_logits, inputs, _setting(model, "num_experts_per_tok")))

        with model.register_forward_hook(note, with_kwargs=True):
            sums = loss(model, batch)
        totals = torch.stack(found).sum(dim=0)
        return sums, (totals / rows).expand(rows, -1, -1)  # only their sum is used, so each row may carry an equal part

    return Coupled(forward, _step_loss, stand_in=loss)


def _totals(layers: Sequence[Tensor], inputs: dict[str, Any], chosen: int) -> Tensor:
    """2 x experts: how many of the real tokens go to each, and the sum of their probabilities."""
    mask, packing = inputs.get("attention_mask"), inputs.get("packing")
    is_real = layers[0].new_ones(1, 1, dtype=torch.bool) if mask is None else mask.reshape(-1, 1) != 0
    if own := packing and packing.slice:  # the last slices are filled up
        is_real[max(len(packing.origins) - own.of(len(packing.origins)).start, 0) :] = False
    parts = []
    for logits in layers:
        probabilities = logits.flatten(0, -2).float().softmax(dim=-1)
        taken = torch.zeros_like(probabilities).scatter(1, probabilities.topk(chosen).indices, 1.0)
        parts.append(torch.stack([taken, probabilities]).where(is_real, 0).sum(dim=1))
    totals = torch.stack(parts).sum(dim=0)
    return context.summed(totals, own) if own else totals


def _step_loss(model: Any, outputs: Tensor) -> Sums:
    taken, probabilities = outputs.sum(dim=0)
    tokens = taken.detach().sum() / _setting(model, "num_experts_per_tok")
    balancing = len(taken) * (taken.detach() / tokens * probabilities / tokens).sum()
    weighted = _setting(model, "router_aux_loss_coef", "aux_loss_coef") * balancing
    return {"loss": weighted - weighted.detach(), "balancing_loss": balancing}  # trained, but logged apart


def _setting(model: Any, *names: str) -> Any:
    owners = model, model.config.get_text_config()
    return next(getattr(owner, name) for owner in owners for name in names if hasattr(owner, name))
