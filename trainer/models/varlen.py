"""Packed rows in one call of torch's variable-length kernel, on the GPUs where a trial shows that it works.

The kernel takes only half precision, so the check before step 1, which is in fp32, does not go through it.
"""

import functools
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.compat import of_torch
from samestep.data.batches import to_device
from samestep.data.packing import Packing, packing_of
from samestep.trainer.models.layout import Window, taken
from samestep.trainer.step import devices
from samestep.trainer.step.devices import sent
from samestep.trainer.step.grouped_heads import for_each_head
from samestep.trainer.step.out_of_memory import is_out_of_memory

_TOLERANCE = 0.03  # relative. bf16 has 8 bits
_TRIED_WINDOW = 16


class Rows(NamedTuple):
    keys: Tensor | None  # the places of each row's keys, if any are shared
    query_ends: Tensor
    key_ends: Tensor
    most_queries: int
    most_keys: int


def rows_of(packing: Packing) -> Rows:
    device, (_, shared, lengths) = packing.places.device, packing.runs.T
    keys = np.concatenate([packing.host_places[row, :length] for row, _, length in packing.runs])
    ends = [sent(np.cumsum([0, *counts], dtype=np.int32), device) for counts in (lengths - shared, lengths)]
    most = int((lengths - shared).max()), int(lengths.max())
    return Rows(sent(keys, device) if packing.saved else None, ends[0], ends[1], *most)


def serves(query: Tensor, value: Tensor, window: Window) -> bool:
    device = query.device
    if not devices.is_gpu(device) or not torch.is_autocast_enabled(device.type) or query.shape[2] != value.shape[2]:
        return False
    narrow = (min(window[0], _TRIED_WINDOW), min(window[1], _TRIED_WINDOW))
    return _works(device, torch.get_autocast_dtype(device.type), query.shape[2], narrow)


def attention(query: Tensor, key: Tensor, value: Tensor, rows: Rows, window: Window, scale: float | None) -> Tensor:
    """All are tokens x heads x width. A row that shares a prefix has more keys than queries."""
    from torch.nn.attention.varlen import varlen_attn

    dtype, options = torch.get_autocast_dtype(query.device.type), dict[str, Any]()
    key, value = (taken(states, rows.keys).to(dtype) for states in (key, value))
    if of_torch.varlen_takes_groups():
        options["enable_gqa"] = True
    else:
        key, value = (for_each_head(states, query.shape[1]) for states in (key, value))
    # With no window at all, torch 2.14 would go to cuDNN, which plans anew for each set of lengths.
    options["window_size"] = (rows.most_keys, rows.most_keys) if window == (-1, -1) else window
    query, key, value = (states.contiguous() for states in (query.to(dtype), key, value))
    bounds = rows.query_ends, rows.key_ends, rows.most_queries, rows.most_keys
    return cast(Tensor, varlen_attn(query, key, value, *bounds, scale=scale, **options))


@functools.cache
def _works(device: torch.device, dtype: torch.dtype, width: int, window: Window) -> bool:
    """Whether outputs and gradients are those of sdpa on each row alone. Older cards have no such kernel."""
    lengths, tokens = np.array([140, 23, 7]), np.zeros((3, 140, 1), dtype=np.int64)  # kernels differ past 128 tokens
    packing = to_device(packing_of(tokens, lengths, tokens[..., 0], share=(window[1] == 0) / 2), device)
    drawn = torch.randn(len(packing.origins), 4, width, generator=torch.Generator().manual_seed(0))
    inputs = drawn.to(device, dtype).requires_grad_()

    def alone(row: int, shared: int, length: int) -> Tensor:
        own = inputs[packing.places[row, :length]].transpose(0, 1)[None].split([2, 1, 1], dim=1)
        query, key, value = (for_each_head(states, 2) for states in own)
        before, after = (length if side < 0 else side for side in window)
        mask = torch.ones(length, length, dtype=torch.bool, device=device).triu(-before).tril(after)
        return F.scaled_dot_product_attention(query, key, value, attn_mask=mask)[0, :, shared:].transpose(0, 1)

    def with_gradient(output: Tensor) -> Tensor:
        return torch.cat([output.detach(), *torch.autograd.grad(output.float().sin().sum(), inputs)], dim=1).float()

    try:
        # The hooks hide these tensors from a block that is to be recomputed.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            query, key, value = inputs.split([2, 1, 1], dim=1)
            got = with_gradient(attention(query, key, value, rows_of(packing), window, None))
            want = with_gradient(torch.cat([alone(*run) for run in packing.runs.tolist()]))
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return bool((got - want).norm() < _TOLERANCE * want.norm())
