"""Packed rows in one call of torch's variable-length kernel, on the GPUs where a trial shows that it works.

The kernel takes only half precision, so the check before step 1, which is in fp32, does not go through it.
"""

import functools
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.data.batches import to_device
from samestep.data.packing import Packing, packing_of
from samestep.trainer.step import devices
from samestep.trainer.step.devices import sent
from samestep.trainer.step.out_of_memory import is_out_of_memory
from samestep.trainer.tasks.huggingface.layout import taken

_TOLERANCE = 0.03  # relative. bf16 has 8 bits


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


def serves(query: Tensor, value: Tensor, is_causal: bool) -> bool:
    device = query.device
    if not devices.is_gpu(device) or not torch.is_autocast_enabled(device.type) or query.shape[2] != value.shape[2]:
        return False
    return _works(device, torch.get_autocast_dtype(device.type), query.shape[2], is_causal)


def attention(query: Tensor, key: Tensor, value: Tensor, rows: Rows, is_causal: bool, scale: float | None) -> Tensor:
    """All are tokens x heads x width. A row that shares a prefix has more keys than queries."""
    from torch.nn.attention.varlen import varlen_attn

    dtype = torch.get_autocast_dtype(query.device.type)

    def for_each_query(states: Tensor) -> Tensor:
        states = taken(states, rows.keys).to(dtype)
        return states[:, :, None].expand(-1, -1, query.shape[1] // states.shape[1], -1).flatten(1, 2).contiguous()

    query, key, value = query.to(dtype).contiguous(), for_each_query(key), for_each_query(value)
    bounds = rows.query_ends, rows.key_ends, rows.most_queries, rows.most_keys
    return cast(Tensor, varlen_attn(query, key, value, *bounds, scale=scale, window_size=(-1, 0 if is_causal else -1)))


@functools.cache
def _works(device: torch.device, dtype: torch.dtype, width: int, is_causal: bool) -> bool:
    """Whether outputs and gradients are those of sdpa on each row alone. Older cards have no such kernel."""
    lengths, tokens = np.array([40, 23, 7]), np.zeros((3, 40, 1), dtype=np.int64)
    packing = to_device(packing_of(tokens, lengths, tokens[..., 0], share=is_causal / 2), device)
    drawn = torch.randn(3, len(packing.origins), 2, width, generator=torch.Generator().manual_seed(0))
    inputs = drawn.to(device, dtype).requires_grad_()

    def alone(row: int, shared: int, length: int) -> Tensor:
        query, key, value = inputs[:, packing.places[row, :length]].transpose(1, 2)[:, None]
        return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal)[0, :, shared:].transpose(0, 1)

    def with_gradient(output: Tensor) -> Tensor:
        return torch.cat([output[None].detach(), *torch.autograd.grad(output.float().sin().sum(), inputs)]).float()

    try:
        # The hooks hide these tensors from a block that is to be recomputed.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            got = with_gradient(attention(inputs[0], inputs[1], inputs[2], rows_of(packing), is_causal, None))
            want = with_gradient(torch.cat([alone(*run) for run in packing.runs.tolist()]))
    except (ImportError, RuntimeError, TypeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return False
    return bool((got - want).norm() < _TOLERANCE * want.norm())
