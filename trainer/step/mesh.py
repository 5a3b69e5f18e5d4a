"""The ranks, this one's place and device, and the few ways in which they talk.

A launcher reads its place before it may import torch, so torch is imported on use.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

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


class MeshAxis(NamedTuple):
    """Some ranks that divide one thing among them, and this rank's place there."""

    rank: int
    size: int


@dataclass(frozen=True)
class Mesh:
    """The processes of a run. By default, one on the CPU. `rendezvous.join` fills in the device and the groups.

    `rank` and `ranks` only count processes. What those divide among them is asked of the axes.
    """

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
    layer_group: Any = None  # for batch norm, whose collectives come amid those of the gradients
    activity: Activity = field(default_factory=Activity, compare=False)

    @property
    def data_axis(self) -> MeshAxis:
        """The ranks that take different rows of a step."""
        return MeshAxis(self.rank, self.ranks)

    @property
    def gradient_axis(self) -> MeshAxis:
        """The ranks over which DDP and FSDP average gradients."""
        return MeshAxis(self.rank, self.ranks)

    def shard_axis(self, within_node: bool) -> MeshAxis:
        """The ranks that divide one copy of the model's state."""
        size = self.per_node if within_node else self.ranks
        return MeshAxis(self.rank % size, size)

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

    def send_out(self, value: T) -> T:
        """The same as `broadcast`, for large values. Rank 0 may not wait for the others."""
        import torch.distributed as dist

        values = [value]
        if self.ranks > 1:
            dist.broadcast_object_list(values, 0, group=self.host_group)
        return values[0]

    def barrier(self) -> None:
        self.gather(None)

    def reduce(
        self, on_device: "list[torch.Tensor]", on_host: list[float], maxima: dict[str, float]
    ) -> tuple[list[float], dict[str, float]]:
        """The sums over ranks of both lists' numbers, and the largest of each of `maxima`.

        It takes one collective and one read from the device.
        """
        import torch
        import torch.distributed as dist

        parts = [*on_device, torch.tensor([*on_host, *maxima.values()], dtype=torch.float64)]
        own = torch.cat([part.to(self.device, torch.float64, non_blocking=True).reshape(-1) for part in parts])
        by_rank = own.repeat(self.ranks, 1)
        if self.ranks > 1:
            dist.all_gather(list(by_rank), own)
        summed, compared = by_rank.cpu().split([len(on_device) + len(on_host), len(maxima)], dim=1)
        return summed.sum(dim=0).tolist(), dict(zip(maxima, compared.amax(dim=0).tolist(), strict=True))
