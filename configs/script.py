"""The config of a user's own script: what its Loop is given, and what the command line overrides."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samestep.configs.errors import Refusal
from samestep.configs.load import load, parse_override
from samestep.configs.schema import LAUNCHER, SCRIPT, Config, role_of
from samestep.configs.typed import dotted, nested

#: The task of a Loop's run, as its checkpoints record it.
LOOP = "samestep.Loop"


def load_script(script: Path, settings: Mapping[str, Any], overrides: Sequence[str]) -> Config:
    """`settings` has dotted keys. The run is named after `script`."""
    config = load(nested({"task": LOOP, "run.dir": f"runs/{script.stem}", **settings}), overrides)
    for key in [*settings, *(key for text in overrides for key, _ in dotted(parse_override(text)))]:
        if SCRIPT not in role_of(key):
            raise Refusal(
                f"{key} has no effect on a script, whose own code has the model, the data, the optimizer and the "
                "evaluation. Set it there. A script's own arguments go after --."
            )
    if key := next((key for key in settings if LAUNCHER in role_of(key)), ""):
        raise Refusal(f"{key} is needed before the script starts. Give it on the command line, as {key}=VALUE.")
    return config


def applies(key: str, config: Config) -> bool:
    """A script's own code decides much that a config would, such as the optimizer."""
    return config.task != LOOP or SCRIPT in role_of(key)


def settings_of(config: Config) -> dict[str, Any]:
    """The settings that apply, to show to users."""
    values = dataclasses.asdict(config)
    kept = {key: value for key, value in dotted(values) if key == "task" or applies(key, config)}
    return nested(kept) if config.task == LOOP else values


class Hints(NamedTuple):
    """The parts of messages that differ between a config and a script."""

    rate: str = "the learning rate (optim.lr)"
    setting: str = "set {key}=true"
    size: str = "Give the task a `size` method"
    collate: str = "its collate_fn as the task's `collate`"
    schedule: str = "The schedule is recomputed."
    start_from: str = "set model.name={model}"
    code: str = "the source of {task}"


_OF_A_SCRIPT = Hints(
    "the learning rate",
    'set {key}=true, as in `samestep train SCRIPT {key}=true` or settings={{"{key}": True}}',
    "Give the Loop a `size` function",
    "its collate_fn and its sampler as collate= and sampler=",
    "A kept scheduler goes on as it was saved.",
    "load {model} in the script",
    "the script",
)


def hints(config: Config) -> Hints:
    return _OF_A_SCRIPT if config.task == LOOP else Hints()
