"""The built-in tasks, and finding a task by the name in the config."""

import importlib

from samestep.configs.errors import Refusal, did_you_mean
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
        raise Refusal(
            f"There is no task {name!r}.{did_you_mean(name, BUILT_IN)} "
            f"The built-in tasks are {', '.join(BUILT_IN)}. Name a task of your own as FILE.py:Class."
        )
    if not (isinstance(found, type) and issubclass(found, Task)):
        raise Refusal(f"task is {name}, which is not a subclass of samestep.Task.")
    return found
