"""The code and the arguments that a run was trained with. A resume under others would be a mix of two experiments."""

import logging
import os
import shlex
import sys
from pathlib import Path
from typing import Any

from samestep import own_code
from samestep.configs import Config, Refusal
from samestep.configs.script import LOOP
from samestep.configs.secrets import masked_arguments
from samestep.trainer.tasks import Task, is_built_in
from samestep.trainer.tasks.user_code import code_checksum

log = logging.getLogger(__name__)

_OF_THE_RANK = ("--local-rank=", "--local_rank=")  # as torch.distributed.launch adds it
_SETTINGS, _MOST_BYTES = (".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin"), 2**20


def code_of(task: Task) -> dict[str, Any]:
    """For the manifest. The code is also kept for this job's restarts."""
    config, is_script = task.config, task.config.task == LOOP
    main = sys.modules["__main__" if is_script else type(task).__module__]
    file = getattr(main, "__file__", None) if is_script or not is_built_in(task) else None
    named = (
        value.rpartition(":")[0] for value in (config.model.name, *config.options.values()) if isinstance(value, str)
    )
    files = filter(None, [file, *(name for name in named if name.endswith(".py"))])
    folders = {Path(each).expanduser().resolve().parent for each in files}
    modules = own_code.modules_in(folders | own_code.folders_on_path()) if folders else {}
    own_code.keep_for_restarts(modules)
    arguments: list[str] | None = masked_arguments([word for word in sys.argv[1:] if not word.startswith(_OF_THE_RANK)])
    if not (is_script and file):  # a notebook's are those of its kernel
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
    if stored.get("source") not in (None, own["source"]):
        changes.append("the script has changed" if config.task == LOOP else f"the source of {config.task} has changed")
    for name, checksum in stored.get("modules", {}).items():
        if own["modules"].get(name, checksum) != checksum:
            changes.append(f"the module {name} has changed")
    for name, checksum in stored.get("argument_files", {}).items():
        if own["argument_files"].get(name, checksum) != checksum:
            changes.append(f"the file {name} has changed")
    if stored.get("arguments") is not None and _parted(stored["arguments"]) != _parted(own["arguments"] or []):
        then, now = (shlex.join(each["arguments"] or []) or "none" for each in (stored, own))
        changes.append(f"the script's arguments were {then}, and are now {now}")
    if changes:
        step, what = stored["progress"]["step"], "; ".join(changes)
        refuse_unless_accepted(config, f"{config.run.folder} holds a run at step {step}, and since then {what}.")


def refuse_unless_accepted(config: Config, change: str, way: str = "For a new run, set another run.dir.") -> None:
    if not config.run.accept_changes:
        where = ", as in `samestep train SCRIPT run.accept_changes=true` or in the Loop's settings" * (
            config.task == LOOP
        )
        raise Refusal(f"{change} {way} To go on all the same, set run.accept_changes=true{where}.")
    log.info("%s That is accepted (run.accept_changes).", change)
