"""Finding the checkpoint to go on from, and making sure that it belongs to this job."""

import contextlib
import dataclasses
import inspect
import logging
import shutil
from pathlib import Path
from typing import Any

from samestep.configs.errors import Refusal
from samestep.configs.schema import Config
from samestep.configs.typed import dotted
from samestep.data.cache import sha256_of
from samestep.data.fingerprint import Fingerprint, changed_files, fingerprint, is_same
from samestep.trainer.checkpoint import manifest, state
from samestep.trainer.checkpoint.manifest import Damaged, Manifest
from samestep.trainer.disk import free_name, writing
from samestep.trainer.job import Job, create_task
from samestep.trainer.precision import LossScale
from samestep.trainer.progress import Progress
from samestep.trainer.task import Task
from samestep.trainer.world import World

log = logging.getLogger(__name__)

# Keys and sections that do not decide which step is taken. Data files are compared by content.
_MAY_CHANGE = (
    *("device", "precision", "run", "log", "checkpoint", "memory", "wandb", "slurm"),
    *("batch.micro", "batch.uneven", "batch.eval_size", "eval.every", "eval.patience", "eval.beams"),
    *("data.train", "data.eval", "data.test", "data.workers", "data.max_rows", "data.skip_bad"),
    *("data.encoding", "data.separator", "data.quotes", "data.columns", "model.remote_code"),
)
_WHERE = {"model.name", "model.revision"}  # they may change too, if they name the same weights


def identity(job: Job) -> dict[str, Any]:
    """What a manifest records about the job."""
    data = {split: fingerprint(job.examples[split], job.config, split) for split in job.examples if split != "test"}
    return {"config": dataclasses.asdict(job.config), "data": data, "steps": job.steps, "source": _source(job.task)}


def _source(task: Task) -> str | None:
    """A checksum of the file that defines a user's task."""
    with contextlib.suppress(OSError, TypeError):  # a notebook's has none
        return None if task._built_in else sha256_of(Path(inspect.getfile(type(task))))
    return None


def task_at(config: Config, kind: type[Task] | None, checkpoint: Path) -> Task:
    """A task that takes its tokenizer, its config and the layout of its parameters from the run's own files."""
    return create_task(config, kind, manifest.base_folder(checkpoint.parents[1]), state.stored_parameters(checkpoint))


def task_of_run(config: Config, kind: type[Task] | None = None) -> Task:
    """For a run that has begun, `model.name` no longer matters, unless it now names other weights."""
    run = Path(config.run.dir).expanduser()
    for folder in (manifest.step_folder(run, step) for step in manifest.saved_steps(run)):
        with contextlib.suppress(Damaged):  # which `resume_point` reports
            manifest.verify(manifest.base_folder(run), weights=False)
            changed = _changed_keys(manifest.verify(folder, weights=False)["config"], dataclasses.asdict(config))
            if not any(key.startswith(("task", "options.", "model.")) for key in changed.keys() - _WHERE):
                task = task_at(config, kind, folder)
                if changed.keys().isdisjoint(_WHERE) or task._is_same_model():
                    return task
            break
    return create_task(config, kind)


def trained_on(run: Path) -> Fingerprint:
    """Of the run's training data. Empty if no checkpoint says."""
    for step in manifest.saved_steps(run):
        with contextlib.suppress(Damaged):
            return dict(manifest.read(manifest.step_folder(run, step))["data"]["train"])
    return {}


def resume_point(job: Job, world: World, own: dict[str, Any]) -> tuple[Path, Manifest] | None:
    """The checkpoint to resume, the same on all ranks. `own` is the job's `identity`."""
    run = job.folder
    found = newest_whole(run, world)
    step = 0
    if found:
        step = found[1]["progress"]["step"]
        _check_same(job, found[1], own)
        for split, then in found[1]["data"].items():  # files that have appeared since are the task's own outputs
            if "files" in then and "files" in (now := own["data"].get(split, {})):
                now["files"] = {key: value for key, value in now["files"].items() if key in then["files"]}
        log.info("Resuming from %s", found[0])
        if found[1].get("source") not in (None, own["source"]):
            job.task._warn(
                f"The source of {job.config.task} has changed since step {step}, which was trained with the old one."
            )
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


def _changed_keys(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Of those that decide which step is taken, each with its two values."""
    # A key that is newer than the checkpoint had its default there.
    before, after = dict(dotted(dataclasses.asdict(Config()))) | dict(dotted(then)), dict(dotted(now))
    return {
        key: f"{before.get(key)!r} then, {after.get(key)!r} now"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key) and not any(f"{key}.".startswith(f"{free}.") for free in _MAY_CHANGE)
    }


def _check_same(job: Job, stored: Manifest, own: dict[str, Any]) -> None:
    changed = _changed_keys(stored["config"], own["config"])
    moved = _WHERE if job.task._stored is not None else ()
    changes = [f"{key}: {values}" for key, values in changed.items() if key not in moved]
    # The eval rows matter only if they choose the best model.
    for split in ("train", "eval") if job.config.eval.best else ("train",):
        then, present = stored["data"].get(split), own["data"].get(split)
        if then and not is_same(then, present):
            where = ", ".join(changed_files(then, present)) or f"data.{split}"
            changes.append(f"{where}: other content ({then['rows']} rows then, {present['rows']} now)")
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
    drafts = [*run.glob(".base*.partial"), *run.glob(".export-*.partial"), *run.glob("checkpoints/.step-*.partial")]
    for draft in drafts:
        shutil.rmtree(draft)
    for later in (later for later in manifest.saved_steps(run) if later > step):
        folder = manifest.step_folder(run, later)
        folder.rename(free_name(folder.with_name(f"damaged-{folder.name}")))
