"""Starting as a task of srun: one per node that starts the node's ranks, or one per rank."""

import os
import socket
import subprocess
import time

from samestep.configs import Config, Refusal
from samestep.data.processes import cores
from samestep.trainer.step.mesh import Mesh, slurm_gpus

_ROLL_CALL = 120  # seconds. srun starts all tasks at once, but a network file system may lag by a minute.
_RENDEZVOUS = 600  # seconds at least. From a cold file system, a node may need minutes to import torch.


def check_tasks(task: Mesh, processes: int | None, config: Config) -> None:
    """`processes` is how many ranks each task is to start, by --gpus or through torchrun."""
    if task.per_node == 1:
        return
    if (processes or 1) > 1:
        raise Refusal(
            f"srun started {task.per_node} tasks on each node, and each is to start {processes} processes. "
            "Change the sbatch line to --ntasks-per-node=1, or run samestep without --gpus and without torchrun."
        )
    if config.device != "cpu" and not task.sees_own_gpu_only and slurm_gpus() not in (0, task.per_node):
        raise Refusal(
            f"srun started {task.per_node} tasks on a node where the job has {slurm_gpus()} GPUs. "
            f"Change the sbatch line to --ntasks-per-node={slurm_gpus()}."
        )


def become_rank(task: Mesh, config: Config) -> None:
    """Set what torchrun would have."""
    hosts, port = _meet(task, config)
    os.environ.update(MASTER_ADDR=hosts[0], MASTER_PORT=str(port), WORLD_SIZE=str(task.ranks), RANK=str(task.rank))
    os.environ.update(LOCAL_WORLD_SIZE=str(task.per_node), LOCAL_RANK=str(task.local_rank))
    threads = int(os.environ.get("SLURM_CPUS_PER_TASK") or cores() // task.per_node)
    os.environ.setdefault("OMP_NUM_THREADS", str(max(min(threads, cores()), 1)))


def rendezvous(task: Mesh, config: Config) -> tuple[str, ...]:
    """torchrun's flags for this node."""
    hosts, port = _meet(task, config)
    seconds = int(max(config.run.hang_timeout, _RENDEZVOUS))
    return (
        f"--nnodes={task.ranks}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={hosts[0]}:{port}",
        f"--rdzv-id={_step()}",
        f"--rdzv-conf=is_host={int(not task.rank)},read_timeout={seconds},join_timeout={seconds}",
        f"--local-addr={hosts[task.rank]}",  # the name that a node has for itself may be "localhost"
    )


def host_names(nodes: str) -> list[str]:
    """Those of a list such as n[1-4]."""
    return subprocess.run(
        ["scontrol", "show", "hostnames", nodes], capture_output=True, text=True, check=True
    ).stdout.split()


def _step() -> str:
    return "-".join(os.environ.get(f"SLURM_{name}", "0") for name in ("JOB_ID", "RESTART_COUNT", "STEP_ID"))


def _meet(task: Mesh, config: Config) -> tuple[list[str], int]:
    """The nodes, and the port on which task 0 will listen, once all tasks have shown up."""
    hosts = host_names(os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_JOB_NODELIST"])
    # The same on every node, apart for jobs and steps that share one, and below the ports of outgoing connections.
    derived = 20_000 + (int(os.environ["SLURM_JOB_ID"]) + 997 * int(os.environ["SLURM_STEP_ID"])) % 10_000
    port = int(os.environ.get("MASTER_PORT") or derived)
    if task.rank == 0:
        try:
            socket.create_server(("", port)).close()
        except OSError:
            raise Refusal(f"Port {port} is taken on {hosts[0]}. Submit again, or export another MASTER_PORT.") from None
    _sync_points(task, hosts, config)
    return hosts, port


def _sync_points(task: Mesh, hosts: list[str], config: Config) -> None:
    folder = config.run.folder / "logs" / f".tasks-{_step()}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / str(task.rank)).touch()
    except OSError as error:
        raise Refusal(f"run.dir is {config.run.dir}, which {socket.gethostname()} cannot write: {error}.") from None
    seconds = min(_ROLL_CALL, config.run.hang_timeout)
    deadline = time.monotonic() + seconds
    while missing := sorted(set(range(task.ranks)) - set(map(int, os.listdir(folder)))):
        if time.monotonic() > deadline:
            names = ", ".join(f"task {rank} on {hosts[rank // task.per_node]}" for rank in missing[:8])
            raise Refusal(
                f"After {seconds:g} s there is no sign of {names}. Either it did not start, "
                f"or its node does not share {config.run.dir}, which has to be on shared storage."
            )
        time.sleep(0.2)
