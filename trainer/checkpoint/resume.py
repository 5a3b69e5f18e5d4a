"""Finding the checkpoint to go on from, and making sure that it belongs to this job."""

import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any

from samestep.configs.errors import Refusal
from samestep.configs.schema import Config
from samestep.configs.typed import dotted
from samestep.data.fingerprint import fingerprint
from samestep.trainer.checkpoint import manifest
from samestep.trainer.checkpoint.manifest import Damaged, Manifest
from samestep.trainer.disk import writing
from samestep.trainer.job import Job
from samestep.trainer.precision import LossScale
from samestep.trainer.progress import Progress
from samestep.trainer.world import World

log = logging.getLogger(__name__)

# Keys and sections that do not decide which step is taken. Data files are compared by content.
_MAY_CHANGE = (
    *("device", "precision", "run", "log", "checkpoint", "memory", "wandb", "slurm"),
    *("batch.micro", "batch.uneven", "batch.eval_size", "eval.every", "eval.patience", "eval.beams"),
    *("data.train", "data.eval", "data.test", "data.workers", "data.max_rows", "data.skip_bad"),
    *("data.encoding", "data.separator", "data.quotes", "data.columns", "model.remote_code"),
)


def identity(job: Job) -> dict[str, Any]:
    """What a manifest records about the job."""
    data = {split: fingerprint(job.examples[split], job.config.seed) for split in job.examples if split != "test"}
    return {"config": dataclasses.asdict(job.config), "data": data, "steps": job.steps}


def resume_point(job: Job, world: World, own: dict[str, Any]) -> tuple[Path, Manifest] | None:
    """The checkpoint to resume, the same on all ranks. `own` is the job's `identity`."""
    run = job.folder
    found = newest_whole(run, world)
    if found is None and world.leaders((run / "model").exists()):
        raise Refusal(
            f"{run} holds a model but no checkpoint to resume. Training would replace it: set another run.dir."
        )
    step = 0
    if found:
        step = found[1]["progress"]["step"]
        _check_same(job, found[1], own)
        log.info("Resuming from %s", found[0])
        if found[1]["steps"] != job.steps:
            log.info("The run now has %d steps, not %d: the schedule is recomputed.", job.steps, found[1]["steps"])
    if world.leads:
        with writing(run):
            _clear_the_way(run, step)
    world.barrier()
    return found


def newest_whole(run: Path, world: World) -> tuple[Path, Manifest] | None:
    steps = world.leaders(manifest.saved_steps(run))
    faults: list[str] = []
    if steps and (fault := damage(manifest.base_folder(run), world)):
        raise Refusal(f"All checkpoints need {manifest.base_folder(run)}, but there {fault}. {_ways_out(run)}")
    for step in steps:
        folder = manifest.step_folder(run, step)
        if not (fault := damage(folder, world)):
            for skipped in faults:
                log.warning("Skipped %s", skipped)
            return folder, manifest.read(folder)
        faults.append(f"{folder}: {fault}")
    if faults:
        raise Refusal("\n  ".join([f"No checkpoint is whole. {_ways_out(run)}", *faults]))
    return None


def damage(folder: Path, world: World) -> str | None:
    """What is wrong with a checkpoint, if anything. Each rank reads a part of the files."""
    fault = None
    try:
        manifest.verify(folder, world.rank, world.size)
    except Damaged as error:
        fault = str(error)
    return next(filter(None, world.gather(fault)), None)


def stored_progress(stored: Manifest) -> Progress:
    return Progress(**stored["progress"] | {"scale": LossScale(**stored["progress"]["scale"])})


def _ways_out(run: Path) -> str:
    return f"Restore {run} from a copy, or set another run.dir to start over."


def _check_same(job: Job, stored: Manifest, own: dict[str, Any]) -> None:
    # A key that is newer than the checkpoint had its default there.
    before = dict(dotted(dataclasses.asdict(Config()))) | dict(dotted(stored["config"]))
    now = dict(dotted(own["config"]))
    changes = [
        f"{key}: {before.get(key)!r} then, {now.get(key)!r} now"
        for key in sorted(before.keys() | now.keys())
        if before.get(key) != now.get(key) and not any(f"{key}.".startswith(f"{free}.") for free in _MAY_CHANGE)
    ]
    # The eval rows matter only if they choose the best model.
    for split in ("train", "eval") if job.config.eval.best else ("train",):
        then, present = stored["data"].get(split), own["data"].get(split)
        if then and then != present:
            changes.append(f"data.{split}: other content ({then['rows']} rows then, {present['rows']} now)")
    if changes:
        listed = "\n  ".join([f"{job.folder} holds a run with other settings:", *changes])
        raise Refusal(
            f"{listed}\nUndo these changes to resume it, or set another run.dir for a new run. To start that "
            f"from the trained weights, run `samestep export {job.folder}` and set model.name={job.folder / 'model'}."
        )
    if (step := stored["progress"]["step"]) > job.steps:
        raise Refusal(
            f"{job.folder} is at step {step}, past this run's end at {job.steps}. "
            "Raise run.steps or run.epochs, or set another run.dir."
        )


def _clear_the_way(run: Path, step: int) -> None:
    """Remove what a kill left half-written. Damaged checkpoints are only set aside."""
    for draft in [*run.glob(".*.partial"), *run.glob("checkpoints/.*.partial")]:
        shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
    for later in (later for later in manifest.saved_steps(run) if later > step):
        folder = manifest.step_folder(run, later)
        aside = folder.with_name(f"damaged-{folder.name}")
        shutil.rmtree(aside, ignore_errors=True)
        folder.rename(aside)
