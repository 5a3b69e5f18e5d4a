"""Dropout that keeps no mask: the backward pass multiplies the two factors again."""

from typing import Any

import torch
from torch import Tensor

from samestep.compat.of_torch import is_transformed
from samestep.trainer.step import devices
from samestep.trainer.step.interception import unintercepted
from samestep.trainer.step.randomness.keys import Factors, threshold


def dropout(states: Tensor, factors: Factors, rate: float) -> Tensor:
    if is_transformed():
        return states * kept(factors, rate, states.dtype) / (1 - rate)
    return _Dropout.apply(states, factors, rate)  # type: ignore[no-any-return, no-untyped-call]


def kept(factors: Factors, rate: float, dtype: torch.dtype) -> Tensor:
    """Ones and zeros."""
    return (factors.lines * factors.columns).ge_(threshold(rate)).to(dtype)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, factors: Factors, rate: float) -> Tensor:
        ctx.factors, ctx.rate = factors, rate
        return masked(states, *factors, threshold(rate), 1 / (1 - rate))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with unintercepted():
            return dropout(gradient, ctx.factors, ctx.rate), None, None


@devices.fused
def masked(states: Tensor, lines: Tensor, columns: Tensor, least: int, scale: float) -> Tensor:
    mask = (lines * columns).ge_(least).to(states.dtype)
    product = mask.mul_(states) if mask.shape == states.shape and states.is_contiguous() else states * mask
    return product if scale == 1 else product.mul_(scale)
