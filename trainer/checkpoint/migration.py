"""What earlier releases stored, converted to today's form as it is read. No other module knows an old format.

Format 1 is that of release 0.1. Release 0.2 wrote format 2, to which keys have been added since.
"""

import contextlib
import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.configs import Config, Refusal, yaml_text
from samestep.configs.schema import AS_BEFORE
from samestep.data.cache import sha256_of
from samestep.wording import IMPORTANT

if TYPE_CHECKING:  # `samestep status` reads manifests without torch
    from samestep.data.sources.source import Source

_RENAMED = {
    "scored_step": "eval_step",
    "scores": "metrics",
    "best_score": "best_value",
    "scored_since_best": "evals_since_best",
    "wandb_id": "run_id",
    "plain": "unoptimised",
    "shares": "reuses_prefixes",
    "streams": "generators",
}
_LIMITS = ("max_length", "max_target_length")
_SMALL = 2**20  # bytes


def of_manifest(stored: dict[str, Any]) -> dict[str, Any]:
    """`open_keys` are those that the run could not set when it began, and may need now."""
    if "progress" not in stored:  # that of base/
        return stored
    config, progress = stored["config"], _renamed(stored["progress"])
    if "loss_sum" in progress:
        progress["sums"] = {"loss": progress.pop("loss_sum")}
    if not isinstance(progress["loss_terms"], dict):
        progress["loss_terms"] = {"loss": progress["loss_terms"]}
    open_keys = [] if "together" in config["batch"] else ["batch.together", "data.pixel_range"]
    if open_keys and config["model"].get("batch_norm", "auto") == "auto":
        open_keys.append("model.batch_norm")
    config = _filled(config | {"data": {"ignore": [AS_BEFORE]} | config["data"]}, dataclasses.asdict(Config()))
    absent: dict[str, Any] = dict.fromkeys(["source", "arguments", "argument_files", "learnt"]) | {
        "modules": {},
        "variables": {},
    }
    if learnt := stored.get("learnt"):
        stored = stored | {"learnt": _renamed(learnt) | {"traits": _renamed(learnt["traits"])}}
    return absent | stored | {"config": config, "progress": progress, "open_keys": open_keys}


def _renamed(values: dict[str, Any]) -> dict[str, Any]:
    return {_RENAMED.get(key, key): value for key, value in values.items()}


def _filled(values: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """A key that is newer than the checkpoint had its default there."""
    sections = (name for name in values.keys() & defaults.keys() if isinstance(defaults[name], dict))
    return defaults | values | {name: _filled(values[name], defaults[name]) for name in sections}


def of_cursor(cursor: dict[str, Any], step: int, source: "Source") -> dict[str, Any]:
    """Format 1 has only the number of steps."""
    if not step or (cursor and "steps" not in cursor):
        return cursor
    epoch, taken = divmod(cursor.get("steps", step), source.steps_per_epoch or 1)
    return {"epoch": epoch, "group": taken * source.batch_size // source.group}


def outlines_of(tensors: Iterable[str]) -> dict[str, Any]:
    """The `state.json` of format 1, which has only the tensors optimizer/PARAMETER/KEY, and no parameter groups."""
    states: dict[str, list[Any]] = {}
    for path in tensors:
        if path.startswith("optimizer/") and path.count("/") == 2:
            _, parameter, key = path.split("/")
            states.setdefault(parameter, []).append([key, {"tensor": path}])
    groups: list[Any] = [[name, {"list": []}] for name in ("param_groups", "first_param_groups")]
    return {"optimizer": {"dict": [*([name, {"dict": state}] for name, state in states.items()), *groups]}}


def carried_over(config: Config, then: Config | None) -> Config:
    """A run from before `data.ignore` and the `auto` limits goes on as it began, where the config names no limit."""
    now = config.data
    kept: dict[str, Any] = {"ignore": [name for name in now.ignore if name != AS_BEFORE]}
    if then and AS_BEFORE in then.data.ignore:
        kept["ignore"].append(AS_BEFORE)
        kept |= {name: getattr(then.data, name) for name in _LIMITS if getattr(now, name) == "auto"}
    return dataclasses.replace(config, data=dataclasses.replace(now, **kept))


def warn_of_new_columns(then: dict[str, Any], now: dict[str, Any], step: int) -> None:
    if now.get("optional") and "optional" not in then:
        IMPORTANT.warning(
            f"Up to step {step}, this run ignored columns such as tools, system, offset and duration. From here on "
            "they are used."
        )


def is_unlisted_export(note: dict[str, Any], path: Path) -> bool:
    """The note of format 1 lists no files. Large ones are its weights, since people edit only small ones."""
    return bool(note) and "files" not in note and path.stat().st_size > _SMALL


def config_checksums(path: Path, starts: list[dict[str, Any]]) -> list[str]:
    """Of config.yaml, as each start wrote it. Format 1 has none, but its file is one without comments."""
    known = [start["config_sha256"] for start in starts if "config_sha256" in start]
    with contextlib.suppress(OSError, ValueError, Refusal):
        text = path.read_text("utf-8")
        if starts and not known and yaml_text.write(yaml_text.parse(text, str(path))) == text:
            return [sha256_of(path)]
    return known
