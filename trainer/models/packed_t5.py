"""T5 on packed rows. Its encoder and its decoder each have a packing, and its attention has a bias by position."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.packing import Packing, packing_of

_ATTENTIONS = "T5Attention", "MT5Attention"


def with_packings(inputs: dict[str, Any], lengths: Tensor, width: int) -> dict[str, Any]:
    """The decoder's rows have these `lengths`, and are padded to a `width` that is greater than all of them."""
    of_inputs, of_targets = inputs["attention_mask"].sum(dim=1).numpy(), lengths.numpy()
    # Dropout tells the two packings apart by their sizes. No target sees a token after it.
    of_targets = of_targets + (of_targets.sum() == of_inputs.sum())

    def packing(lengths: Any, width: int) -> Packing:
        unread = np.zeros((len(lengths), width), dtype=np.int64)
        return packing_of(unread, lengths, unread, share=0)

    encoders = packing(of_inputs, inputs["input_ids"].shape[1])
    return inputs | {"packing": packing(of_targets, width), "encoder_packing": encoders}


def allow_packing(model: nn.Module) -> bool:
    """False if the model is no T5."""
    layers = [module for module in model.modules() if type(module).__name__ in _ATTENTIONS]
    for layer in layers:
        layer.register_forward_pre_hook(_with_own_packing, with_kwargs=True)
    return bool(layers)


def _with_own_packing(layer: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Give a layer the `packing` of its queries and the one that is `attended`, and the bias of the widest row.

    The first layer would make a bias for all pairs of packed tokens.
    """
    if "packing" not in options:
        return None
    encoders = options.get("encoder_packing", options["packing"])
    own = options["packing"] if layer.is_decoder else encoders
    options = options | {"packing": own, "attended": own}
    if options.get("key_value_states") is not None:
        return arguments, options | {"attended": encoders, "position_bias": torch.empty(0)}
    if options.get("position_bias") is None:
        width = own.places.shape[1]
        options["position_bias"] = layer.compute_bias(width, width, arguments[0].device)
    return arguments, options
