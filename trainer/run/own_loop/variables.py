"""The values that a script has when it makes its Loop.

A sweep need not go through the command line: it may loop within one process, or set environment variables. If its
runs share a folder, all but the first would find that run finished, and report its result as their own.
"""

import argparse
import dataclasses
import hashlib
import os
import re
import time
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import psutil
from torch import nn

from samestep import own_code
from samestep.configs import Config
from samestep.configs.secrets import is_secret_name
from samestep.trainer.checkpoint.changes import refuse_unless_accepted
from samestep.wording import IMPORTANT, listed

_LEAST_TIME = 30  # seconds since the machine started
_MOST_ITEMS = 200  # of a collection of settings. A larger one is data


def checksums_of(frame: FrameType, settings: Any) -> dict[str, str]:
    """Checksums of the frame's variables, and of the globals and environment variables that its code names.

    The Loop's own `settings` are left out, since a resume may change many of them.
    """
    names = set(_names_in(frame.f_code))
    values = {name: frame.f_globals[name] for name in names & frame.f_globals.keys()} | dict(frame.f_locals)
    values |= {f"${name}": os.environ.get(name) for name in names if name.isupper() and name.isidentifier()}
    values["self"] = getattr(values.get("self"), "__dict__", 0)
    shown = (name for name in values if not name.startswith("_") and not is_secret_name(name.lstrip("$")))
    return {name: hashlib.sha256(repr([*_plain(values[name], settings)]).encode()).hexdigest()[:16] for name in shown}


def check_finished(config: Config, stored: dict[str, str], own: dict[str, str]) -> None:
    """Refuse a Loop that has no step left, if its variables have changed.

    A restarted job may well have more work after it.
    """
    finished = f"{config.run.folder} holds a finished run, so the loop takes no step"
    way = "For another experiment, give the Loop another dir."
    changed = sorted(name for name in stored.keys() & own.keys() if stored[name] != own[name])
    if changed and not own_code.is_restart():
        refuse_unless_accepted(config, f"{finished}, but that run had other values of {listed(changed)}.", way)
    IMPORTANT.warning(f"{finished}, and the model has that run's weights. If it is to train anew, give it another dir.")


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _plain(value: Any, skipped: Any, depth: int = 3) -> Iterator[float | str]:
    """A number, a text or a model's layers, or those within a list, a dict or an object of settings."""
    if isinstance(value, argparse.Namespace) or dataclasses.is_dataclass(type(value)):
        value = getattr(value, "__dict__", {})
    if isinstance(value, nn.Module):
        yield re.sub("0x[0-9a-f]+", "", repr(value))
    elif isinstance(value, int | float | str) and not _is_a_time(value):
        yield value
    elif isinstance(value, dict | list | tuple) and value is not skipped and len(value) <= _MOST_ITEMS and depth:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if not is_secret_name(str(key)):
                yield from _plain(item, skipped, depth - 1)


def _is_a_time(value: float | str) -> bool:
    """Whether a clock has shown it since this process began."""
    if isinstance(value, str) or value < _LEAST_TIME:
        return False
    age = time.time() - psutil.Process().create_time() + 2
    clocks = [time.time(), time.monotonic()] if value % 1 else [time.time()]
    return any(0 <= now - value < age for now in clocks)
