"""Attention with dropout on the CPU.

PyTorch's fused CPU kernel has no dropout, and its fallback makes a dozen passes over matrices of
length x length for all heads at once. This one takes a few heads at a time, so that they stay in the
cache, and keeps a single matrix for backward: the probabilities, negated where they were dropped.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.overrides import wrap_torch_function

_TILE = 2**17  # scores at a time


@wrap_torch_function(lambda query, *_, **__: (query,))  # so that a memory trace for a GPU can replace it
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention`, which it calls for all that is unusual."""
    usual = query.ndim == 4 and query.dtype == torch.float32 and query.shape[:2] == key.shape[:2] == value.shape[:2]
    usual = usual and 0 < dropout_p < 1 and query.numel() * key.numel() > 0 and not torch.is_autocast_enabled("cpu")
    if usual and not (is_causal and attn_mask is not None):
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril() if is_causal else attn_mask
        bias = torch.where(mask, 0.0, -math.inf) if mask is not None and mask.dtype == torch.bool else mask
        if bias is None or is_fake(bias) or bias.amax(dim=-1).isfinite().all():  # every query sees some key
            scaled = query * (query.shape[-1] ** -0.5 if scale is None else scale)
            return _Attention.apply(scaled, key, value, bias, dropout_p)  # type: ignore[no-any-return, no-untyped-call]
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def fast_bits() -> np.random.BitGenerator:
    """numpy's fastest generator, seeded by torch's own."""
    return np.random.SFC64(int(torch.randint(2**62, ())))


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, rate: float) -> Tensor:
        rows, heads, length, _ = query.shape
        signed = query.new_empty(rows, heads, length, key.shape[2])
        output = query.new_empty(rows, length, heads, value.shape[3]).transpose(1, 2)
        bits: Any = None if is_fake(query) else fast_bits()
        for tile in _tiles(signed):
            scores = query[tile] @ key[tile].mT
            if bias is not None:
                scores += bias.expand_as(signed)[tile]
            torch.copysign(scores.softmax(dim=-1), _signs(bits, scores.shape, rate), out=signed[tile])
            output[tile] = torch.clamp(signed[tile], min=0, out=scores) @ value[tile]
        ctx.save_for_backward(query, key, value, signed, output.div_(1 - rate))
        ctx.rate, ctx.bias_shape = rate, bias.shape if ctx.needs_input_grad[3] and bias is not None else None
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, signed, output = ctx.saved_tensors
        d_query, d_key, d_value = map(torch.empty_like, (query, key, value))
        d_bias = torch.empty_like(signed) if ctx.bias_shape else None
        means, d_output = (d_output * output).sum(dim=-1, keepdim=True), d_output / (1 - ctx.rate)
        for tile in _tiles(signed):
            kept = signed[tile].clamp(min=0)
            d_value[tile] = kept.mT @ d_output[tile]
            d_scores = (d_output[tile] @ value[tile].mT).mul_(kept)
            d_scores.addcmul_(torch.abs(signed[tile], out=kept), means[tile], value=-1)
            d_query[tile], d_key[tile] = d_scores @ key[tile], d_scores.mT @ query[tile]
            if d_bias is not None:
                d_bias[tile] = d_scores
        return d_query, d_key, d_value, None if d_bias is None else d_bias.sum_to_size(ctx.bias_shape), None


def _tiles(scores: Tensor) -> Iterator[tuple[slice, slice]]:
    """Rows and heads. A memory trace has no values to compute."""
    rows, heads, length, width = scores.shape
    count = max(_TILE // (length * width), 1)
    for row, head in itertools.product(range(0, rows, step := max(count // heads, 1)), range(0, heads, count)):
        if not is_fake(scores):
            yield slice(row, row + step), slice(head, head + count)


def _signs(bits: np.random.BitGenerator, shape: torch.Size, rate: float) -> Tensor:
    """Floats of which only the sign means anything. It is negative at `rate`."""
    drawn = bits.random_raw((shape.numel() + 1) // 2).view(np.uint32)[: shape.numel()]
    drawn >>= 1
    drawn -= round(rate * 2**31)  # wraps round, and so sets the top bit
    return torch.from_numpy(drawn.view(np.float32)).view(shape)
