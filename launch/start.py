"""Deciding what this process is: the only rank, one of many, or the launcher of its node's ranks."""

import os
import shutil
import sys

from samestep.configs import Config, Refusal, Split
from samestep.data.geometry import check_geometry
from samestep.launch import local, srun
from samestep.launch.hosts.connection import over_srun, over_ssh
from samestep.launch.hosts.supervisor import Hosts, supervise
from samestep.launch.process import quieten_libraries
from samestep.launch.script import Script
from samestep.launch.worker import work, work_on_script
from samestep.trainer.logs.terminal import say
from samestep.trainer.step.mesh import Mesh, slurm_gpus, srun_mesh, torchrun_mesh

_SPLITS: dict[str, list[Split]] = {"train": ["train", "eval", "test"], "eval": ["eval"], "predict": ["test"]}


def start(command: str, config: Config, gpus: int | None, words: list[str], script: Script | None = None) -> int:
    """`words` is the whole command line, for the workers."""
    # torchrun's workers inherit their node's SLURM variables, so torchrun's own come first.
    place, task = torchrun_mesh(), srun_mesh() or Mesh()
    srun.check_tasks(task, place.per_node if place else gpus, config)
    if place and gpus not in (None, place.per_node):
        raise Refusal(f"--gpus is {gpus}, but torchrun started {place.per_node} processes per node. Leave it out.")
    if not place and task.per_node > 1:
        srun.become_rank(place := task, config)
    if place:
        return work_on_script(script, config, place) if script else work(command, config, place)

    gpus = gpus or (config.device != "cpu" and slurm_gpus()) or 1
    if not script:  # which may need torchrun's variables even on one rank, and has its own batch size
        if gpus * task.ranks == 1:
            return work(command, config, Mesh())
        _check_geometry(command, config, Mesh(gpus * task.ranks, gpus))
    elif task.leads:
        say(f"Each rank's output is kept in {config.run.folder / 'logs'}, and that of rank 0 is shown.", sys.stderr)
    rendezvous = srun.rendezvous(task, config) if task.ranks > 1 else local.ONE_NODE
    return local.launch(words, gpus, config, rendezvous, is_script=script is not None)


def start_on_hosts(
    command: str, config: Config, gpus: int | None, script: Script | None, names: list[str], nodes: range | None
) -> int:
    """Over ssh or, with no `names`, on the nodes of this SLURM job. `nodes` says how many of them may work."""
    if torchrun_mesh() or (srun_mesh() or Mesh()).ranks > 1:
        raise Refusal("--hosts and --nodes start the ranks themselves. Run the command once, without torchrun or srun.")
    if not names and "SLURM_JOB_NODELIST" not in os.environ:
        raise Refusal("--nodes needs machines. Name them with --hosts a,b,c, or submit the job with `samestep slurm`.")
    reach, in_job = over_ssh if names else over_srun, not names
    gpus = gpus or (in_job and config.device != "cpu" and slurm_gpus()) or 1
    if not shutil.which(program := reach("")[0]):
        raise Refusal(f"There is no {program} on this machine, so no host can be reached.")
    names = names or srun.host_names(os.environ["SLURM_JOB_NODELIST"])
    least, most = (nodes[0], nodes[-1]) if nodes else (len(names), len(names))
    if least > len(names):
        raise Refusal(f"--nodes asks for at least {least}, but there are only {', '.join(names)}.")
    hosts = Hosts(names, least, min(most, len(names)), reach, is_elastic=least < most, are_allocated=in_job)
    if not script and not hosts.is_elastic:
        _check_geometry(command, config, Mesh(gpus * least, gpus))
    return supervise(command, config, script, gpus, hosts)


def _check_geometry(command: str, config: Config, mesh: Mesh) -> None:
    """Refuse a bad batch size before anything is launched. The ranks check the rest, once they have the rows."""
    first, *others = _SPLITS[command]
    splits = [first, *(split for split in others if config.data.paths(split))]
    try:
        check_geometry(config.batch, mesh.data_axis.size, dict.fromkeys(splits, 0))
    except Refusal:
        # Only the task knows its group and the rows, and with them every broken rule.
        quieten_libraries()
        from samestep.trainer.run.sources import open_sources
        from samestep.trainer.tasks import create_task

        open_sources(create_task(config), mesh, _SPLITS[command])
        raise
