"""The config of a user's own script: what its Loop is given, and what the command line overrides."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samestep.configs.errors import Refusal
from samestep.configs.load import load, parse_override
from samestep.configs.schema import Config
from samestep.configs.typed import dotted, nested

#: The task of a Loop's run, as its checkpoints record it.
LOOP = "samestep.Loop"

_OF_THE_LAUNCHER = ("run.restarts.", "slurm.")
_APPLICABLE = (
    *("seed.", "device.", "precision.", "model.train_only.", "model.batch_norm.", "model.export_dtype."),
    *("data.shuffle.", "data.workers.", "data.max_rows.", "data.skip_bad.", "data.ignore."),
    *("batch.", "run.", "log.", "checkpoint.", "memory."),
    *("eval.best.", "eval.patience.", "wandb.", "slurm."),
)


def load_script(script: Path, settings: Mapping[str, Any], overrides: Sequence[str]) -> Config:
    """`settings` has dotted keys. The run is named after `script`."""
    config = load(nested({"task": LOOP, "run.dir": f"runs/{script.stem}", **settings}), overrides)
    for key in [*settings, *(key for text in overrides for key, _ in dotted(parse_override(text)))]:
        if not f"{key}.".startswith(_APPLICABLE):
            raise Refusal(
                f"{key} has no effect on a script, whose own code has the model, the data, the optimizer and the "
                "evaluation. Set it there. A script's own arguments go after --."
            )
    if key := next((key for key in settings if f"{key}.".startswith(_OF_THE_LAUNCHER)), ""):
        raise Refusal(f"{key} is needed before the script starts. Give it on the command line, as {key}=VALUE.")
    return config


def settings_of(config: Config) -> dict[str, Any]:
    """To show to users. Those of a script leave out what its own code decides, such as the optimizer."""
    values = dataclasses.asdict(config)
    if config.task != LOOP:
        return values
    return nested({key: value for key, value in dotted(values) if f"{key}.".startswith(("task.", *_APPLICABLE))})
