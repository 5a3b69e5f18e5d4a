"""From a checkpoint to a folder that loads without samestep. One process does it, on the CPU."""

import itertools
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from samestep.configs import Config, Failure, Refusal
from samestep.trainer.checkpoint import disk, manifest, state, weights
from samestep.trainer.checkpoint.manifest import newest_manifest
from samestep.trainer.checkpoint.progress import Progress
from samestep.trainer.checkpoint.resume import damage, restored
from samestep.trainer.export import card, directory
from samestep.trainer.memory.estimate import Estimator
from samestep.trainer.memory.usage import host_room
from samestep.trainer.models import script_files
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.precision import DTYPES
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import build_model, is_quantised, weight_count

log = logging.getLogger(__name__)

_QUICK = 2**27  # bytes of weights


def export_run(config: Config, mesh: Mesh, progress: Progress, write: Callable[[Path, Path], None]) -> int:
    """`write(checkpoint, folder)` the run's `model/` unless it is there, and return the step that it holds."""
    run = config.run.folder
    step = step_to_export(run, progress, mesh)
    if mesh.leads:
        note, wanted = directory.read_note(run / "model"), (step, config.model.export_dtype)
        is_current = is_current_export(run, note, manifest.saved_steps(run))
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
            if task.capabilities.has_state_dict:
                state.restore(task, "task", checkpoint)
            task.export(model, draft)
            for parameter in model.parameters():  # NFS cannot remove a file that is still mapped
                parameter.data = parameter.new_empty(0)

    _write(checkpoint, folder, fill, task.config.model.export_dtype)


def export_tensors(dtype: str, checkpoint: Path, folder: Path) -> None:
    """Export a script's model from the checkpoint alone, since the one that it has built may be sharded."""

    def fill(draft: Path) -> None:
        tensors = weights.read_model(checkpoint, manifest.read(checkpoint)["config"]["optim"]["ema"] is not None)
        for name, tensor in tensors.items():
            tensors[name] = narrowed(tensor, DTYPES[dtype]) if tensor.dtype == torch.float32 else tensor
        save_file(tensors, draft / "model.safetensors", {"format": "pt"})
        script_files.export(manifest.base_of(checkpoint), tensors, str(DTYPES[dtype]).removeprefix("torch."), draft)

    _write(checkpoint, folder, fill, dtype)


def _write(checkpoint: Path, folder: Path, fill: Callable[[Path], None], dtype: str) -> None:
    stored, latest = manifest.read(checkpoint), manifest.saved_steps(checkpoint.parents[1])[0]
    facts = {"step": stored["progress"]["step"], "latest": latest, "dtype": dtype, "run": stored["progress"]["run_id"]}

    def fill_with_card(draft: Path) -> None:
        fill(draft)
        if not (draft / directory.CARD).exists() and not directory.is_users(folder, directory.CARD):
            text = card.card_of(stored, manifest.base_of(checkpoint), draft)
            (draft / directory.CARD).write_text(text, encoding="utf-8")

    directory.write(folder, fill_with_card, facts)


def try_export(task: Task, estimator: Estimator, within: Path | None = None) -> None:
    """Export the untrained model into a scratch folder, so that what would fail at the end fails now."""
    with disk.writing(within or Path(tempfile.gettempdir())), _scratch(within) as scratch:
        try:
            (assets := Path(scratch, "assets")).mkdir()
            task.save_assets(assets)
            if _needs_trial(task, estimator):
                level = logging.INFO if task.capabilities.has_export else logging.DEBUG
                log.log(level, "Trying the export on the untrained model.")
                (folder := Path(scratch, "model")).mkdir()
                task.export(convert(task, estimator.built(), Path(scratch)), folder)
        except Exception as error:
            error.add_note("This was a trial of the export, before step 1.")
            raise


def _scratch(within: Path | None) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(".partial", ".export-", within, ignore_cleanup_errors=True)


def _needs_trial(task: Task, estimator: Estimator) -> bool:
    if task.capabilities.is_self_contained and task.model_key() and not task.config.model.remote_code:
        return False  # the weights of transformers' own models do export, as the tests show for each family
    # The default export rarely fails, and is only worth a trial if that is quick.
    return task.capabilities.has_export or estimator.anatomy.weights < _QUICK


def is_current_export(run: Path, note: dict[str, Any], steps: list[int]) -> bool:
    """Whether `model/` is whole and of this run, which has not gone on since its `note` was written."""
    if "run" in note and newest_manifest(run).get("progress", {}).get("run_id", note["run"]) != note["run"]:
        return False
    return directory.is_complete(run / "model", note) and steps[:1] <= [note.get("latest", note["step"])]


_SPARE = 1.5  # times the export's size have to be free, or its tensors wait on disk


def convert(task: Task, model: nn.Module, scratch: Path, checkpoint: Path | None = None) -> nn.Module:
    """With plain layers for those in 4 bits, and with adapters added to their layers if the export is merged.

    The weights are the `checkpoint`'s, if there is one. Files in `scratch` may back them afterwards.
    """
    asked, numbers = task.config.model, itertools.count()
    dtype, has_adapters = DTYPES[asked.export_dtype], asked.lora.rank
    is_tight = host_room() < _SPARE * weight_count(model) * dtype.itemsize
    done: set[nn.Parameter] = set()

    def cast(parameter: nn.Parameter) -> None:
        if parameter in done or not parameter.is_floating_point():
            return
        done.add(parameter)
        value = narrowed(parameter.detach(), dtype)
        if is_tight:  # the system can drop a mapped file's pages
            save_file({"value": value.contiguous()}, file := scratch / f"{next(numbers)}.safetensors")
            value = load_file(file)["value"]
        parameter.data = value

    def cast_all(part: nn.Module) -> None:
        for parameter in part.parameters():
            cast(parameter)

    if checkpoint:
        for name, tensor in weights.map_model(model, checkpoint, weights.AVERAGE):
            if isinstance(tensor, nn.Parameter) and tensor.requires_grad and ".lora_" not in name:
                cast(tensor)  # at once, because one that ranks had divided has been put together in memory
    if has_adapters and not asked.lora.merge:  # the frozen weights are not exported, and so are never read
        for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
            cast(parameter)
        return model.eval()
    if has_adapters:
        from samestep.trainer.models import lora

        lora.merge_each(model, cast_all)
    if is_quantised(dict(model.named_parameters())):
        from samestep.trainer.models import nf4

        for layer in (layer for layer in model.modules() if isinstance(layer, nf4.Quantised)):
            nf4.dequantise(layer)
            cast_all(layer)
    cast_all(model)
    return model.eval()


def narrowed(weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    value = weight.to(dtype)
    if dtype == torch.float16 and value.isinf().any() and not weight.isinf().any():
        raise Failure("A weight is too large for model.export_dtype=fp16. Run the same command with bf16 or fp32.")
    return value
