"""All that samestep asks of a GPU, in one place.

It goes through `torch.accelerator`, so the tests' stand-in GPU runs the same code as a CUDA card.
"""

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from samestep.compat import of_torch

CPU = torch.device("cpu")

_SUPPORTED = ("cuda", "gpu")  # "gpu" is the stand-in. With any other accelerator, a run takes the CPU


def gpu_count() -> int:
    """Counting takes no memory on them."""
    accelerator = torch.accelerator.current_accelerator()
    return torch.accelerator.device_count() if accelerator is not None and accelerator.type in _SUPPORTED else 0


def gpu(index: int) -> torch.device:
    accelerator = torch.accelerator.current_accelerator()
    assert accelerator is not None
    return torch.device(accelerator.type, index)


def is_gpu(device: torch.device) -> bool:
    return device.type != "cpu"


def name(device: torch.device) -> str:
    return str(_api(device).get_device_name(device)) if is_gpu(device) else "cpu"


def has_bf16(device: torch.device) -> bool:
    """Whether the device has bf16 in hardware. Older cards emulate it, slowly."""
    return is_gpu(device) and _api(device).get_device_capability(device)[0] >= 8


def add_product(total: torch.Tensor, first: torch.Tensor, second: torch.Tensor) -> None:
    """`total` is in fp32. A GPU adds a product in half precision to it without writing that out."""
    if first.dtype == total.dtype:
        total.addmm_(first, second)
    elif is_gpu(total.device) and (first.dtype == torch.float16 or has_bf16(total.device)):
        torch.addmm(total, first, second, out_dtype=total.dtype, out=total)
    else:
        total += first @ second


def backend(device: torch.device) -> str:
    """The backend for collectives on tensors of this device and of the host."""
    return f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}" if is_gpu(device) else "gloo"


def prefer_expandable_segments() -> None:
    """Micro-batches change shape with every step, which fragments the allocator's fixed segments.

    PyTorch reads this when CUDA starts. The user's own allocator settings win.
    """
    if "PYTORCH_ALLOC_CONF" not in os.environ and os.name != "nt":
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


@contextlib.contextmanager
def using(device: torch.device, *, tf32: bool) -> Iterator[None]:
    """Select the device and its kernels. PyTorch's choice of kernels is restored afterwards."""
    if not is_gpu(device):
        yield
        return
    _api(device).set_device(device)
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    before = cuda.matmul.fp32_precision == "tf32", cudnn.conv.fp32_precision == "tf32", cuda.cudnn_sdp_enabled()  # type: ignore[attr-defined]
    # cuDNN's attention takes up to a second to plan for each new shape, and most steps bring a new one.
    _choose_kernels(tf32_products=tf32, tf32_convolutions=tf32, cudnn_attention=False)
    try:
        yield
    finally:
        _choose_kernels(*before)


def _choose_kernels(tf32_products: bool, tf32_convolutions: bool, cudnn_attention: bool) -> None:
    # Setting `fp32_precision` instead would make libraries that read `allow_tf32` raise an error.
    torch.backends.cuda.matmul.allow_tf32 = tf32_products
    torch.backends.cudnn.allow_tf32 = tf32_convolutions
    torch.backends.cuda.enable_cudnn_sdp(cudnn_attention)


@contextlib.contextmanager
def exact_arithmetic() -> Iterator[None]:
    """No TF32, and no cuDNN, whose recurrent layers have no backward pass in eval mode."""
    backends = torch.backends
    before = backends.cuda.matmul.fp32_precision == "tf32", backends.cudnn.enabled
    backends.cuda.matmul.allow_tf32 = backends.cudnn.enabled = False
    try:
        yield
    finally:
        backends.cuda.matmul.allow_tf32, backends.cudnn.enabled = before


@contextlib.contextmanager
def seeded(device: torch.device, value: int) -> Iterator[None]:
    """The device's generator, which goes on afterwards as it would have."""
    if not is_gpu(device):
        yield
        return
    before = _api(device).get_rng_state(device)
    _api(device).manual_seed(value)
    try:
        yield
    finally:
        _api(device).set_rng_state(before, device)


def random_state(device: torch.device) -> bytes:
    """The state of a GPU's own generator."""
    return bytes(_api(device).get_rng_state(device).numpy().tobytes()) if is_gpu(device) else b""


def sent(values: Any, device: torch.device) -> torch.Tensor:
    """An array on the device, without a wait for it."""
    tensor = torch.from_numpy(values)
    return (tensor.pin_memory() if is_gpu(device) else tensor).to(device, non_blocking=True)


@contextlib.contextmanager
def beside(device: torch.device) -> Iterator[Any]:
    """Queue copies on a second stream. They begin after the work so far, and later work does not wait for them."""
    (stream := _second_stream(device)).wait_stream(_api(device).current_stream(device))
    with _api(device).stream(stream):
        yield stream


@functools.cache
def _second_stream(device: torch.device) -> Any:
    return _api(device).Stream(device)


def wait_for(device: torch.device, event: Any) -> None:
    """The device's later work waits for the event, if there is one. The host does not."""
    if event is not None:
        _api(device).current_stream(device).wait_event(event)


def fused(function: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Element-wise work as one kernel, on a GPU for which torch can compile it."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=True))

    def call(first: torch.Tensor, *others: Any) -> torch.Tensor:
        if not _fuses(first.device):
            return function(first, *others)
        # Each number of dimensions and each dtype takes a graph.
        with of_torch.with_graphs(64), of_torch.with_independent_sizes():
            return compiled()(first, *others)

    return call


def _fuses(device: torch.device) -> bool:
    return device.type == "cuda" and compiles(device)


@functools.cache
def compiles(device: torch.device) -> bool:
    """That takes a C compiler and, for a GPU, Triton and a card that is not too old. Only trying tells."""
    try:
        with torch.compiler.set_stance("default"):
            torch.compile(lambda values: values * 2 + 1)(torch.ones(2, device=device))
    except Exception:
        return False
    return True


def allocated_bytes(device: torch.device) -> int:
    return int(_api(device).memory_allocated(device))


def peak_bytes(device: torch.device) -> int:
    return int(_api(device).max_memory_allocated(device))


def reset_peak(device: torch.device) -> None:
    _api(device).reset_peak_memory_stats(device)


def total_bytes(device: torch.device) -> int:
    return int(_api(device).get_device_properties(device).total_memory)


def available_bytes(device: torch.device) -> int:
    """What is free, and what this process's allocator holds already."""
    return int(_api(device).mem_get_info(device)[0] + _api(device).memory_reserved(device))


def limit_memory(device: torch.device, limit: int) -> None:
    """Make the allocator raise an out-of-memory error beyond `limit` bytes."""
    _api(device).set_per_process_memory_fraction(min(max(limit, 0) / total_bytes(device), 1.0), device)


class Moment:
    """A point in the device's own time. The host runs ahead of a GPU, so there its clock would be wrong."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.perf_counter()
        self._event = _api(device).Event(enable_timing=True) if is_gpu(device) else None
        if self._event is not None:
            self._event.record()

    def seconds_until(self, later: "Moment") -> float:
        if self._event is None or later._event is None:
            return later._time - self._time
        later._event.synchronize()
        return float(self._event.elapsed_time(later._event)) / 1000


def _api(device: torch.device) -> Any:
    return torch.get_device_module(device)
