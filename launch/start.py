"""Deciding what this process is: the only rank, one of many, or the launcher of its node's ranks."""

from samestep.configs import Config, Refusal, Split
from samestep.data.geometry import check_geometry
from samestep.launch import local, srun
from samestep.launch.process import quieten_libraries
from samestep.launch.worker import work
from samestep.trainer.step.environment import slurm_gpus, srun_mesh, torchrun_mesh
from samestep.trainer.step.mesh import Mesh

_SPLITS: dict[str, list[Split]] = {"train": ["train", "eval", "test"], "eval": ["eval"], "predict": ["test"]}


def start(command: str, config: Config, gpus: int | None, words: list[str]) -> int:
    """`words` is the whole command line, for the workers."""
    # torchrun's workers inherit their node's SLURM variables, so torchrun's own come first.
    place, task = torchrun_mesh(), srun_mesh() or Mesh()
    srun.check_tasks(task, place.per_node if place else gpus, config)
    if place:
        if gpus not in (None, place.per_node):
            raise Refusal(f"--gpus is {gpus}, but torchrun started {place.per_node} processes per node. Leave it out.")
        return work(command, config, place)
    if task.per_node > 1:
        srun.become_rank(task, config)
        return work(command, config, task)

    gpus = gpus or (config.device != "cpu" and slurm_gpus()) or 1
    if gpus * task.ranks == 1:
        return work(command, config, Mesh())
    _check_geometry(command, config, Mesh(gpus * task.ranks, gpus))
    return local.launch(words, gpus, config, srun.rendezvous(task, config) if task.ranks > 1 else local.ONE_NODE)


def _check_geometry(command: str, config: Config, mesh: Mesh) -> None:
    """Refuse a bad batch size before anything is launched. The ranks check the rest, once they have the rows."""
    first, *others = _SPLITS[command]
    splits = [first, *(split for split in others if config.data.paths(split))]
    try:
        check_geometry(config.batch, mesh.ranks, dict.fromkeys(splits, 0))
    except Refusal:
        # Only the task knows its group and the rows, and with them every broken rule.
        quieten_libraries()
        from samestep.trainer.run.sources import open_sources
        from samestep.trainer.tasks import create_task

        open_sources(create_task(config), mesh, _SPLITS[command])
        raise
