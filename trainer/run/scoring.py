"""Making sure that `eval` and `predict` take the model that is meant, and that other rows do not pass for the run's."""

import contextlib
import dataclasses
from pathlib import Path
from typing import Any

from samestep.configs import Config, Refusal
from samestep.configs.load import load
from samestep.data import cache
from samestep.data.sources.fingerprint import fingerprint, is_same
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint import manifest
from samestep.trainer.run.logs.records import read_records, title_of
from samestep.trainer.run.resume import WHERE, changed_keys, newest_manifest
from samestep.trainer.tasks import BUILT_IN, Restored, Task, create_task


def check_same_model(task: Task) -> None:
    """For `eval` and `predict`, which take the run's model whatever the config names."""
    config, run = task.config, task.config.run.folder
    if not (then := newest_manifest(run).get("config") or _saved_config(run)):
        return
    changed = changed_keys(then, dataclasses.asdict(config))
    names_its_export = Path(config.model.name or "").expanduser().resolve() == (run / "model").resolve()
    keys = [] if names_its_export or not changed.keys() & WHERE or _has_moved(task) else sorted(WHERE)
    keys += ["task"] if {config.task, then["task"]} & BUILT_IN.keys() else []
    if changes := [f"{key}: {changed[key]}" for key in keys if key in changed]:
        raise Refusal(
            "\n  ".join([f"{run} holds another model than the config names:", *changes])
            + "\nTo use the run's model, undo these changes. To use the one that is named, set another run.dir."
        )


def _has_moved(task: Task) -> bool:
    """Whether `model.name` holds the weights that the run began with. An export need not say which those were."""
    base = manifest.base_folder(task.config.run.folder)
    return create_task(
        task.config, type(task), Restored(base) if base.exists() else task.restored_from
    ).has_same_weights()


def _saved_config(run: Path) -> dict[str, Any]:
    """Of a run whose checkpoints have been deleted."""
    with contextlib.suppress(Refusal):
        return dataclasses.asdict(load(run / "config.yaml"))
    return {}


def name_of_eval_rows(source: Source, config: Config, step: int) -> str | None:
    """None if they are the run's own, and are scored as its own were. Others are logged under this name."""
    stored, own = newest_manifest(config.run.folder), fingerprint(source, config)
    changed = changed_keys(stored["config"], dataclasses.asdict(config)) if stored else {}
    settings = {key: value for key, value in changed.items() if key.startswith(("data.", "options."))}
    if then := stored.get("data", {}).get("eval"):
        is_own = is_same(then, own) and not settings
    else:
        records = read_records(config.run.folder / "metrics.jsonl")
        is_own = not any(record["step"] == step and "eval/loss" in record for record in records)
    return None if is_own else f"{title_of(source, config)}-{cache.key_of(own['sha256'], settings)[:4]}"
