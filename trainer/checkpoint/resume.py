"""Finding the checkpoint to go on from, and making sure that it belongs to this job."""

import contextlib
import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from samestep.configs import Config, Refusal
from samestep.configs.schema import STEP, role_of, settings_with
from samestep.configs.script import hints
from samestep.configs.typed import dotted
from samestep.data import cache
from samestep.data.sources.fingerprint import Fingerprint, changed_files, fingerprint, is_same
from samestep.data.sources.source import Source, Sources, total_steps
from samestep.trainer.checkpoint import manifest, migration, weights
from samestep.trainer.checkpoint.changes import check_code, code_of
from samestep.trainer.checkpoint.disk import free_name, writing
from samestep.trainer.checkpoint.manifest import Damaged, Manifest, config_of, newest_manifest
from samestep.trainer.checkpoint.progress import Progress
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Restored, Task, create_task

log = logging.getLogger(__name__)

WHERE = {"model.name", "model.revision"}  # they may change too, if they name the same weights


class Start(NamedTuple):
    identity: dict[str, Any]  # what each manifest records about the job
    checkpoint: Path | None  # to resume from
    stored: Manifest  # its manifest
    progress: Progress


def restored(checkpoint: Path) -> Restored:
    """With it, a task takes its tokenizer, its config and the layout of its parameters from the run's own files."""
    return Restored(manifest.base_of(checkpoint), weights.stored_parameters(checkpoint))


def config_of_run(config: Config) -> Config:
    """The config with what a run that has begun carries over."""
    stored = newest_manifest(config.run.folder)
    return migration.carried_over(config, config_of(stored) if stored else None)


def task_of_run(config: Config, kind: type[Task] | None = None) -> Task:
    """The task, with the run's own files if it has begun.

    For a run that has begun, `model.name` no longer matters, unless it now names other weights.
    """
    run, config = config.run.folder, config_of_run(config)
    for folder in (manifest.step_folder(run, step) for step in manifest.saved_steps(run)):
        with contextlib.suppress(Damaged):  # which `find_start` reports
            manifest.verify(manifest.base_folder(run), weights=False)
            changed = changed_keys(manifest.verify(folder, weights=False), config)
            if not any(key.startswith(("task", "options.", "model.")) for key in changed.keys() - WHERE):
                task = create_task(config, kind, restored(folder))
                if changed.keys().isdisjoint(WHERE) or task.has_same_weights():
                    return task
            break
    return create_task(config, kind)


def trained_on(run: Path) -> Fingerprint:
    """The fingerprint of the run's training data. Empty if no checkpoint says."""
    return dict(newest_manifest(run).get("data", {}).get("train", {}))


def find_start(task: Task, sources: Sources, mesh: Mesh) -> Start:
    """The same on all ranks. A checkpoint that belongs to another job is refused."""
    config, run = task.config, task.config.run.folder
    own: dict[str, Any] = {
        "config": dataclasses.asdict(config),
        "data": {split: fingerprint(source, config) for split, source in sources.items() if split != "test"},
        "steps": total_steps(sources["train"], config.run),
        **mesh.broadcast(code_of(task)),
    }
    found = newest_whole(run, mesh)
    if found:
        start = _resumed(task, sources["train"], own, *found)
    else:
        start = Start(own, None, {}, mesh.broadcast(_beginning(config, own) if mesh.leads else Progress()))
    if mesh.leads:
        with writing(run):
            _clear_the_way(run, start.progress.step)
    mesh.barrier()
    return start


def _beginning(config: Config, own: dict[str, Any]) -> Progress:
    """A job that starts again before its first checkpoint is still the same run to its trackers."""
    key = cache.key_of(own | {"config": settings_with(STEP, config)})
    file, progress = config.run.folder / "logs" / f".run-{key}", Progress()
    with contextlib.suppress(OSError):
        progress.run_id = (file.exists() and file.read_text()) or progress.run_id
        file.write_text(progress.run_id)
    return progress


