"""Finding the checkpoint to go on from, and making sure that it belongs to this job."""

import contextlib
import dataclasses
import logging
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from samestep.configs import Config, Refusal, typed
from samestep.configs.schema import AS_BEFORE
from samestep.configs.script import LOOP
from samestep.configs.typed import dotted
from samestep.data.sources.epochs import total_steps
from samestep.data.sources.fingerprint import Fingerprint, changed_files, fingerprint, is_same
from samestep.data.sources.source import Sources
from samestep.trainer.checkpoint import manifest, weights
from samestep.trainer.checkpoint.changes import check_code, code_of
from samestep.trainer.checkpoint.disk import free_name, writing
from samestep.trainer.checkpoint.manifest import Damaged, Manifest
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Restored, Task, create_task
from samestep.wording import IMPORTANT

log = logging.getLogger(__name__)

# Keys and sections that do not decide which step is taken. Data files are compared by content.
_MAY_CHANGE = (
    *("device", "precision", "run", "log", "checkpoint", "memory", "wandb", "slurm"),
    *("batch.micro", "batch.uneven", "batch.eval_size", "eval.every", "eval.at_start", "eval.patience", "eval.beams"),
    *("data.train", "data.eval", "data.test", "data.workers", "data.max_rows", "data.skip_bad", "data.ignore"),
    *(
        "data.encoding",
        "data.separator",
        "data.quotes",
        "data.columns",
        "data.media_folder",
        "model.remote_code",
        "model.new_weights",
        "model.export_dtype",
    ),
)
_LIMITS = ("max_length", "max_target_length")  # of the section `data`
WHERE = {"model.name", "model.revision"}  # they may change too, if they name the same weights


class Start(NamedTuple):
    identity: dict[str, Any]  # what each manifest records about the job
    checkpoint: Path | None  # to resume from
    stored: Manifest  # its manifest


def restored(checkpoint: Path) -> Restored:
    """With it, a task takes its tokenizer, its config and the layout of its parameters from the run's own files."""
    return Restored(manifest.base_of(checkpoint), weights.stored_parameters(checkpoint))


def newest_manifest(run: Path) -> Manifest:
    """Empty if no checkpoint has one that can be read."""
    for step in manifest.saved_steps(run):
        with contextlib.suppress(Damaged):
            return manifest.read(manifest.step_folder(run, step))
    return {}


def config_of(stored: Manifest) -> Config:
    """The one that a checkpoint was trained with."""
    return typed.build(Config, stored["config"] | {"data": {"ignore": [AS_BEFORE]} | stored["config"]["data"]})


def with_limits_of_run(config: Config) -> Config:
    """A run from before the limits were `auto` keeps those that it began with, where the config names none."""
    stored, now = newest_manifest(config.run.folder), config.data
    kept: dict[str, Any] = {"ignore": [name for name in now.ignore if name != AS_BEFORE]}
    if stored and AS_BEFORE in (then := config_of(stored).data).ignore:
        kept["ignore"].append(AS_BEFORE)
        kept |= {name: getattr(then, name) for name in _LIMITS if getattr(now, name) == "auto"}
    return dataclasses.replace(config, data=dataclasses.replace(now, **kept))


def task_of_run(config: Config, kind: type[Task] | None = None) -> Task:
    """For a run that has begun, `model.name` no longer matters, unless it now names other weights."""
    run, config = config.run.folder, with_limits_of_run(config)
    for folder in (manifest.step_folder(run, step) for step in manifest.saved_steps(run)):
        with contextlib.suppress(Damaged):  # which `find_start` reports
            manifest.verify(manifest.base_folder(run), weights=False)
            changed = changed_keys(manifest.verify(folder, weights=False)["config"], dataclasses.asdict(config))
            if not any(key.startswith(("task", "options.", "model.")) for key in changed.keys() - WHERE):
                task = create_task(config, kind, restored(folder))
                if changed.keys().isdisjoint(WHERE) or task.has_same_weights():
                    return task
            break
    return create_task(config, kind)


def trained_on(run: Path) -> Fingerprint:
    """Of the run's training data. Empty if no checkpoint says."""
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
    step = 0
    if found:
        step = found[1]["progress"]["step"]
        _check_same(task, found[1], own)
        check_code(config, found[1], own)
        for split, then in found[1]["data"].items():  # files that have appeared since are the task's own outputs
            if "files" in then and "files" in (now := own["data"].get(split, {})):
                now["files"] = {key: value for key, value in now["files"].items() if key in then["files"]}
        for name in own["argument_files"].keys() - found[1].get("argument_files", own["argument_files"]):
            del own["argument_files"][name]  # so are these
        log.info("Resuming from %s", found[0])
        if own["data"]["train"].get("optional") and "optional" not in found[1]["data"]["train"]:
            IMPORTANT.warning(
                f"Up to step {step}, this run ignored columns such as tools, system, offset and duration. From here on "
                "they are used."
            )
        if found[1]["steps"] != own["steps"]:
            schedule = (
                "A kept scheduler goes on as it was saved." if config.task == LOOP else "The schedule is recomputed."
            )
            log.info("The run now has %d steps, not %d. %s", own["steps"], found[1]["steps"], schedule)
    if mesh.leads:
        with writing(run):
            _clear_the_way(run, step)
    mesh.barrier()
    return Start(own, *found) if found else Start(own, None, {})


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


def changed_keys(then: dict[str, Any], now: dict[str, Any]) -> dict[str, str]:
    """Of those that decide which step is taken, each with its two values."""
    # A key that is newer than the checkpoint had its default there.
    before, after = dict(dotted(dataclasses.asdict(Config()))) | dict(dotted(then)), dict(dotted(now))
    if "nf4" not in (before["model.frozen_dtype"], after["model.frozen_dtype"]):  # it is a matter of precision
        before["model.frozen_dtype"] = after["model.frozen_dtype"]
    if before["data.stream"] and before["data.max_length"] == "auto":  # a row may have come that does not fit
        for key in "data.max_length", "data.max_target_length", "options.split_long":
            before[key] = after.get(key)
    if "together" not in then["batch"]:  # a run from before that key may need one of these to be taken at all
        before["batch.together"], before["data.pixel_range"] = after["batch.together"], after["data.pixel_range"]
        if before["model.batch_norm"] == "auto":
            before["model.batch_norm"] = after["model.batch_norm"]
    return {
        key: f"{before.get(key)!r} then, {after.get(key)!r} now"
        for key in sorted(before.keys() | after.keys())
        if before.get(key) != after.get(key) and not any(f"{key}.".startswith(f"{free}.") for free in _MAY_CHANGE)
    }


def _check_same(task: Task, stored: Manifest, own: dict[str, Any]) -> None:
    run, changed = task.config.run.folder, changed_keys(stored["config"], own["config"])
    moved = WHERE if task.restored_from else ()
    changes = [f"{key}: {values}" for key, values in changed.items() if key not in moved]
    # The eval rows matter only if they choose the best model.
    for split in ("train", "eval") if task.config.eval.best else ("train",):
        then, present = stored["data"].get(split), own["data"].get(split)
        if then and "data.stream" not in changed and not is_same(then, present):
            where = ", ".join(changed_files(then, present)) or f"data.{split}"
            rows = f" ({then['rows']} rows then, {present['rows']} now)" if then["rows"] and present["rows"] else ""
            changes.append(f"{where}: other content{rows}")
    if changes:
        listed = "\n  ".join([f"{run} holds a run with other settings:", *changes])
        load = f"load {run / 'model'} in the script" if task.config.task == LOOP else f"set model.name={run / 'model'}"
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
