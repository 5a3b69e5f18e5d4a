"""Deciding what this process is: the only rank, one of many, or the launcher of its node's ranks."""

from samestep.configs.errors import Refusal
from samestep.configs.layout import Layout, Place, slurm_gpus, srun_place, torchrun_place
from samestep.configs.schema import Config, Split
from samestep.data.geometry import geometry
from samestep.launch import local, srun
from samestep.launch.process import quieten_libraries
from samestep.launch.worker import work

_SPLITS: dict[str, list[Split]] = {"train": ["train", "eval", "test"], "eval": ["eval"], "predict": ["test"]}


def start(command: str, config: Config, gpus: int | None, words: list[str]) -> int:
    """`words` is the whole command line, for the workers."""
    # torchrun's workers inherit their node's SLURM variables, so torchrun's own come first.
    place, task = torchrun_place(), srun_place() or Place()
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
        return work(command, config, Place())
    _check_geometry(command, config, Layout("cpu", gpus * task.ranks, gpus))
    return local.launch(words, gpus, config, srun.rendezvous(task, config) if task.ranks > 1 else local.ONE_NODE)


def _check_geometry(command: str, config: Config, layout: Layout) -> None:
    """Refuse a bad batch size before anything is launched. The ranks check the rest, once they have the rows."""
    first, *others = _SPLITS[command]
    splits = [first, *(split for split in others if config.data.sources(split))]
    try:
        geometry(config.batch, layout.ranks, dict.fromkeys(splits, 0))
    except Refusal:
        # Only the task knows its group and the rows, and with them every broken rule.
        quieten_libraries()
        from samestep.trainer.job import create_task, prepare_job

        prepare_job(create_task(config), layout, _SPLITS[command])
        raise
