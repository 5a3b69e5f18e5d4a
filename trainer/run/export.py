"""From a checkpoint to a folder that loads without samestep. One process does it, on the CPU."""

import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from samestep.configs import Config, Refusal
from samestep.trainer.checkpoint import disk, manifest, shards, state, weights
from samestep.trainer.memory.trace import skeleton
from samestep.trainer.run import export_folder
from samestep.trainer.run.export_weights import convert, narrowed
from samestep.trainer.run.progress import Progress
from samestep.trainer.run.resume import damage, newest_manifest, newest_whole, restored
from samestep.trainer.step.dtypes import DTYPES
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Task, is_built_in, overrides
from samestep.trainer.tasks.model import build_model, is_packed

log = logging.getLogger(__name__)


def export_run(config: Config, mesh: Mesh, progress: Progress, write: Callable[[Path, Path], None]) -> int:
    """`write(checkpoint, folder)` the run's `model/` unless it is there, and return the step that it holds."""
    run = config.run.folder
    step = step_to_export(run, progress, mesh)
    if mesh.leads:
        note, wanted = export_folder.read_note(run / "model"), (step, config.model.export_dtype)
        is_current = _is_current(run, note, manifest.saved_steps(run))
        if not is_current or (note["step"], note.get("dtype", "fp32")) != wanted:
            write(manifest.step_folder(run, step), run / "model")
    mesh.barrier()
    return step


def step_to_export(run: Path, progress: Progress, mesh: Mesh) -> int:
    if progress.best_step is None or progress.best_step == progress.step:
        return progress.step
    if fault := damage(manifest.step_folder(run, progress.best_step), mesh):
        raise Refusal(
            f"The best checkpoint, step {progress.best_step}, is damaged: {fault}. Restore it, or export the last one "
            f"with `samestep export {run} --step {progress.step}`."
        )
    return progress.best_step


def export(task: Task, checkpoint: Path, folder: Path) -> None:
    task.restored_from = restored(checkpoint)
    model = build_model(task)

    def fill(draft: Path) -> None:
        with _scratch(draft.parent) as scratch:
            convert(task, model, Path(scratch), checkpoint)
            if overrides(task, "state_dict"):
                state.restore(task, "task", checkpoint)
            task.export(model, draft)
            for parameter in model.parameters():  # NFS cannot remove a file that is still mapped
                parameter.data = parameter.new_empty(0)

    _write(checkpoint, folder, fill, task.config.model.export_dtype)


def export_tensors(dtype: str, checkpoint: Path, folder: Path) -> None:
    """What a Task exports by default, without its model: the one that a script has built may be sharded."""

    def fill(draft: Path) -> None:
        tensors = weights.read_model(checkpoint)
        for name, tensor in tensors.items():
            tensors[name] = narrowed(tensor, DTYPES[dtype]) if tensor.dtype == torch.float32 else tensor
        save_file(tensors, draft / "model.safetensors")

    _write(checkpoint, folder, fill, dtype)


def _write(checkpoint: Path, folder: Path, fill: Callable[[Path], None], dtype: str) -> None:
    progress, latest = manifest.read(checkpoint)["progress"], manifest.saved_steps(checkpoint.parents[1])[0]
    facts = {"step": progress["step"], "latest": latest, "dtype": dtype, "run": progress["wandb_id"]}
    export_folder.write(folder, fill, facts)


def try_export(task: Task, within: Path | None = None) -> None:
    """Export the untrained model into a scratch folder, so that what would fail at the end fails now."""
    with (
        disk.writing(within or Path(tempfile.gettempdir())),
        _scratch(within) as scratch,
    ):
        try:
            (assets := Path(scratch, "assets")).mkdir()
            task.save_assets(assets)
            if _needs_trial(task):
                level = logging.INFO if overrides(task, "export") else logging.DEBUG
                log.log(level, "Trying the export on the untrained model.")
                (folder := Path(scratch, "model")).mkdir()
                task.export(convert(task, build_model(task), Path(scratch)), folder)
        except Exception as error:
            error.add_note("This was a trial of the export, before step 1.")
            raise


def _scratch(within: Path | None) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(".partial", ".export-", within, ignore_cleanup_errors=True)


def _needs_trial(task: Task) -> bool:
    if is_built_in(task) and task.model_key() and not task.config.model.remote_code:
        return False  # the weights of transformers' own models do export, as the tests show for each family
    if overrides(task, "export"):
        return True
    # The default export rarely fails, and is only worth a trial if that is quick.
    return sum(parameter.nbytes for parameter in skeleton(lambda: build_model(task)).parameters()) < 2**27


def trained_model(run: Path, mesh: Mesh) -> tuple[Path | None, Path | None, int]:
    """What to evaluate or to predict with: the exported folder or a checkpoint, and its step.

    Neither, if the run has not begun. Another process may be exporting, so all ranks go by one look of the leader's.
    """
    folder = run / "model"
    holds_model = export_folder.holds_model(folder)  # ahead of the note, which an export has once it has any file
    note, steps = export_folder.read_note(folder), manifest.saved_steps(run)
    # An adapter's base model may have changed, and the merged export of a run in 4 bits may not fit its device.
    avoids_export = note.get("step") in steps and ((folder / "adapter_config.json").exists() or _has_4_bits(run))
    seen = holds_model, note, steps, avoids_export, _is_current(run, note, steps)
    holds_model, note, steps, avoids_export, is_current = mesh.broadcast(seen)
    if not steps or (holds_model and not note) or (is_current and not avoids_export):
        return (folder if holds_model or is_current else None), None, note.get("step") or 0
    newest = newest_whole(run, mesh)
    assert newest is not None
    step = note["step"] if is_current else step_to_export(run, Progress.of(newest[1]), mesh)
    if step != newest[1]["progress"]["step"] and (fault := damage(manifest.step_folder(run, step), mesh)):
        raise Refusal(f"{manifest.step_folder(run, step)} is damaged: {fault}. Run `samestep export {run}` again.")
    return None, manifest.step_folder(run, step), step


def _has_4_bits(run: Path) -> bool:
    base = manifest.base_folder(run)
    return (base / shards.INDEX).exists() and is_packed(shards.read_index(base))


def _is_current(run: Path, note: dict[str, Any], steps: list[int]) -> bool:
    """Whether `model/` is whole and of this run, which has not gone on since its `note` was written."""
    if "run" in note and newest_manifest(run).get("progress", {}).get("wandb_id", note["run"]) != note["run"]:
        return False
    return export_folder.is_complete(run / "model", note) and steps[:1] <= [note.get("latest", note["step"])]
