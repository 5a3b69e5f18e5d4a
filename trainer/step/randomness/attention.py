"""Attention with keyed dropout. Fused kernels take no key for each row, so this one computes the probabilities itself.

It takes a tile of the scores at a time: on a CPU as many as stay in the cache, and on a GPU enough to keep it busy.
Only a CPU keeps the probabilities, and only of short rows. Elsewhere the backward pass computes them again.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.compat.of_torch import is_fake, is_transformed
from samestep.trainer.step import devices
from samestep.trainer.step.interception import unintercepted
from samestep.trainer.step.precision import product_dtype
from samestep.trainer.step.randomness.keys import Factors, dropout, masked, threshold

_CPU_TILE, _GPU_TILE = 2**17, 2**24  # scores at a time
_LEAST_QUERIES = 128  # in a tile. Fewer would make its products thin
_MOST_KEPT = 512**2  # scores of one head

Tile = tuple[slice, slice, slice]  # rows, heads and queries


class Dropping(NamedTuple):
    factors: Factors
    rate: float
    on_gpu: bool


def attention(
    dropping: Dropping,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
) -> Tensor:
    """What `scaled_dot_product_attention` computes.

    The factors are for scores in the shape that `scores_shape` gives.
    """
    device, shape = query.device.type, scores_shape(query, key)
    dtype = product_dtype(query)

    def in_4d(tensor: Tensor, leading: torch.Size = shape[:-2]) -> Tensor:
        if tensor.ndim == 4 and tensor.shape[:2] == leading:
            return tensor
        whole = tensor.expand(*leading, *tensor.shape[-2:])
        return whole[(None,) * (4 - whole.ndim)].flatten(0, -4)

    def for_each_head(states: Tensor) -> Tensor:
        if states.ndim > 2 and 1 < states.shape[-3] < shape[-3]:  # several heads of queries share it
            states = states.repeat_interleave(shape[-3] // states.shape[-3], dim=-3)
        return in_4d(states.to(dtype))

    if attn_mask is not None:
        attn_mask = attn_mask[(None,) * (4 - attn_mask.ndim)] if len(shape) <= 4 else in_4d(attn_mask)
    factors = Factors(in_4d(dropping.factors.lines), dropping.factors.columns)
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    with torch.autocast(device, enabled=False):
        inputs = for_each_head(query * scale), for_each_head(key), for_each_head(value), attn_mask
        attend: Callable[..., Tensor] = _at_once if is_transformed() else _Attention.apply
        output = attend(*inputs, is_causal, dropping._replace(factors=factors))
    if attn_mask is not None:  # as in torch, a query that sees no key gives zeros
        best = attn_mask.detach().amax(dim=-1, keepdim=True)
        output = output * (best if best.dtype == torch.bool else best > -math.inf)
    return output.reshape(*shape[:-1], value.shape[-1])


def scores_shape(query: Tensor, key: Tensor) -> torch.Size:
    return torch.Size([*np.broadcast_shapes(query.shape[:-3], key.shape[:-3]), *query.shape[-3:-1], key.shape[-2]])


def _at_once(*given: Any) -> Tensor:
    """Attention in plain operators, which keep all scores."""
    query, key, value, mask, is_causal, dropping = given
    scores = query @ key.mT
    if is_causal:
        mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    probabilities = scores.clamp(min=torch.finfo(scores.dtype).min).softmax(dim=-1).to(value.dtype)
    return dropout(probabilities, dropping.factors, dropping.rate) @ value  # type: ignore[no-any-return]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, dropping: Dropping
    ) -> Tensor:
        rows, heads, length, _ = query.shape
        output = query.new_empty(rows, length, heads, value.shape[3]).transpose(1, 2)
        keeps = not dropping.on_gpu and length * key.shape[2] <= _MOST_KEPT and any(ctx.needs_input_grad)
        kept = []
        for tile in _tiles(query, key, dropping):
            probabilities = _probabilities_of(tile, query, key, mask, is_causal)
            kept += [probabilities] * keeps
            output[tile] = _dropped(tile, probabilities, dropping) @ value[tile[:2]]
        if keeps and is_fake(query):  # for the tiles that a memory trace has left out
            kept.append(query.new_empty(rows * heads * length * key.shape[2] - kept[0].numel()))
        ctx.save_for_backward(query, key, value, mask, output.div_(1 - dropping.rate), *kept)
        ctx.is_causal, ctx.dropping = is_causal, dropping
        return output

    @staticmethod
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # which may run the block again, and so has to be intercepted
        if torch.is_grad_enabled():  # the gradient is to be differentiated in turn, as for a penalty
            inputs = [each for each, is_needed in zip(saved[:4], ctx.needs_input_grad, strict=False) if is_needed]
            output = _at_once(*saved[:4], ctx.is_causal, ctx.dropping)
            found = iter(torch.autograd.grad(output, inputs, d_output, create_graph=True))
            return tuple(next(found) if is_needed else None for is_needed in ctx.needs_input_grad)
        with unintercepted():
            return *_gradients(ctx, d_output, *saved), None, None


def _gradients(ctx: Any, d_output: Tensor, *saved: Any) -> tuple[Tensor | None, ...]:
    query, key, value, mask, output, *kept = saved
    wide = torch.promote_types(query.dtype, torch.float32)
    d_query, d_key, d_value = torch.empty_like(query), *(torch.empty_like(each, dtype=wide) for each in (key, value))
    d_mask = torch.zeros_like(mask, dtype=wide) if ctx.needs_input_grad[3] else None
    means, d_output = (d_output * output).sum(dim=-1, keepdim=True, dtype=wide), d_output / (1 - ctx.dropping.rate)
    for at, tile in enumerate(_tiles(query, key, ctx.dropping)):
        probabilities = kept[at] if kept else _probabilities_of(tile, query, key, mask, ctx.is_causal)
        heads, dropped = tile[:2], _dropped(tile, probabilities, ctx.dropping)
        add = Tensor.add_ if tile[2].start else Tensor.copy_
        add(d_value[heads], dropped.mT @ d_output[tile])
        d_scores = _d_scores(d_output[tile] @ value[heads].mT, dropped, probabilities, means[tile])
        d_query[tile] = d_scores @ key[heads]
        add(d_key[heads], d_scores.mT @ query[tile])
        if d_mask is not None:
            (part := _part(d_mask, tile)).add_(d_scores.sum_to_size(part.shape))
    return d_query, d_key, d_value, d_mask


def _tiles(query: Tensor, key: Tensor, dropping: Dropping) -> Iterator[Tile]:
    (rows, heads, length, _), width = query.shape, key.shape[2]
    room = _GPU_TILE if dropping.on_gpu else _CPU_TILE
    queries = min(max(room // width, _LEAST_QUERIES), length)
    some_heads = max(room // (queries * width), 1)
    steps = max(some_heads // heads, 1), some_heads, queries
    starts = itertools.product(*map(range, (0, 0, 0), (rows, heads, length), steps))
    for row, head, first in itertools.islice(starts, 1 if is_fake(query) else None):  # a memory trace needs only one
        yield slice(row, row + steps[0]), slice(head, head + steps[1]), slice(first, first + steps[2])


def _part(tensor: Tensor, tile: Tile) -> Tensor:
    """The part of a tensor that broadcasts over the scores."""
    return tensor[tuple(part if size > 1 else slice(None) for part, size in zip(tile, tensor.shape, strict=False))]


def _probabilities_of(tile: Tile, query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    scores = query[tile] @ key[tile[:2]].mT
    if is_causal:
        scores += scores.new_full(scores.shape[2:], -math.inf).triu_(tile[2].start + 1)
    return scores.softmax(dim=-1) if mask is None else _masked_softmax(scores, _part(mask, tile))


@devices.fused
def _masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    scores = scores.add_(torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    return scores.clamp_(min=torch.finfo(scores.dtype).min).softmax(dim=-1)


def _dropped(tile: Tile, probabilities: Tensor, dropping: Dropping) -> Tensor:
    lines, columns = dropping.factors
    return masked(probabilities, _part(lines, tile), columns, threshold(dropping.rate), 1.0)


@devices.fused
def _d_scores(d_dropped: Tensor, dropped: Tensor, probabilities: Tensor, means: Tensor) -> Tensor:
    return d_dropped.mul_(dropped).addcmul_(probabilities, means, value=-1)
