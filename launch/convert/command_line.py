"""Taking a command line apart: the launcher with its GPUs, the script, and the script's flags."""

import json
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from samestep.configs import Refusal, yaml_text
from samestep.text_files import read_text

_PER_NODE, _NODES = ("gpus", "nproc_per_node", "num_gpus"), ("nnodes", "num_nodes")
_OF_TRL = "sft", "dpo"
_OF_LAUNCHERS = "num_processes", "num_machines", "include", "master_port", "master_addr", "standalone", "multi_gpu", "m"


def parse(given: Sequence[str]) -> tuple[str, int | None, dict[str, Any]]:
    """The script's name, which may be empty, its GPUs in all, and its flags.

    `given` is the words of a command, or the command in one word, or a shell script or JSON file that holds it.
    """
    words = [word for word in given if word != "--"]
    if words[:1] == ["--gpus"]:
        words = words[2:] + words[:2]
    words = _words(words)
    at = next((at for at in range(len(words)) if _names_script(words, at)), None)
    before, after = (words[:at], words[at + 1 :]) if at is not None else ([], words)
    stored = read_json(after.pop(0)) if after and after[0].endswith(".json") else {}
    launcher, (stray, flags) = _flags(before)[1], _flags(after)
    if at is not None and Path(words[at]).stem in _OF_TRL:  # which takes a file, and the launcher's flags among its own
        stored = _read_yaml(str(flags.pop("config"))) if "config" in flags else stored
        flags = stored | flags
        launcher |= {name: flags.pop(name) for name in ("num_processes", "num_machines") if name in flags}
        stored = {}
    flags = {name: value for name, value in stored.items() if value is not None} | flags
    if stray or not flags:
        found = f"{stray[0]!r} is not a flag. " if stray else ""
        raise Refusal(
            f"{found}Give the whole command, with its flags, as in: samestep convert trl sft --dataset_name a/b"
        )
    gpus = _gpus({"gpus": flags.pop("gpus")} if "gpus" in flags else launcher, " ".join(before))
    others = {name: value for name, value in launcher.items() if name not in (*_PER_NODE, *_NODES, *_OF_LAUNCHERS)}
    return Path(words[at].replace("\\", "/")).stem if at is not None else "", gpus, others | flags


def _names_script(words: list[str], at: int) -> bool:
    return words[at].endswith(".py") or (words[at] in _OF_TRL and at > 0 and Path(words[at - 1]).name == "trl")


def _read_yaml(name: str) -> dict[str, Any]:
    if not isinstance(values := yaml_text.parse(read_text(Path(os.path.expanduser(name))), name), dict):
        raise Refusal(f"{name} must hold `key: value` lines.")
    return {key: value for key, value in values.items() if key != "env" and value is not None}  # that may hold tokens


def read_json(name: str) -> dict[str, Any]:
    try:
        values = json.loads(read_text(Path(os.path.expanduser(name))))
    except json.JSONDecodeError as error:
        raise Refusal(f"{name}, line {error.lineno}, is not JSON: {error.msg}.") from None
    except RecursionError:
        values = None
    if not isinstance(values, dict):
        raise Refusal(f"{name} must hold one JSON object of arguments.")
    return values


def _words(given: list[str]) -> list[str]:
    if not given or (given[0].endswith((".py", ".json")) and " " not in given[0]):
        return given
    if given[0].endswith((".sh", ".sbatch", ".txt", ".bat")) and " " not in given[0]:
        return _command_in(read_text(Path(os.path.expanduser(given[0]))), given[0]) + given[1:]
    return _command_in(given[0], "The command") + given[1:] if re.search(r"\s", given[0]) else given


def _command_in(text: str, origin: str) -> list[str]:
    """The one line of a shell script that starts a Python script, with the script's own variables put in."""
    variables: dict[str, str] = {}
    commands = []

    def value_of(found: re.Match[str]) -> str:
        return variables.get(found[1], found[0])

    for line in re.sub(r"[\\^][ \t]*\r?\n", " ", text).splitlines():
        line = re.sub(r"\$\{?(\w+)\}?", value_of, line)
        try:  # a backslash within a word is a Windows path's
            words = shlex.split(re.sub(r"(?<=[\w:.])\\(?=\w)", "/", line.lstrip("!")), comments=True)
        except ValueError as error:
            raise Refusal(f"{origin} cannot be read: {error} in {line.strip()[:60]!r}.") from None
        if words and all(re.match(r"\w+=|export$", word) for word in words):
            variables |= dict(word.split("=", 1) for word in words if word != "export")
        elif any(_names_script(words, at) or word.startswith("--model_name") for at, word in enumerate(words)):
            commands.append(words[: next((at for at, w in enumerate(words) if re.match(r"\d?>|\||&", w)), None)])
    if len(commands) != 1:
        raise Refusal(f"{origin} starts {len(commands)} Python scripts. Give the one command to convert.")
    visible = [f"{name}={value}" for name, value in variables.items() if name == "CUDA_VISIBLE_DEVICES"]
    return visible + commands[0]


def _flags(words: list[str]) -> tuple[list[str], dict[str, Any]]:
    """The words before any flag, and the flags. One without a value is true."""
    stray: list[str] = []
    found: dict[str, list[str]] = {}
    values = stray
    for word in words:
        if re.match(r"--?[a-zA-Z]", word):
            name, equals, value = word.lstrip("-").partition("=")
            values = found[name.replace("-", "_")] = [value] if equals else []
        else:
            values.append(word)
    return stray, {name: True if not own else own[0] if len(own) == 1 else own for name, own in found.items()}


def _gpus(launcher: dict[str, Any], text: str) -> int | None:
    def number(*names: str) -> int | None:
        return next((int(launcher[name]) for name in names if str(launcher.get(name)).isdigit()), None)

    listed = launcher.get("include") or "".join(re.findall(r"CUDA_VISIBLE_DEVICES=(\S+)", text)[-1:])
    counted = sum(len(re.findall(r"\d+", host.rpartition(":")[2])) for host in str(listed).split("@"))
    per_node = number(*_PER_NODE) or counted
    return number("num_processes") or per_node * (number(*_NODES) or 1) or None
