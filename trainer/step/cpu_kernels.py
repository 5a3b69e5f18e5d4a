"""Faster CPU kernels for dropout masks and attention.

They replace PyTorch's in its dispatcher, so they serve forward, backward and recomputation alike,
and a model does not have to know.
"""

import contextlib
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from samestep.trainer.step.cpu_attention import attention, fast_bits

_BLOCK = 2**16  # random numbers at a time, so that they stay in the cache


@contextlib.contextmanager
def fast_cpu_kernels() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("bernoulli_.float", _bernoulli, "CPU")
        library.impl("scaled_dot_product_attention", attention, "AutogradCPU")
    try:
        yield
    finally:
        library._destroy()


def _bernoulli(mask: Tensor, p: float = 0.5, *, generator: torch.Generator | None = None) -> Tensor:
    if not 0 <= p <= 1:
        raise RuntimeError(f"bernoulli_ expects p to be in [0, 1], but got p={p}")
    source = fast_bits(generator)
    keep = np.empty(mask.numel(), dtype=np.bool_)
    for start in range(0, len(keep), _BLOCK):
        block = keep[start : start + _BLOCK]
        drawn = source.random_raw((len(block) + 1) // 2).view(np.uint32)[: len(block)]
        np.less(drawn, round(p * 2**32), out=block)
    return mask.copy_(torch.from_numpy(keep.view(np.uint8)).view(mask.shape))
