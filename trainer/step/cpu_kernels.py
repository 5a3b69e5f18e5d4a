"""Faster CPU kernels for matrix products, dropout masks and attention.

They replace PyTorch's in its dispatcher, so they serve forward, backward and recomputation alike,
and a model does not have to know.
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samestep.trainer.step.cpu_attention import attention, fast_bits

_WORTH_IT = 2**21  # multiply-adds; below this, calling oneDNN costs more than it saves
_BLOCK = 2**16  # random numbers at a time, so that they stay in the cache


@contextlib.contextmanager
def fast_cpu_kernels() -> Iterator[None]:
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl("bernoulli_.float", _bernoulli, "CPU")
        library.impl("scaled_dot_product_attention", attention, "AutogradCPU")
        if _blas_is_held_back():
            library.impl("mm", _mm, "CPU")
            library.impl("addmm", _addmm, "CPU")
    try:
        yield
    finally:
        library._destroy()


@functools.cache
def _blas_is_held_back() -> bool:
    """MKL leaves AMD's AVX-512 unused, and oneDNN does not.

    Decided by the processor and never by a timing, so that runs repeat bit for bit.
    """
    info = Path("/proc/cpuinfo")
    amd = info.exists() and "AuthenticAMD" in info.read_text()
    available = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return amd and available and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _suits(a: Tensor, b: Tensor) -> bool:
    plain = a.dtype == b.dtype == torch.float32 and a.ndim == b.ndim == 2 and a.shape[1] == b.shape[0]
    return plain and a.numel() * b.shape[1] >= _WORTH_IT


def _product(a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN has fast kernels for a matrix and for its transpose, but not for other strides.
    weight = b.T if b.is_contiguous() else b.T.contiguous()
    return torch.ops.mkldnn._linear_pointwise(a, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def _mm(a: Tensor, b: Tensor) -> Tensor:
    return _product(a, b, None) if _suits(a, b) else torch.mm(a, b, out=a.new_empty(0))


def _addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if beta == alpha == 1 and _suits(a, b) and bias.shape == b.shape[1:] and bias.dtype == a.dtype:
        return _product(a, b, bias.contiguous())
    return torch.addmm(bias, a, b, beta=beta, alpha=alpha, out=a.new_empty(0))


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
