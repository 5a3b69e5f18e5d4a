"""This rank's place among the others, and the few ways in which they talk."""

import contextlib
import socket
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from samestep.configs.errors import Refusal, Stopped
from samestep.configs.layout import Layout, Place, slurm_gpus
from samestep.configs.schema import Config
from samestep.trainer import devices
from samestep.trainer.rendezvous import process_groups

T = TypeVar("T")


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


ALONE = World(0, 0, Layout("cpu", 1, 1), devices.CPU)


def choose_device(config: Config, per_node: int) -> str:
    """Either "cuda" or "cpu"."""
    if config.device == "cpu":
        return "cpu"
    found = devices.gpu_count()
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
    """Meet the other ranks. No GPU memory is taken yet."""
    needed, index = (1, 0) if place.sees_own_gpu_only else (place.per_node, place.local_rank)
    layout = Layout(choose_device(config, needed), place.ranks, place.per_node, place.origin)
    device = devices.gpu(index) if layout.device == "cuda" else devices.CPU
    if devices.is_gpu(device):
        devices.prefer_expandable_segments()
    groups = process_groups(place, devices.backend(device)) if place.ranks > 1 else ()
    world = _agree_on_hardware(World(place.rank, place.local_rank, layout, device, *groups))
    # The first rank to exit may get the others killed. After an error, though, they may never get here.
    try:
        yield world
    except Stopped:
        world.barrier()
        raise
    world.barrier()


def _agree_on_hardware(world: World) -> World:
    """What `auto` resolves to has to be the same on every rank, whatever cards they have."""
    own = world.layout.device, devices.has_bf16(world.device), socket.gethostname()
    kinds, bf16, hosts = zip(*world.gather(own), strict=True)
    if len(set(kinds)) > 1:
        rank = kinds.index("cpu")
        raise Refusal(
            f"Rank {rank} on {hosts[rank]} sees no GPU, but rank {kinds.index('cuda')} does. "
            "Check that node's driver and CUDA_VISIBLE_DEVICES, or use --cpu on all nodes."
        )
    return replace(world, layout=replace(world.layout, bf16=all(bf16)))
