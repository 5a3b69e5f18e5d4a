"""From a checkpoint to a folder that loads without samestep. One process does it, on the CPU."""

import logging
import tempfile
from pathlib import Path

from samestep.configs.errors import Refusal
from samestep.trainer import disk, export_folder
from samestep.trainer.checkpoint import manifest, state
from samestep.trainer.checkpoint.resume import damage, newest_whole, stored_progress, task_at
from samestep.trainer.checkpoint.store import Store
from samestep.trainer.job import Job
from samestep.trainer.memory.trace import skeleton
from samestep.trainer.model import create_model
from samestep.trainer.progress import Progress
from samestep.trainer.task import Task
from samestep.trainer.world import World

log = logging.getLogger(__name__)


def export_run(job: Job, world: World, checkpoints: Store, progress: Progress) -> int:
    """Write the run's `model/` unless it is there, and return the step that it holds."""
    checkpoints.wait()
    step, folder = step_to_export(job.folder, progress, world), job.folder / "model"
    if world.leads and not (_is_current(job.folder) and export_folder.read_note(folder)["step"] == step):
        checkpoint = manifest.step_folder(job.folder, step)
        # A user's task keeps what its `dataset` has set.
        export(task_at(job.config, type(job.task), checkpoint) if job.task._built_in else job.task, checkpoint, folder)
    world.barrier()
    return step


def step_to_export(run: Path, progress: Progress, world: World) -> int:
    if progress.best_step in (None, progress.step):
        return progress.step
    assert progress.best_step is not None
    if fault := damage(manifest.step_folder(run, progress.best_step), world):
        log.warning("The best checkpoint, step %d, is damaged (%s). Using the last.", progress.best_step, fault)
        return progress.step
    return progress.best_step


def export(task: Task, checkpoint: Path, folder: Path) -> None:
    model = create_model(task)
    state.load_model(model, checkpoint)
    step, latest = manifest.read(checkpoint)["progress"]["step"], manifest.saved_steps(checkpoint.parents[1])[0]
    export_folder.write(folder, lambda draft: task.export(model.eval(), draft), step, latest)


def try_export(task: Task, within: Path | None = None) -> None:
    """Export the untrained model into a scratch folder, so that what would fail at the end fails now."""
    with (
        disk.writing(within or Path(tempfile.gettempdir())),
        tempfile.TemporaryDirectory(".partial", ".export-", within) as scratch,
    ):
        try:
            if not task._try_export(Path(scratch)) and (task._has("export") or _is_small(task)):
                log.log(
                    logging.INFO if task._has("export") else logging.DEBUG, "Trying the export on the untrained model."
                )
                task.export(create_model(task).eval(), Path(scratch))
        except Exception as error:
            error.add_note("This was a trial of the export, before step 1.")
            raise


def _is_small(task: Task) -> bool:
    """The default export rarely fails, and is only worth a trial if that is quick."""
    return sum(parameter.nbytes for parameter in skeleton(task).parameters()) < 2**27


def trained_model(run: Path, world: World) -> tuple[Path | None, Path | None]:
    """What to score or to predict with: the exported folder or a checkpoint. Neither, if the run has not begun."""
    folder, steps = run / "model", world.leaders(manifest.saved_steps(run))
    note = world.leaders(export_folder.read_note(folder))
    is_current = world.leaders(_is_current(run))
    if not steps or (not note and export_folder.holds_model(folder)):
        return (folder if export_folder.holds_model(folder) else None), None
    # An adapter's base model may have changed. The run has its own copy.
    if is_current and not ((folder / "adapter_config.json").exists() and note["step"] in steps):
        return folder, None
    newest = newest_whole(run, world)
    assert newest is not None
    step = note["step"] if is_current else step_to_export(run, stored_progress(newest[1]), world)
    if step != newest[1]["progress"]["step"] and (fault := damage(manifest.step_folder(run, step), world)):
        raise Refusal(f"{manifest.step_folder(run, step)} is damaged: {fault}. Run `samestep export {run}` again.")
    return None, manifest.step_folder(run, step)


def _is_current(run: Path) -> bool:
    """Whether `model/` is whole, and the run has not gone on since it was written."""
    note, steps = export_folder.read_note(run / "model"), manifest.saved_steps(run)
    return export_folder.is_complete(run / "model") and steps[:1] <= [note.get("latest", note["step"])]
