"""Keeping tokens and keys out of all that samestep writes.

A config is saved, sent to wandb and frozen for SLURM, so one that holds a secret is refused.
"""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from samestep.configs.errors import Refusal

_NAME = r"(?:(?:hf|hub|auth|access|api)_?token|(?:api|access|secret)_?key|secret|passw(?:or)?d)"
_KEY = re.compile(rf"token|(?:\w+_)?{_NAME}", re.I)
_VARIABLE = rf"\w*(?:_TOKEN|{_NAME.upper()})"
_SPECIAL_TOKEN = r"<[^<>\s]*>|\[[^\[\]\s]*\]"  # a tokenizer's, such as <|endoftext|> or [MASK]
_SHAPES = [
    r"\bhf_[A-Za-z0-9]{30,}",
    r"\bwandb_v1_\w{20,}",
    r"\bwandb login\b.*\b[0-9a-f]{40}\b",
    r"(?<=://)[^/\s:@]+:[^/\s@$]+(?=@(?!sha\d+:))",  # a password in a URL, but not an image's tag and digest
    rf"\b{_VARIABLE}=[\"']?(?!{_SPECIAL_TOKEN})[^\s\"'$`,]{{8,}}",
]


def is_secret_name(name: str) -> bool:
    return bool(_KEY.fullmatch(name))


def masked(text: str) -> str:
    """The text without what looks like a token, and without those that the environment holds."""
    for name, value in os.environ.items():
        if len(value) >= 12 and re.fullmatch(_VARIABLE, name) and not re.match(f"/|{_SPECIAL_TOKEN}", value):
            text = text.replace(value, "***")
    return re.sub("|".join(_SHAPES), "***", text)


def masked_arguments(words: Sequence[str]) -> list[str]:
    """A command line, also without the values of options such as --api-key."""
    found, is_value = [], False
    for word in words:
        name, equals, _ = word.partition("=")
        is_secret = is_secret_name(name.lstrip("-").replace("-", "_").rpartition(".")[2])
        found.append("***" if is_value else f"{name}=***" if is_secret and equals else masked(word))
        is_value = is_secret and not equals and word.startswith("-")
    return found


def refuse_secrets(values: Mapping[str, Any]) -> None:
    for key in _holders(values, ""):
        raise Refusal(
            f"{key} holds a token or a key, and a config is saved with the run and sent to wandb. Remove it and "
            "export it in your shell, as HF_TOKEN or WANDB_API_KEY for example. SLURM jobs inherit that."
        )


def _holders(value: Any, key: str) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _holders(item, f"{key}.{name}".lstrip("."))
    elif isinstance(value, list):
        for item in value:
            yield from _holders(item, key)
    elif isinstance(value, str) and (masked(value) != value or _named_as_secret(key.rpartition(".")[2], value)):
        yield key


def _named_as_secret(name: str, value: str) -> bool:
    """A plain `token` may also be a piece of text."""
    if name.lower() == "token":
        return bool(re.fullmatch(r"(?=.*\d)(?=.*[A-Za-z])[\w.+/=-]{6,}", value, re.ASCII))
    return bool(value) and is_secret_name(name)
