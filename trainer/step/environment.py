"""How many ranks there are, and which one this is."""

import os
import re
from collections.abc import Mapping

from samestep.configs.errors import Refusal
from samestep.trainer.step.mesh import Mesh

_ORDINARY_STEPS = range(0xFFFFFFF0)  # SLURM numbers its interactive, batch and extern steps above these


def torchrun_mesh(env: Mapping[str, str] = os.environ) -> Mesh | None:
    """The place that torchrun, or anything that sets its variables, gave this process."""
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    ranks = int(env["WORLD_SIZE"])
    origin = "--gpus" if "SAMESTEP_MAILBOX" in env else "torchrun's WORLD_SIZE"
    local_rank, per_node = int(env.get("LOCAL_RANK", env["RANK"])), int(env.get("LOCAL_WORLD_SIZE", ranks))
    own_gpu_only = "SLURM_GPUS_PER_TASK" in env and "TORCHELASTIC_RUN_ID" not in env  # this rank is a task of srun
    return Mesh(ranks, per_node, int(env["RANK"]), local_rank, origin, own_gpu_only)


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
