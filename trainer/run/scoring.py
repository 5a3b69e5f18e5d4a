"""Which model `eval` and `predict` take, and under which name their metrics are logged."""

import contextlib
import dataclasses
import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.configs import Config, Refusal
from samestep.configs.load import load
from samestep.data import cache
from samestep.data.sources.fingerprint import fingerprint, is_same
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint import manifest, resume, shards
from samestep.trainer.checkpoint.changes import refuse_unless_accepted
from samestep.trainer.checkpoint.manifest import newest_manifest
from samestep.trainer.checkpoint.progress import Progress
from samestep.trainer.checkpoint.resume import WHERE, changed_keys, damage, newest_whole
from samestep.trainer.export import directory
from samestep.trainer.export.model import is_current_export, step_to_export
from samestep.trainer.logs.predictions import title_of
from samestep.trainer.logs.records import read_records
from samestep.trainer.run.sources import recall_data
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Restored, Task, create_task
from samestep.trainer.tasks.model import is_quantised

log = logging.getLogger(__name__)


def check_same_model(task: Task) -> None:
    """Refuse a config that names another model than the run's, which `eval` and `predict` take."""
    config, run = task.config, task.config.run.folder
    if not (then := newest_manifest(run) or _saved_config(run)):
        return
    changed = changed_keys(then, config)
    names_its_export = Path(config.model.name or "").expanduser().resolve() == (run / "model").resolve()
    keys = [] if names_its_export or not changed.keys() & WHERE or _has_moved(task) else sorted(WHERE)
    names = {name.rpartition(":")[2] for name in (config.task, then["config"]["task"])}  # a class's file may move
    keys += ["task"] if len(names) > 1 else []
    if changes := [f"{key}: {changed[key]}" for key in keys if key in changed]:
        raise Refusal(
            "\n  ".join([f"{run} holds another model than the config names:", *changes])
            + "\nTo use the run's model, undo these changes. To use the one that is named, set another run.dir."
        )


def _has_moved(task: Task) -> bool:
    """Whether `model.name` holds the weights that the run began with. An export need not say which those were."""
    base = manifest.base_folder(task.config.run.folder)
    restored = Restored(base) if base.exists() else task.restored_from
    return create_task(task.config, type(task), restored).has_same_weights()


def _saved_config(run: Path) -> dict[str, Any]:
    """What stands for the manifest of a run whose checkpoints have been deleted."""
    with contextlib.suppress(Refusal):
        return {"config": dataclasses.asdict(load(run / "config.yaml"))}
    return {}


def name_of_eval_rows(source: Source, config: Config, step: int) -> str | None:
    """Rows that are not the run's own, or are not scored as those were, get a name of their own."""
    stored, own = newest_manifest(config.run.folder), fingerprint(source, config)
    changed = changed_keys(stored, config) if stored else {}
    settings = {key: value for key, value in changed.items() if key.startswith(("data.", "options."))}
    if then := stored.get("data", {}).get(source.name):
        is_own = is_same(then, own) and not settings
    else:
        records = read_records(config.run.folder / "metrics.jsonl")
        is_own = not any(record["step"] == step and f"{source.name}/loss" in record for record in records)
    return source.set_name if is_own else f"{title_of(source, config)}-{cache.key_of(own['sha256'], settings)[:4]}"


def trained_model(run: Path, mesh: Mesh) -> tuple[Path | None, Path | None, int]:
    """What to evaluate or to predict with: the exported folder or a checkpoint, and its step.

    Neither, if the run has not begun. Another process may be exporting, so all ranks go by one look of the leader's.
    """
    folder = run / "model"
    holds_model = directory.holds_model(folder)  # ahead of the note, which an export has once it has any file
    note, steps = directory.read_note(folder), manifest.saved_steps(run)
    # An adapter's base model may have changed, and the merged export of a run in 4 bits may not fit its device.
    avoids_export = note.get("step") in steps and ((folder / "adapter_config.json").exists() or _has_4_bits(run))
    seen = holds_model, note, steps, avoids_export, is_current_export(run, note, steps)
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
    return (base / shards.INDEX).exists() and is_quantised(shards.read_index(base))


def trained_task(config: Config, kind: type[Task] | None, mesh: Mesh) -> tuple[Task, Path | None, Path | None, int]:
    """The task for the run's export, else for its best or latest checkpoint, else for `model.name`; and the step."""
    run, config = config.run.folder, resume.config_of_run(config)
    exported, checkpoint, step = trained_model(run, mesh)
    untrained = f"{config.model.name or 'a new model'}, since {run} has no trained model"
    log.info("Using %s", exported or checkpoint or untrained)
    if checkpoint:
        model = manifest.config_of(manifest.read(checkpoint)).model  # its settings decide which parameters there are
        model = replace(config.model, config=model.config, train_only=model.train_only, lora=model.lora)
        task = create_task(replace(config, model=model), kind, resume.restored(checkpoint))
    else:
        task = create_task(config, kind, Restored(exported) if exported else None)
    if task.restored_from:
        check_same_model(task)
        if doubt := recall_data(task, ["train"], resume.trained_on(run)):
            refuse_unless_accepted(config, doubt, "Restore those files.")
    return task, exported, checkpoint, step
