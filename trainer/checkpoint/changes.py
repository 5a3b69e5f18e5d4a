"""The code and the arguments that a run was trained with. A resume under others would be a mix of two experiments."""

import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from samestep import own_code
from samestep.configs import Config, Refusal
from samestep.configs.script import hints
from samestep.configs.secrets import masked_arguments
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.user_code import code_checksum

log = logging.getLogger(__name__)

_OF_THE_RANK = ("--local-rank=", "--local_rank=")  # as torch.distributed.launch adds it
_SETTINGS, _MOST_BYTES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin"), 2**20


def code_of(task: Task) -> dict[str, Any]:
    """What a manifest records of the task's code. The code is also kept for this job's restarts."""
    config, main = task.config, sys.modules[task.capabilities.module]
    file = own_code.file_of(main)
    values = config.model.name, *config.options.values(), *(config.eval.metrics if config.eval.best else ())
    named = (value.rpartition(":")[0] for value in values if isinstance(value, str))
    files = filter(None, [file, *(name for name in named if name.endswith(".py"))])
    folders = {Path(each).expanduser().resolve().parent for each in files}
    modules = own_code.modules_in(folders | own_code.folders_on_path()) if folders else {}
    own_code.keep_for_restarts(modules)
    arguments: list[str] | None = masked_arguments([word for word in sys.argv[1:] if not word.startswith(_OF_THE_RANK)])
    if not (task.capabilities.takes_arguments and file):  # a notebook's are those of its kernel
        arguments = None
    return {
        "source": code_checksum(main) if file else None,
        "modules": {
            name: own_code.checksum_of(path) for name, path in modules.items() if sys.modules[name] is not main
        },
        "arguments": arguments,
        "argument_files": {
            word: own_code.checksum_of(Path(word))
            for word in _parted(arguments or [])
            if word.endswith(_SETTINGS) and os.path.isfile(word) and os.path.getsize(word) < _MOST_BYTES
        },
    }


def _parted(arguments: list[str]) -> list[str]:
    """--rate=1 is --rate 1."""
    return [part for word in arguments for part in word.split("=", 1)]


def check_code(config: Config, stored: dict[str, Any], own: dict[str, Any]) -> None:
    """Each is compared only if the checkpoint has recorded it."""
    changes = []
    if stored["source"] not in (None, own["source"]):
        changes.append(f"{hints(config).code.format(task=config.task)} has changed")
    for name, checksum in stored["modules"].items():
        if own["modules"].get(name, checksum) != checksum:
            changes.append(f"the module {name} has changed")
    for name, checksum in (stored["argument_files"] or {}).items():
        if own["argument_files"].get(name, checksum) != checksum:
            changes.append(f"the file {name} has changed")
    if stored["arguments"] is not None and _parted(stored["arguments"]) != _parted(own["arguments"] or []):
        then, now = (shlex.join(each["arguments"] or []) or "none" for each in (stored, own))
        changes.append(f"the script's arguments were {then}, and are now {now}")
    if changes:
        step, what = stored["progress"]["step"], "; ".join(changes)
        refuse_unless_accepted(config, f"{config.run.folder} holds a run at step {step}, and since then {what}.")


def refuse_unless_accepted(config: Config, change: str, way: str = "For a new run, set another run.dir.") -> None:
    if not config.run.accept_changes:
        accept = hints(config).setting.format(key="run.accept_changes")
        raise Refusal(f"{change} {way} To go on all the same, {accept}.")
    log.info("%s That is accepted (run.accept_changes).", change)
