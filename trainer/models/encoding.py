"""Sparing the encoder of a model that generates: it takes each input once, and little of its padding."""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samestep.compat.attributes import replaced
from samestep.trainer.step import devices
from samestep.trainer.step.passes import running

_ALIKE, _ALIKE_ON_GPU = 1.1, 2  # times as long as another row, and still in one call with it


def encoding_once(model: Any) -> contextlib.AbstractContextManager[None]:
    """Run code that gives the model's encoder, if it has one, the same inputs each time. Only the first computes."""
    micro = running().micro
    if not model.config.is_encoder_decoder or micro.unoptimised:
        return contextlib.nullcontext()
    encoder, outputs = model.get_encoder(), list[Any]()
    forward, may_cut = encoder.forward, micro.traits.is_cut_free and not micro.traits.axes and not is_sharded(model)

    @functools.wraps(forward)  # `generate` reads its signature
    def once(*unnamed: Any, **inputs: Any) -> Any:
        if not outputs:
            is_text = may_cut and not unnamed and _has_only_tokens(inputs)
            outputs.append((is_text and _by_length(forward, **inputs)) or forward(*unnamed, **inputs))
        return copy.copy(outputs[0])

    return replaced(encoder, "forward", once)


def is_sharded(model: Any) -> bool:
    """Its ranks have to make the same calls."""
    return any(hasattr(module, "reshard") for module in model.modules())


def _has_only_tokens(inputs: dict[str, Any]) -> bool:
    return {name for name, each in inputs.items() if torch.is_tensor(each)} == {"input_ids", "attention_mask"}


def _by_length(forward: Callable[..., Any], input_ids: Any, attention_mask: Any, **options: Any) -> Any:
    """A call for each set of rows of like length. None if the output has more than a state for each token.

    Generating takes many rows at once, which would pad them far more than the encoder has any use for.
    """
    lengths = attention_mask.sum(dim=1).cpu().numpy()
    alike = _ALIKE_ON_GPU if devices.is_gpu(input_ids.device) else _ALIKE
    kinds, whole = (np.log(lengths.max() / lengths.clip(min=1)) / np.log(alike)).astype(int), None
    for kind in np.unique(kinds):
        rows, width = devices.sent(np.flatnonzero(kinds == kind), input_ids.device), int(lengths[kinds == kind].max())
        output = forward(input_ids=input_ids[rows, :width], attention_mask=attention_mask[rows, :width], **options)
        if len(output) > 1 or (states := output.last_hidden_state).shape[1] != width:
            return None
        whole = states.new_zeros(*input_ids.shape, states.shape[2]) if whole is None else whole
        whole[rows, :width] = states
    return type(output)(last_hidden_state=whole)
