"""The built-in tasks, and finding a task by the name in the config."""

import importlib

from samestep.configs.errors import Refusal, nearest
from samestep.trainer.task import Task

BUILT_IN = {"classification": "Classification", "causal_lm": "CausalLM"}


def find(name: str) -> type[Task]:
    if name not in BUILT_IN:
        raise Refusal(f"task is {name!r}. Did you mean {nearest(name, BUILT_IN)}?")
    found: type[Task] = getattr(importlib.import_module(f"{__name__}.{name}"), BUILT_IN[name])
    return found
