"""How much memory this process uses, and how much it may."""

import contextlib
import ctypes
import functools
import gc
import sys
from pathlib import Path
from typing import Any

import psutil
import torch

from samestep.configs.schema import Memory
from samestep.trainer.memory.estimate import CONTEXT, NCCL
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh

_WORTH_COLLECTING = 2**30  # bytes of the heap


def peak_bytes(device: torch.device) -> int:
    """The most that tensors have taken on a GPU, or on CPU the peak size of the process."""
    if devices.is_gpu(device):
        return devices.peak_bytes(device)
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def heap_bytes() -> int:
    """Host memory in use. glibc's own count leaves out what is freed but not returned, and mapped files."""
    if mallinfo := _mallinfo():
        fields = mallinfo().fields
        return int(fields[4] + fields[7])  # mapped chunks, and used chunks of the heap
    return int(psutil.Process().memory_info().rss)


@functools.cache
def _mallinfo() -> Any:
    class Info(ctypes.Structure):
        _fields_ = (("fields", ctypes.c_size_t * 10),)

    function = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None
    if function:
        function.restype = Info
    return function


def limit_of(asked: Memory, mesh: Mesh, device: torch.device) -> int:
    """The bytes that a rank on `device` may use."""
    if heap_bytes() > _WORTH_COLLECTING or (devices.is_gpu(device) and devices.allocated_bytes(device)):
        gc.collect()  # an earlier run's model
    if not devices.is_gpu(device):
        return asked.limit_bytes or host_room() // mesh.per_node
    # The context and NCCL's buffers exist by now. An estimate has allowances for them, which this cancels.
    # On several nodes NCCL's stays, since sharding within nodes makes further groups.
    free = devices.available_bytes(device) + CONTEXT + (NCCL if 1 < mesh.ranks == mesh.per_node else 0)
    return min(asked.limit_bytes or free, free)


def enforce(asked: Memory, device: torch.device) -> None:
    """Hold a GPU to a stated limit, so that a big card can stand in for a small one."""
    if asked.limit_bytes and devices.is_gpu(device):
        devices.limit_memory(device, asked.limit_bytes - CONTEXT)


def host_room(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """Free host memory, within the limit of this process's cgroup and of every one above it."""
    rooms = [psutil.virtual_memory().available]
    if groups.exists():
        for line in groups.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            base, name = (root / "memory", "memory.limit_in_bytes") if controllers else (root, "memory.max")
            own = Path(path.lstrip("/"))
            if controllers in ("", "memory"):
                for folder in [own, *own.parents]:
                    with contextlib.suppress(OSError, ValueError, StopIteration):  # no such file, or "max"
                        limit = int((base / folder / name).read_text())
                        stats = (line.split() for line in (base / folder / "memory.stat").read_text().splitlines())
                        rooms.append(limit - next(int(value) for key, value in stats if key in ("anon", "total_rss")))
    return int(min(rooms))
