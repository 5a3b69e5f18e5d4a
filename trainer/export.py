"""From a checkpoint to a folder that loads without samestep. One process does it, on the CPU."""

import json
import logging
from pathlib import Path

from samestep.configs.schema import Config
from samestep.trainer.checkpoint import manifest, state
from samestep.trainer.checkpoint.resume import damage
from samestep.trainer.checkpoint.store import Store
from samestep.trainer.disk import replacing_folder
from samestep.trainer.job import Job, create_task
from samestep.trainer.model import create_model
from samestep.trainer.progress import Progress
from samestep.trainer.task import Task
from samestep.trainer.world import World

log = logging.getLogger(__name__)

_NOTE = "samestep.json"


def export_run(job: Job, world: World, checkpoints: Store, progress: Progress) -> int:
    """Write the run's `model/`, and return the step that it holds."""
    checkpoints.wait()
    step = step_to_export(job.folder, progress, world)
    if world.leads:
        export(job.config, type(job.task), manifest.step_folder(job.folder, step), job.folder / "model")
    world.barrier()
    return step


def step_to_export(run: Path, progress: Progress, world: World) -> int:
    if progress.best_step in (None, progress.step):
        return progress.step
    assert progress.best_step is not None
    if fault := damage(manifest.step_folder(run, progress.best_step), world):
        log.warning("The best checkpoint, step %d, is damaged (%s). Exporting the last.", progress.best_step, fault)
        return progress.step
    return progress.best_step


def export(config: Config, kind: type[Task] | None, checkpoint: Path, folder: Path) -> None:
    task = create_task(config, kind, home=manifest.base_folder(checkpoint.parents[1]))
    model = create_model(task)
    state.load_model(model, checkpoint)
    with replacing_folder(folder) as draft:
        task.export(model.eval(), draft)
        (draft / _NOTE).write_text(json.dumps({"step": manifest.read(checkpoint)["progress"]["step"]}))


def is_export(folder: Path) -> bool:
    return (folder / _NOTE).exists()


def exported_step(folder: Path) -> int:
    return int(json.loads((folder / _NOTE).read_text())["step"]) if is_export(folder) else 0
