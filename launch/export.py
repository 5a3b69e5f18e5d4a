"""`samestep export`: any checkpoint as a model folder, in one process."""

import logging
from pathlib import Path
from typing import get_args

from samestep.configs import typed
from samestep.configs.errors import Refusal
from samestep.configs.schema import Config, Split
from samestep.trainer import export_folder
from samestep.trainer.checkpoint import manifest, resume
from samestep.trainer.export import export, step_to_export
from samestep.trainer.job import recall_data
from samestep.trainer.logs.terminal import printing
from samestep.trainer.world import ALONE

log = logging.getLogger(__name__)


def export_checkpoint(run: Path, step: int | None, folder: Path | None, remote_code: bool = False) -> None:
    folder, world = folder or run / "model", ALONE
    if export_folder.holds_model(folder) and not export_folder.read_note(folder):
        raise Refusal(f"{folder} holds a model that samestep did not export. Name another folder with --to.")
    with printing(True):
        newest = resume.newest_whole(run, world)
        if newest is None:
            raise Refusal(f"{run} has no checkpoints. Name a run's folder, such as runs/classification.")
        step = step or step_to_export(run, resume.stored_progress(newest[1]), world)
        if step not in (steps := manifest.saved_steps(run)):
            raise Refusal(f"{run} has no checkpoint of step {step}. It has {', '.join(map(str, steps[::-1]))}.")
        checkpoint = manifest.step_folder(run, step)
        if checkpoint != newest[0] and (fault := resume.damage(checkpoint, world)):
            raise Refusal(f"{checkpoint} is damaged: {fault}.")
        config = typed.build(Config, manifest.read(checkpoint)["config"])
        if config.model.remote_code and not remote_code:  # a checkpoint's own word is not enough
            raise Refusal(f"{run} needs the code of {config.model.name}. If you trust the run, add --remote-code.")
        task = resume.task_at(config, None, checkpoint)
        if doubt := recall_data(task, get_args(Split), newest[1]["data"]["train"]):
            raise Refusal(doubt)
        export(task, checkpoint, folder)
        log.info("Exported step %d to %s", step, folder)
