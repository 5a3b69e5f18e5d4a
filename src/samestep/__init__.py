"""State the global batch, and every machine takes the same optimizer step.

The names in `__all__`, and those of `samestep.tasks`, are the whole public interface. They load on first use, because
torch is slow to import.
"""

import gc
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from samestep.configs.errors import Failure, Refusal, Stopped
    from samestep.data.sources.examples import Size
    from samestep.launch.api import evaluate, predict, steps, train
    from samestep.launch.own_loop import Loop
    from samestep.trainer.logs.step_metrics import Report
    from samestep.trainer.tasks.task import Task

__all__ = ["Failure", "Loop", "Refusal", "Report", "Size", "Stopped", "Task", "evaluate", "predict", "steps", "train"]

_HOMES = {
    **dict.fromkeys(["Failure", "Refusal", "Stopped"], "configs.errors"),
    **dict.fromkeys(["evaluate", "predict", "steps", "train"], "launch.api"),
    "Loop": "launch.own_loop",
    "Report": "trainer.logs.step_metrics",
    "Size": "data.sources.examples",
    "Task": "trainer.tasks.task",
}


def __getattr__(name: str) -> Any:
    if name == "tasks":
        return importlib.import_module("samestep.tasks")
    if name not in _HOMES:
        raise AttributeError(f"module 'samestep' has no attribute {name!r}")
    collects = gc.isenabled()
    gc.disable()  # importing torch and transformers makes a million objects that all stay
    try:
        return getattr(importlib.import_module(f"samestep.{_HOMES[name]}"), name)
    finally:
        if collects:
            gc.enable()
