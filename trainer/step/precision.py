"""Mixed precision. Trained weights, their gradients and the optimizer's state are always fp32."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass

import torch

from samestep.trainer.step.mesh import Mesh

#: The dtype that each kind of mixed precision computes in.
MIXED = {"bf16": torch.bfloat16, "fp16": torch.float16}

#: What the loss of the running forward pass will be multiplied by. A loss that takes a part of its gradient
#: early, in fp16, has to apply this factor first, or small values would round to zero.
loss_factor = ContextVar("loss_factor", default=1.0)


def choose_precision(asked: str, mesh: Mesh) -> str:
    if asked != "auto":
        return asked
    if not mesh.on_gpu:
        return "fp32"
    return "bf16" if mesh.bf16 else "fp16"


@contextlib.contextmanager
def autocast(device: torch.device, precision: str, factor: float = 1.0) -> Iterator[None]:
    """For a forward pass whose loss will be multiplied by `factor`."""
    before = loss_factor.set(factor if precision == "fp16" and factor else 1.0)
    try:
        # The cache would hold a second copy of all weights, and sharded weights change under it.
        with torch.autocast(device.type, MIXED.get(precision), enabled=precision in MIXED, cache_enabled=False):
            yield
    finally:
        loss_factor.reset(before)


@dataclass
class LossScale:
    """Keeps small fp16 gradients from rounding to zero.

    torch's GradScaler would cost a second read from the device each step, to learn what the
    gradient norm has told us already.
    """

    value: float = 2.0**16
    good_steps: int = 0
    interval: int = 2000

    def succeeded(self, value: float) -> None:
        """A step was finite at `value`, which is lower than the present one if that overflowed."""
        self.value, self.good_steps = value, self.good_steps + 1 if value == self.value else 1
        if self.good_steps >= self.interval:
            self.value, self.good_steps = value * 2, 0
