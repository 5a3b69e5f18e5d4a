"""The ranks, this one's place and device, and the few ways in which they talk.

A launcher reads its place before it may import torch, so torch is imported on use.
"""

import argparse
import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import psutil

from samestep.configs.errors import Refusal

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
#: Set by a launcher whose number of nodes may change.
ELASTIC = "SAMESTEP_ELASTIC"
_ORDINARY_STEPS = range(0xFFFFFFF0)  # SLURM numbers its interactive, batch and extern steps above these


@dataclass
class Activity:
    """What this rank is doing, for the thread that watches for hangs."""

    phase: str = "starting"
    step: int = 0
    marks: int = 0
    patient: bool = True  # this phase may take any time
    patience: int = 1  # times the usual timeout, since a pass over a long row shows no progress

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
    is_elastic: bool = False  # the number of ranks may change, so the batch need not divide by it
    hosts: tuple[str, ...] = ()  # of each rank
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

    def name_of(self, rank: int) -> str:
        return f"rank {rank} on {self.hosts[rank]}" if self.hosts else f"rank {rank}"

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


def torchrun_mesh(env: Mapping[str, str] = os.environ) -> Mesh | None:
    """The place that torchrun, or anything that sets its variables, gave this process."""
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    ranks = int(env["WORLD_SIZE"])
    origin = "--gpus" if "SAMESTEP_MAILBOX" in env else "torchrun's WORLD_SIZE"
    local_rank, per_node = int(env.get("LOCAL_RANK", env["RANK"])), int(env.get("LOCAL_WORLD_SIZE", ranks))
    own_gpu_only = "SLURM_GPUS_PER_TASK" in env and "TORCHELASTIC_RUN_ID" not in env  # this rank is a task of srun
    is_elastic = ELASTIC in env or elastic_endpoint(env) is not None
    return Mesh(ranks, per_node, int(env["RANK"]), local_rank, origin, own_gpu_only, is_elastic)


def elastic_endpoint(env: Mapping[str, str] = os.environ) -> str | None:
    """Where the nodes of a user's elastic torchrun meet. Only its command line says that it is one."""
    if "TORCHELASTIC_RUN_ID" not in env:
        return None
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--nnodes", nargs="?", default=env.get("PET_NNODES"))
    parser.add_argument("--rdzv-endpoint", "--rdzv_endpoint", nargs="?", default=env.get("PET_RDZV_ENDPOINT", ""))
    for parent in psutil.Process().parents():
        with contextlib.suppress(psutil.Error):
            if any(word.endswith(("torchrun", "torch.distributed.run")) for word in parent.cmdline()[:4]):
                asked = parser.parse_known_args(parent.cmdline())[0]
                return str(asked.rdzv_endpoint) if len(set((asked.nnodes or "1").split(":"))) > 1 else None
    return None


def srun_mesh(env: Mapping[str, str] = os.environ) -> Mesh | None:
    """This task's place among srun's tasks. A batch script has some of these variables too, but no step."""
    if "SLURM_STEP_ID" not in env or "SLURM_PROCID" not in env or _in_interactive_shell(env):
        return None
    tasks = int(env.get("SLURM_STEP_NUM_TASKS") or env.get("SLURM_NTASKS") or 1)
    nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or 1)
    spread = env.get("SLURM_STEP_TASKS_PER_NODE", "")
    if tasks % nodes or len(set(re.findall(r"(?:^|,)(\d+)", spread))) > 1:
        raise Refusal(f"srun spread {tasks} tasks unevenly over {nodes} nodes ({spread}). Set --ntasks-per-node.")
    rank, local_rank = int(env["SLURM_PROCID"]), int(env.get("SLURM_LOCALID", 0))
    return Mesh(tasks, tasks // nodes, rank, local_rank, "srun's tasks", "SLURM_GPUS_PER_TASK" in env)


def _in_interactive_shell(env: Mapping[str, str]) -> bool:
    """The shell of `salloc` or `srun --pty bash` has a task's variables, but no other task runs what is typed there."""
    if int(env["SLURM_STEP_ID"]) not in _ORDINARY_STEPS:
        return True
    typed = _has_terminal() and os.getsid(0) != os.getpid()
    return "SLURM_PTY_PORT" in env and (typed or "TORCHELASTIC_RUN_ID" in env)  # torchrun's workers have no terminal


def _has_terminal() -> bool:
    """Even if the standard streams are redirected, as by nohup."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


def slurm_gpus(env: Mapping[str, str] = os.environ) -> int:
    """How many GPUs SLURM gave this job on this node."""
    return int(env.get("SLURM_GPUS_ON_NODE") or 0)
