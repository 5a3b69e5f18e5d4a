"""The ranks, this one's place and device, and the few ways in which they talk.

A launcher reads its place before it may import torch, so torch is imported on use.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


@dataclass
class Activity:
    """What this rank is doing, for the thread that watches for hangs."""

    phase: str = "starting"
    step: int = 0
    marks: int = 0
    patient: bool = True  # this phase may take any time

    def mark(self, phase: str, *, patient: bool = False) -> None:
        self.phase, self.patient, self.marks = phase, patient, self.marks + 1


@dataclass(frozen=True)
class Mesh:
    """By default, one rank on the CPU. `rendezvous.join` fills in the device and the process groups."""

    ranks: int = 1
    per_node: int = 1
    rank: int = 0
    local_rank: int = 0
    origin: str = "--gpus"  # where the number of ranks came from, for messages
    sees_own_gpu_only: bool = False
    device_type: str = "cpu"  # or cuda
    bf16: bool = True  # whether every rank's GPU has it. A plan for other GPUs assumes so: fp16 takes the same memory
    host_group: Any = None  # a gloo group for Python objects, which never touches a GPU
    background_group: Any = None  # the checkpoint thread's own: sharing a group with training deadlocks
    activity: Activity = field(default_factory=Activity, compare=False)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def on_gpu(self) -> bool:
        return self.device_type == "cuda"

    @property
    def device(self) -> "torch.device":
        from samestep.trainer.step import devices

        return devices.gpu(0 if self.sees_own_gpu_only else self.local_rank) if self.on_gpu else devices.CPU

    def gather(self, value: T, group: Any = None) -> list[T]:
        """Every rank's `value`, on every rank."""
        import torch.distributed as dist

        values = [value] * self.ranks
        if self.ranks > 1:
            dist.all_gather_object(values, value, group=group or self.host_group)
        return values

    def broadcast(self, value: T) -> T:
        """Rank 0's `value`, on every rank. Like `gather`, it waits for all."""
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]

    def barrier(self) -> None:
        self.gather(None)

    def stack(self, vector: "torch.Tensor") -> "torch.Tensor":
        """Every rank's `vector` as the rows of a CPU tensor: one collective and one read from the device."""
        import torch.distributed as dist

        if self.ranks == 1:
            return vector[None].cpu()
        rows = vector.new_empty(self.ranks, len(vector))
        dist.all_gather(list(rows), vector)
        return rows.cpu()
