"""Attention over padded rows, a tile of queries at a time, for the models and the masks that packing does not serve.

Each tile makes its own part of the mask, and runs again in the backward pass. So neither the mask nor, under eager
attention, the scores ever have length x length.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from samestep.compat.of_torch import is_fake
from samestep.trainer.models.layout import Pattern
from samestep.trainer.step.parallel.tiles import each_tile

_QUERIES = 256  # in a tile


def attention(
    attend: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, pattern: Pattern, drops: bool
) -> Tensor:
    """All are rows x heads x length x width, and the result is rows x length x heads x width.

    `attend` takes a tile's query, key, value and mask. Dropout counts keys from the first, so then none is left out.
    """
    length, width, dtypes = query.shape[2], key.shape[2], (key.dtype, value.dtype)
    key, value = key.float(), value.float()  # in which the tiles' gradients add up
    before, after = (length == width and not drops and pattern.window(width, pattern.is_causal)) or (-1, -1)

    def of_tile(start: int, own: Tensor, key: Tensor, value: Tensor) -> Any:
        queries = range(start, start + own.shape[2])
        first, last = start - before if before >= 0 else 0, queries.stop + after if after >= 0 else width
        keys = range(max(first, 0), min(last, width))
        seen = slice(keys.start, keys.stop)
        return attend(own, key[:, :, seen].to(dtypes[0]), value[:, :, seen].to(dtypes[1]), pattern.part(queries, keys))[
            0
        ]

    size = min(math.ceil(length / 2), _QUERIES)  # even a short row has two tiles, so that the checks see them
    if is_fake(query) and (skipped := length - 2 * size) > 0:  # a memory trace needs only those with the most keys
        last = list(
            each_tile(lambda at, *given: of_tile(skipped + at, *given), [query[:, :, skipped:]], size, key, value)
        )
        return torch.cat([last[0].new_empty(len(query), skipped, *last[0].shape[2:]), *last], dim=1)
    return torch.cat(list(each_tile(of_tile, [query], size, key, value)), dim=1)
