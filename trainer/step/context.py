"""Context parallelism: the ranks of a group each take a slice of one packed pass's tokens.

Around attention they trade tokens for heads, as in DeepSpeed's Ulysses, so that attention itself sees whole rows. Each
rank's backward pass gives the gradient through its own tokens, and the step adds those up like any others.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from samestep.compat.of_torch import is_fake
from samestep.data.packing import Slice
from samestep.trainer.step.grouped_heads import for_each_head
from samestep.trainer.step.precision import product_dtype
from samestep.trainer.step.rendezvous import TIMEOUT


@functools.cache
def group_of(size: int) -> Any:
    """This rank's group of consecutive ranks. All ranks make their first call together."""
    return dist.new_subgroups(size, timeout=TIMEOUT)[0]


def summed(values: Tensor, own: Slice) -> Tensor:
    """The sum over the group. All its ranks go on to the same loss, so each takes that gradient for its own part."""
    total = values.detach().clone()
    if not is_fake(total):
        dist.all_reduce(total, group=group_of(own.count))
    return total + (values - values.detach())


class Heads(NamedTuple):
    """Each is all tokens x this rank's heads x width."""

    query: Tensor
    key: Tensor
    value: Tensor


def by_heads(query: Tensor, key: Tensor, value: Tensor, own: Slice, tokens: int) -> Heads:
    """From this rank's tokens x all heads x width. `tokens` is the pass's number of them.

    Shared keys are repeated only as far as the ranks need, and heads of zeros make up a number that they do not divide.
    """
    heads, shared = query.shape[1], key.shape[1]
    wanted = math.lcm(shared, own.count)
    if (wanted := wanted if heads % wanted == 0 else heads) > shared:
        key, value = (for_each_head(states, wanted) for states in (key, value))

    def traded(states: Tensor) -> Tensor:
        states = states.to(product_dtype(states))
        states = F.pad(states, (0, 0, 0, missing)) if (missing := -states.shape[1] % own.count) else states
        return _exchanged(states.unflatten(1, (own.count, -1)).transpose(0, 1)).flatten(0, 1)[:tokens]

    return Heads(traded(query), traded(key), traded(value))


def by_tokens(output: Tensor, own: Slice, heads: int) -> Tensor:
    """The way back, for attention's output."""
    output = F.pad(output, (0, 0, 0, 0, 0, missing)) if (missing := -len(output) % own.count) else output
    return _exchanged(output.unflatten(0, (own.count, -1))).transpose(0, 1).flatten(1, 2)[:, :heads]


def _exchanged(parts: Tensor) -> Tensor:
    """Part i goes to the group's rank i, and what that sends takes its place."""
    return _Exchange.apply(parts)  # type: ignore[no-any-return, no-untyped-call]


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, parts: Tensor) -> Tensor:
        received = torch.empty_like(parts := parts.contiguous())
        if not is_fake(parts):
            dist.all_to_all_single(received, parts, group=group_of(len(parts)))
        return received

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> Tensor:
        return _exchanged(gradient)
