"""Settings of the whole process."""

import ctypes
import gc
import importlib
import os
import signal
import sys

from samestep.configs import Config

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """Have Linux kill this process when its parent ends, even by KILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def import_quickly(*modules: str) -> None:
    """Importing torch and transformers makes a million objects that all stay. The collector need not visit them."""
    gc.disable()
    try:
        quieten_libraries()
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def libraries_of(config: Config) -> list[str]:
    """The large ones that a job is going to import."""
    pretrained = ["transformers.modeling_utils", "transformers.masking_utils"] if config.model.name else []
    return ["torch._dynamo", *pretrained, *(["peft"] if config.model.lora.rank else [])]  # optimizers import _dynamo


def quieten_libraries() -> None:
    """samestep says itself what matters of their notices."""
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    os.environ.setdefault("DATASETS_VERBOSITY", "error")
    os.environ.setdefault("HF_DATASETS_DISABLE_PROGRESS_BARS", "1")