def _resumed(task: Task, train: Source, own: dict[str, Any], checkpoint: Path, stored: Manifest) -> Start:
    _check_same(task, stored, own)
    check_code(task.config, stored, own)
    # Files that have appeared since are the task's own outputs.
    for split, then in stored["data"].items():
        if "files" in then and "files" in (now := own["data"].get(split, {})):
            now["files"] = {key: value for key, value in now["files"].items() if key in then["files"]}
    if (named := stored["argument_files"]) is not None:
        own["argument_files"] = {name: value for name, value in own["argument_files"].items() if name in named}
    log.info("Resuming from %s", checkpoint)
    progress = Progress.of(stored)
    progress.cursor = migration.of_cursor(progress.cursor, progress.step, train)
    migration.warn_of_new_columns(stored["data"]["train"], own["data"]["train"], progress.step)
    if stored["steps"] != own["steps"]:
        log.info("The run now has %d steps, not %d. %s", own["steps"], stored["steps"], hints(task.config).schedule)
    return Start(own, checkpoint, stored, progress)


def newest_whole(run: Path, mesh: Mesh) -> tuple[Path, Manifest] | None:
    steps = mesh.broadcast(manifest.saved_steps(run))
    faults: list[str] = []
    if steps and (fault := damage(manifest.base_folder(run), mesh)):
        raise Refusal(f"All checkpoints need {manifest.base_folder(run)}, but there {fault}. {_ways_out(run)}")
    for step in steps:
        folder = manifest.step_folder(run, step)
        if not (fault := damage(folder, mesh)):
            for skipped in faults:
                log.warning("Skipped %s", skipped)
            return folder, manifest.read(folder)
        faults.append(f"{folder}: {fault}")
    if faults:
        raise Refusal("\n  ".join([f"No checkpoint is whole. {_ways_out(run)}", *faults]))
    return None


def damage(folder: Path, mesh: Mesh) -> str | None:
    """What is wrong with a checkpoint, if anything. Each rank reads a part of the files."""
    fault = None
    try:
        manifest.verify(folder, mesh.rank, mesh.ranks)
    except Damaged as error:
        fault = str(error)
    return next(filter(None, mesh.gather(fault)), None)


def _ways_out(run: Path) -> str:
    return f"Restore {run} from a copy, or set another run.dir to start over."


def changed_keys(stored: Manifest, config: Config) -> dict[str, str]:
    """The keys that decide which step is taken and that have changed, each with its two values."""
    before, after = dict(dotted(stored["config"])), dict(dotted(dataclasses.asdict(config)))
    free = set(stored.get("open_keys", ()))
    if "nf4" not in (before["model.frozen_dtype"], after["model.frozen_dtype"]):  # it is a matter of precision
        free.add("model.frozen_dtype")
    if before["data.stream"] and before["data.max_length"] == "auto":  # a row may have come that does not fit
        free |= {"data.max_length", "data.max_target_length", "options.split_long"}
    return {
        key: f"{before.get(key)!r} then, {after.get(key)!r} now"
        for key in sorted((before.keys() | after.keys()) - free)
        if before.get(key) != after.get(key) and STEP in role_of(key)
    }


def _check_same(task: Task, stored: Manifest, own: dict[str, Any]) -> None:
    run, changed = task.config.run.folder, changed_keys(stored, task.config)
    moved = WHERE if task.restored_from else ()
    changes = [f"{key}: {values}" for key, values in changed.items() if key not in moved]
    # The eval rows matter only if they choose the best model.
    best = task.config.eval.best
    for split in ["train", f"eval/{best.rpartition('/')[0]}".rstrip("/")] if best else ["train"]:
        then, present = stored["data"].get(split), own["data"].get(split)
        if then and "data.stream" not in changed and not is_same(then, present):
            where = ", ".join(changed_files(then, present)) or f"data.{split}"
            rows = f" ({then['rows']} rows then, {present['rows']} now)" if then["rows"] and present["rows"] else ""
            changes.append(f"{where}: other content{rows}")
    if changes:
        listed = "\n  ".join([f"{run} holds a run with other settings:", *changes])
        load = hints(task.config).start_from.format(model=run / "model")
        raise Refusal(
            f"{listed}\nUndo these changes to resume it, or set another run.dir for a new run. To start that "
            f"from the trained weights, run `samestep export {run}` and {load}."
        )
    if (step := stored["progress"]["step"]) > own["steps"]:
        raise Refusal(
            f"{run} is at step {step}, past this run's end at {own['steps']}. "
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
