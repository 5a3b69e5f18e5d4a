"""This rank's place among the others, and the few ways in which they talk."""

import contextlib
import functools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from samestep.configs.errors import Refusal, Stopped
from samestep.configs.layout import Layout, Place, slurm_gpus
from samestep.configs.schema import Config

T = TypeVar("T")

# A rank may wait long for a healthy one, as during a download. Telling that from a hang is watch.py's job.
_PATIENCE = timedelta(days=7)


@dataclass
class Status:
    """What this rank is doing, for the thread that watches for hangs."""

    phase: str = "starting"
    step: int = 0
    marks: int = 0
    patient: bool = True  # this phase may take any time

    def mark(self, phase: str, *, patient: bool = False) -> None:
        self.phase, self.patient, self.marks = phase, patient, self.marks + 1


@dataclass(frozen=True)
class World:
    rank: int
    local_rank: int
    layout: Layout
    device: torch.device
    host: Any = None  # a gloo group for Python objects, which never touches a GPU
    background: Any = None  # the checkpoint thread's own group: sharing one with training deadlocks
    status: Status = field(default_factory=Status)

    @property
    def size(self) -> int:
        return self.layout.ranks

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Every rank's `value`, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=group or self.host)
        return values

    def leaders(self, value: T) -> T:
        """Rank 0's `value`, on every rank. Like `gather`, it waits for all."""
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]

    def barrier(self) -> None:
        if self.size > 1:
            dist.barrier(group=self.host)

    def stack(self, vector: torch.Tensor) -> torch.Tensor:
        """Every rank's `vector` as the rows of a CPU tensor: one collective and one read from the device."""
        if self.size == 1:
            return vector[None].cpu()
        rows = vector.new_empty(self.size, len(vector))
        dist.all_gather(list(rows), vector)
        return rows.cpu()


def choose_device(config: Config, per_node: int) -> str:
    """ "cuda" or "cpu". Counting GPUs takes no memory on them."""
    if config.device == "cpu":
        return "cpu"
    found = torch.cuda.device_count()
    if not found and slurm_gpus():
        raise Refusal(
            f"SLURM gave this job {slurm_gpus()} GPUs, but PyTorch {torch.__version__} sees none. "
            "Load the CUDA driver in slurm.setup, install a CUDA build of PyTorch, or set device=cpu."
        )
    if not found and config.device == "cuda":
        raise Refusal(f"device is cuda, but PyTorch {torch.__version__} sees no GPU. Use --cpu to run without.")
    if 0 < found < per_node:
        raise Refusal(f"{per_node} GPUs were asked for, but this machine has {found}. Use --gpus {found}, or --cpu.")
    return "cuda" if found else "cpu"


@contextlib.contextmanager
def join(config: Config, place: Place) -> Iterator[World]:
    """Meet the other ranks. No GPU is touched yet."""
    needed, index = (1, 0) if place.sees_own_gpu_only else (place.per_node, place.local_rank)
    layout = Layout(choose_device(config, needed), place.ranks, place.per_node, place.origin)
    device = torch.device("cuda", index) if layout.device == "cuda" else torch.device("cpu")
    if place.ranks == 1:
        yield World(0, 0, layout, device)
        return
    host, background = _groups(place, layout.device)
    # The first rank to exit may get the others killed. After an error, though, they may never get here.
    try:
        yield World(place.rank, place.local_rank, layout, device, host, background)
    except Stopped:
        dist.barrier(group=host)
        raise
    dist.barrier(group=host)


@functools.cache
def _groups(place: Place, device: str) -> tuple[Any, Any]:
    """Made once for a process, so that a script can train and then evaluate."""
    if not dist.is_initialized():
        if place.ranks == place.per_node and os.path.exists("/sys/class/net/lo"):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, rank=place.rank, world_size=place.ranks, timeout=_PATIENCE)
    return dist.new_group(backend="gloo", timeout=_PATIENCE), dist.new_group(backend="gloo", timeout=_PATIENCE)
