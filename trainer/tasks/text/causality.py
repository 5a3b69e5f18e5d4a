"""A model that sees the tokens which it is to predict learns only to copy them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.tasks import Refusal

_SLIGHT = 1e-4  # of what a token does to the logits at its own position
_ROUNDING = 2e-6  # of the largest logit
_SWITCHES = {"is_decoder": "true", "causal": "true", "is_causal": "true", "attn_type": "uni"}


def check_causal(
    logits_of: Callable[[Tensor], Tensor], ids: Tensor, later: Tensor, tokenizer: Any, config: Any
) -> None:
    """`ids` is one row. Other tokens at the positions `later` must not change the logits just before the first."""
    one, other = (tokenizer(text, add_special_tokens=False)["input_ids"][-1] for text in "ab")
    changed = ids.index_copy(1, later, torch.where(ids[:, later] == one, other, one))
    before, after = (logits_of(each)[0].nan_to_num(0, 0, 0) for each in (ids, changed))
    change = (after - before).abs().amax(dim=1)
    if change[later[0] - 1] > max(_SLIGHT * change.max().item(), _ROUNDING * before.abs().max().item()):
        whole, config = config, config.get_text_config(decoder=True)
        part = "".join(f"{name}." for name in whole.sub_configs if getattr(whole, name) is config)
        switches = [f"{part}{key}={on}" for key, on in _SWITCHES.items() if getattr(config, key, None) in (False, "bi")]
        raise Refusal(
            f"This {config.model_type} model's outputs depend on later tokens, so it sees what it is to predict and "
            "would learn nothing. " + (f"Set model.config.{switches[0]}." if switches else "Take a causal model.")
        )
