"""Mixed precision. Trained weights, their gradients and the optimizer's state are always fp32."""

from dataclasses import dataclass

import torch

from samestep.trainer.step.mesh import Mesh

#: The dtype that each kind of mixed precision computes in.
MIXED = {"bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: str, mesh: Mesh, overflows_fp16: bool) -> str:
    if asked != "auto":
        return asked
    if not mesh.on_gpu:
        return "fp32"
    return "bf16" if mesh.bf16 else "fp32" if overflows_fp16 else "fp16"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # The cache would hold a second copy of all weights, and sharded weights change under it.
    return torch.autocast(device.type, MIXED.get(precision), enabled=precision in MIXED, cache_enabled=False)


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
