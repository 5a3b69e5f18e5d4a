"""`samestep export`: any checkpoint as a model folder, in one process."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

from samestep.configs import Refusal, Split, typed
from samestep.configs.load import load, parse_override
from samestep.configs.script import LOOP
from samestep.trainer.checkpoint import manifest, resume
from samestep.trainer.checkpoint.progress import Progress
from samestep.trainer.export import directory
from samestep.trainer.export.model import export, export_tensors, step_to_export
from samestep.trainer.logs.terminal import printing
from samestep.trainer.run.sources import recall_data
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import create_task

log = logging.getLogger(__name__)

_OF_THE_EXPORT = ("model.export_dtype", "model.lora.merge")


def export_checkpoint(
    run: Path, step: int | None, folder: Path | None, remote_code: bool = False, overrides: Sequence[str] = ()
) -> None:
    for key in (key for override in overrides for key, _ in typed.dotted(parse_override(override))):
        if key not in _OF_THE_EXPORT:
            raise Refusal(f"{key} is settled by the run. An export can change only {' and '.join(_OF_THE_EXPORT)}.")
    folder, mesh = folder or run / "model", Mesh()
    if directory.holds_model(folder) and not directory.read_note(folder):
        raise Refusal(f"{folder} holds a model that samestep did not export. Name another folder with --to.")
    for other in (each.parent for each in (folder.absolute(), folder.resolve()) if each.name == "model"):
        if (other / "starts.jsonl").exists() and other.resolve() != run.resolve() and folder != run / "model":
            raise Refusal(f"{folder} is the model of the run in {other}. Name another folder with --to.")
    with printing(True):
        newest = resume.newest_whole(run, mesh)
        if newest is None:
            raise Refusal(f"{run} has no checkpoints. Name a run's folder, such as runs/classification.")
        step = step or step_to_export(run, Progress.of(newest[1]), mesh)
        if step not in (steps := manifest.saved_steps(run)):
            raise Refusal(f"{run} has no checkpoint of step {step}. It has {', '.join(map(str, steps[::-1]))}.")
        checkpoint = manifest.step_folder(run, step)
        if checkpoint != newest[0] and (fault := resume.damage(checkpoint, mesh)):
            raise Refusal(f"{checkpoint} is damaged: {fault}.")
        config = manifest.config_of(manifest.read(checkpoint))
        if config.model.remote_code and not remote_code:  # a checkpoint's own word is not enough
            raise Refusal(f"{run} needs the code of {config.model.name}. If you trust the run, add --remote-code.")
        last = directory.read_note(run / "model").get("dtype", config.model.export_dtype)  # a resume may change it
        asked = load({"model": {"export_dtype": last, "lora": {"merge": config.model.lora.merge}}}, overrides).model
        lora = replace(config.model.lora, merge=asked.lora.merge)
        config = replace(config, model=replace(config.model, export_dtype=asked.export_dtype, lora=lora))
        if config.task == LOOP:
            export_tensors(asked.export_dtype, checkpoint, folder)
        else:
            task = create_task(config, restored_from=resume.restored(checkpoint))
            if doubt := recall_data(task, get_args(Split), newest[1]["data"]["train"]):
                raise Refusal(f"{doubt} Restore those files.")
            export(task, checkpoint, folder)
        log.info("Exported step %d to %s", step, folder)
