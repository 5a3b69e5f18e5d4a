"""Attention whose heads share their keys, on a GPU that has no fused kernel for that.

sdpa would keep length x length for each head, in fp32. With the keys repeated, its memory-efficient kernel takes them.
"""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from samestep.compat import of_torch
from samestep.trainer.step.interception import Interception


def has_groups(model: nn.Module) -> bool:
    return any(vars(module).get("num_key_value_groups", 1) != 1 for module in model.modules())


def is_fused(has_flash: bool, mixed: bool) -> bool:
    return (has_flash and mixed) or of_torch.efficient_attention_takes_groups()


def for_each_head(states: Tensor, heads: int) -> Tensor:
    """Keys or values, with their heads in dimension 1, once for each head of queries."""
    return states.unsqueeze(2).expand(-1, -1, heads // states.shape[1], *states.shape[2:]).flatten(1, 2)


def ungrouped(args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The same for the arguments of sdpa."""
    if not kwargs.get("enable_gqa") or len(args) < 3 or args[0].ndim != 4:
        return args, kwargs
    repeated = (for_each_head(states, args[0].shape[1]) for states in args[1:3])
    return (args[0], *repeated, *args[3:]), kwargs | {"enable_gqa": False}


class Ungrouping(Interception):
    watches = (F.scaled_dot_product_attention,)

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        args, kwargs = ungrouped(args, kwargs)
        return func(*args, **kwargs)
