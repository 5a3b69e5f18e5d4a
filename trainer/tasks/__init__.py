"""The built-in tasks, and finding a task by the name in the config."""

import importlib

from samestep.configs.errors import Refusal, nearest
from samestep.configs.user_code import find_code, names_code
from samestep.trainer.task import Task

BUILT_IN = {
    "classification": "Classification",
    "causal_lm": "CausalLM",
    "seq2seq": "Seq2Seq",
    "ctc": "CTC",
    "image_lm": "ImageLM",
    "audio_visual": "AudioVisual",
}


def find(name: str) -> type[Task]:
    if name in BUILT_IN:
        found = getattr(importlib.import_module(f"{__name__}.{name}"), BUILT_IN[name])
    elif names_code(name):
        found = find_code(name, "task")
    else:
        raise Refusal(f"task is {name!r}. Did you mean {nearest(name, BUILT_IN)}? Your own is named as FILE.py:Class.")
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise Refusal(f"task is {name}, which is not a subclass of samestep.Task.")
    return found
