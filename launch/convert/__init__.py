"""`samestep convert`: the command line of a Hugging Face example script or of TRL, as the equal samestep config."""

import textwrap
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from samestep.configs import Config, Refusal, familiar, yaml_text
from samestep.configs.load import load
from samestep.configs.secrets import is_secret_name
from samestep.configs.typed import leaves, nested
from samestep.launch.convert import deepspeed, scripts, training, trl
from samestep.launch.convert.command_line import parse
from samestep.launch.convert.draft import Draft
from samestep.trainer.logs.terminal import harmless


def convert(words: Sequence[str]) -> str:
    """YAML, with all that did not carry over as comments below it."""
    script, gpus, flags = parse(words)
    draft = Draft(flags)
    evaluates = str(flags.get("eval_strategy", "no")).lower() not in ("no", "false")
    (trl if script in trl.TASKS else scripts).choose_task(draft, script)
    deepspeed.fold_in(draft)
    training.translate(draft, gpus)
    for flag, key in familiar.RENAMED.items():
        if flag in draft.flags and not (
            key == "optim.warmup" and key in draft.settings and not draft.peek(flag, float)
        ):
            draft.settings[key] = draft.take(flag)
    if script in trl.TASKS:
        trl.name_data(draft, evaluates)
    else:
        scripts.name_data(draft)
    for flag, value in draft.flags.items():
        shown = f"--{flag}" if value is True or is_secret_name(flag) or "token" in flag else f"--{flag} {value}"
        if flag in familiar.NEEDLESS:
            draft.needless.append(f"--{flag}: {familiar.NEEDLESS[flag]}")
        else:
            draft.no_equal.append(shown)
    return yaml_text.write(_in_schema_order(draft.settings)) + _comments(draft)


def _in_schema_order(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings in the order of the schema, with each value as the schema reads it."""
    try:
        config = load(nested(settings))
    except Refusal as refusal:
        raise Refusal(f"These arguments give no valid config:\n{refusal}") from None
    ordered: dict[str, Any] = {}
    for leaf, _, _ in leaves(Config):
        ordered |= {key: value for key, value in settings.items() if key.startswith(f"{leaf}.")}
        if leaf in settings:
            value = attrgetter(leaf)(config)
            ordered[leaf] = int(value) if isinstance(value, float) and value.is_integer() else value
    return nested(ordered)


def _comments(draft: Draft) -> str:
    lines = []
    for heading, notes in {"Note": draft.notes, "No equal": draft.no_equal, "Not needed": draft.needless}.items():
        lines += ["", f"# {heading}:"] if notes else []
        for note in notes:
            text = " ".join(harmless(note).split())
            lines += textwrap.wrap(text, 110, initial_indent="#   ", subsequent_indent="#     ", break_on_hyphens=False)
    return "\n".join(lines)
