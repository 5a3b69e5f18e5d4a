"""A model's forward pass over packed rows. Its head still sees padded ones, so it pools as it always does."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.data.packing import Packing, packing_of

_BY_TOKEN = ("input_ids", "token_type_ids", "attention_mask")


def with_packing(inputs: dict[str, Any], share: float, unnumbered: int | None) -> dict[str, Any]:
    """RoBERTa and its kin number positions from after their padding token, which is itself `unnumbered`."""
    tokens = np.stack([inputs[name].numpy() for name in _BY_TOKEN[:2] if name in inputs], axis=2)
    is_counted = tokens[..., 0] != unnumbered
    positions = is_counted.cumsum(axis=1) * is_counted + (-1 if unnumbered is None else unnumbered)
    return inputs | {"packing": packing_of(tokens, inputs["attention_mask"].sum(dim=1).numpy(), positions, share)}


def end_to_end(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The inputs as one row. Its mask of ones keeps transformers from searching the positions for rows."""
    packing: Packing = inputs["packing"]
    # Llama 4 scales attention by a token's index in the row, but only from 8,192 on, which no check would reach.
    if getattr(model.config.get_text_config(), "attn_temperature_tuning", False):
        raise ValueError("the model does not go by the positions that it is given")
    of_inputs = inputs.get("encoder_packing", packing)
    packed = {name: of_inputs.pack(inputs[name]) for name in _BY_TOKEN if inputs.get(name) is not None}
    if of_inputs is not packing:
        return inputs | packed | {"decoder_input_ids": packing.pack(inputs["decoder_input_ids"])}
    return inputs | packed | {"position_ids": packing.own(packing.positions)[None]}


@contextlib.contextmanager
def packed_backbone(model: Any, packing: Packing) -> Iterator[None]:
    backbone = model.base_model

    def padded(states: Tensor) -> Tensor:
        """The states as padded rows, unless they are only each row's first token already."""
        return packing.unpack(states) if states.shape[:2] == (1, len(packing.origins)) else states

    def before(_: Any, arguments: tuple[Any, ...], inputs: dict[str, Any]) -> Any:
        return (), end_to_end(model, inputs | dict(zip(["input_ids"], arguments, strict=False)))

    def after(_: Any, __: Any, output: Any) -> None:
        output.last_hidden_state = padded(output.last_hidden_state)

    with contextlib.ExitStack() as stack:
        stack.enter_context(backbone.register_forward_pre_hook(before, with_kwargs=True))
        stack.enter_context(backbone.register_forward_hook(after))
        if isinstance(pooler := getattr(backbone, "pooler", None), torch.nn.Module):
            stack.enter_context(pooler.register_forward_pre_hook(lambda _, states: padded(states[0])))
        yield
