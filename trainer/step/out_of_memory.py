"""Telling that a pass has run out of memory from any other error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samestep.configs.errors import Ending
from samestep.data.batches import map_tensors
from samestep.data.passes import Pass
from samestep.data.sources.source import Source
from samestep.trainer.step.plan import Plan

_SIGNS = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
_SIGNS_OF_NCCL = ("Failed to CUDA calloc", "Failed to CUDA malloc", "Failed to CUDA host alloc")


@dataclass
class OutOfMemory(Exception):
    cause: str
    finer: Plan | None  # with a lower budget, or shallower checks. None if there is neither
    in_place: bool  # whether this rank can try the finer plan without the others


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS + _SIGNS_OF_NCCL))


def fits(run: Callable[[], Any], source: Source, micro: Pass) -> bool:
    """Call `run`, and say whether memory sufficed. Any other error gets a note that names the micro-batch.

    It returns instead of raising, because a traceback would keep the failed pass's activations alive.
    """
    try:
        run()
    except Ending:
        raise
    except Exception as error:
        if is_out_of_memory(error):
            return False
        name_the_pass(error, source, micro)
        raise
    return True


def name_the_pass(error: Exception, source: Source, micro: Pass) -> None:
    shapes = map_tensors(lambda tensor: list(tensor.shape), micro.batch)
    error.add_note(f"In a {source.split} micro-batch of {len(micro.rows)} rows: {source.names(micro.rows)}")
    error.add_note(f"Its shapes: {str(shapes)[:400]}")
    if any(word in str(error) for word in ("shape", "size")):
        error.add_note(f"If the model folds several rows into one, set batch.group (now {source.group}) to match.")
