"""AdamW with its moments in 8 bits (Dettmers et al., 2022), on bitsandbytes' kernel.

Each block of 256 values has a scale of its own. Rows are padded so that no block spans two of them. Sharded ranks hold
whole rows, so the update does not depend on the sharding.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.trainer.memory.estimate import BLOCK, blocks_in_row
from samestep.trainer.models import nf4
from samestep.trainer.step.parallel import local, with_rows_of

_AT_ONCE = 2**22  # values


class AdamW8bit(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], betas: Sequence[float], eps: float) -> None:
        super().__init__(groups, {"lr": 0.0, "betas": tuple(betas), "eps": eps, "weight_decay": 0.0})
        self._kernels = nf4.library()
        for group in self.param_groups:  # now, so that a checkpoint finds how its tensors are to be sharded
            self.state |= {parameter: _new_state(parameter.detach()) for parameter in group["params"]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch would cast the moments to the parameters' dtype."""
        super().load_state_dict(state_dict | {"state": {}})
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        self.state |= {parameter: state_dict["state"][at] for at, parameter in enumerate(parameters)}

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
                (state := self.state[parameter])["step"] += 1
                tensors = [
                    local(each) for each in (parameter, parameter.grad, *map(state.get, _MOMENTS)) if each is not None
                ]
                if tensors[0].numel():
                    update = self._in_8_bits if "scales" in state else _in_fp32
                    update(group, state["step"], *tensors)

    def _in_8_bits(self, group: dict[str, Any], step: int, *tensors: Tensor) -> None:
        parameter, _, padded, *_ = tensors
        width, codes = parameter[0].numel(), _codes(parameter.device)
        missing, rows = padded.shape[1] - width, max(_AT_ONCE // width, 1)
        for held, gradient, first, second, scales, square_scales in zip(
            *(it.split(rows) for it in tensors), strict=True
        ):
            is_in_place = not missing and held.is_contiguous()
            weights = held if is_in_place else F.pad(held.flatten(1), (0, missing)).contiguous()
            gradient = F.pad(gradient.flatten(1), (0, missing)) if missing else gradient
            flat = (each.contiguous().view(-1) for each in (gradient, weights, first, second))
            rates = *group["betas"], 0.0, 0.0, group["eps"], step, group["lr"]
            self._kernels.optimizer_update_8bit_blockwise(
                "adam", *flat, *rates, *codes, scales.view(-1), square_scales.view(-1), group["weight_decay"]
            )
            if not is_in_place:
                held.copy_(weights[:, :width].reshape(held.shape))


_MOMENTS = "exp_avg", "exp_avg_sq", "scales", "square_scales"


def _new_state(parameter: Tensor) -> dict[str, Any]:
    if not (blocks := blocks_in_row(parameter.shape)):
        return {"step": 0} | {name: torch.zeros_like(parameter) for name in _MOMENTS[:2]}
    moments = {name: with_rows_of(parameter, blocks * BLOCK, torch.uint8) for name in _MOMENTS[:2]}
    return {"step": 0} | moments | {name: with_rows_of(parameter, blocks, torch.float32) for name in _MOMENTS[2:]}


def _in_fp32(
    group: dict[str, Any], step: int, weights: Tensor, gradient: Tensor, first: Tensor, second: Tensor
) -> None:
    (beta1, beta2), rate = group["betas"], group["lr"]
    first.lerp_(gradient, 1 - beta1)
    second.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
    divisor = (second / (1 - beta2**step)).sqrt_().add_(group["eps"])
    weights.mul_(1 - rate * group["weight_decay"]).addcdiv_(first, divisor, value=-rate / (1 - beta1**step))


@functools.cache
def _codes(device: torch.device) -> list[Tensor]:
    """What the 256 numbers stand for: in the first moment, and in the second."""
    return [nf4.library().create_dynamic_map(signed=signed).to(device) for signed in (True, False)]
