"""Mixed precision. Weights, gradients and optimizer state are always fp32."""

from dataclasses import dataclass

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def choose_precision(asked: str, device: str) -> str:
    if asked != "auto":
        return asked
    if device == "cpu":
        return "fp32"
    # Without a GPU this is a plan for another machine, and both kinds take the same memory.
    native = not torch.cuda.is_available() or torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if native else "fp16"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # The cache would hold a second copy of all weights, and sharded weights change under it.
    dtype = None if precision == "fp32" else DTYPES[precision]
    return torch.autocast(device.type, dtype, enabled=dtype is not None, cache_enabled=False)


@dataclass
class LossScale:
    """Keeps small fp16 gradients from rounding to zero.

    torch's GradScaler would cost a second read from the device each step, to learn what the
    gradient norm has told us already.
    """

    value: float = 2.0**16
    good_steps: int = 0
    interval: int = 2000

    def update(self, finite: bool) -> None:
        self.good_steps = self.good_steps + 1 if finite else 0
        if not finite:
            self.value = max(self.value / 2, 1.0)
        elif self.good_steps >= self.interval:
            self.value, self.good_steps = self.value * 2, 0
