"""A long row under a sliding window, a block of queries at a time, so that no mask has length x length."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.trainer.models.layout import Window
from samestep.trainer.step.precision import product_dtype

_LEAST_QUERIES = 256  # in a block


def in_blocks(attend: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, window: Window) -> Tensor:
    """All are 1 x heads x length x width, and the result is 1 x length x heads x width.

    `attend` takes a block's query, key, value and mask, and where in the row its queries and its keys begin.
    """
    size, dtype = max(*window, _LEAST_QUERIES), product_dtype(query)

    @functools.cache
    def mask(queries: int, keys: int, earlier: int) -> Any:
        """As one that is added, or sdpa would make and keep such a copy for each block."""
        seen = torch.ones(queries, keys, dtype=torch.bool, device=query.device)
        seen = seen.triu_(earlier - window[0]).tril_(earlier + window[1])
        return torch.where(seen, 0.0, -math.inf).to(dtype)[None, None]

    queries, keys, values = (states.to(dtype).split(size, dim=2) for states in (query, key, value))
    outputs = []
    for at, own in enumerate(queries):
        near = slice(max(at - 1, 0), at + 1 + bool(window[1]))
        key, value = torch.cat(keys[near], dim=2), torch.cat(values[near], dim=2)
        seen = mask(own.shape[2], key.shape[2], (at - near.start) * size)
        outputs.append(attend(own, key, value, seen, at * size, near.start * size))
    return torch.cat(outputs, dim=1)
