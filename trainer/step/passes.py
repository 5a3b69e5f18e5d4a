"""One pass of one micro-batch through the model, and what happens when it runs out of memory."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from samestep.configs.errors import Ending
from samestep.data.batches import map_tensors
from samestep.data.loader import Micro
from samestep.data.seeds import Stream, reseed
from samestep.data.sources.source import Source
from samestep.trainer.step import devices
from samestep.trainer.step.plan import Plan

_SIGNS = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


@dataclass
class OutOfMemory(Exception):
    cause: str
    finer: Plan | None  # with a lower budget. None if the micro-batch was a single group
    in_place: bool  # whether this rank can try the finer plan without the others


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS))


@contextlib.contextmanager
def seeded_pass(device: torch.device, seed: int, *position: int) -> Iterator[None]:
    """Dropout follows from the pass's position in the run, so a pass can be repeated and a run resumed."""
    with devices.seeded(device, reseed(seed, Stream.PASS, *position)):
        yield


def fits(run: Callable[[], Any], source: Source, micro: Micro) -> bool:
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
        shapes = map_tensors(lambda tensor: list(tensor.shape), micro.batch)
        error.add_note(f"In a {source.split} micro-batch of {len(micro.rows)} rows: {source.names(micro.rows)}")
        error.add_note(f"Its shapes: {str(shapes)[:400]}")
        if any(word in str(error) for word in ("shape", "size")):
            error.add_note(f"If the model folds several rows into one, set batch.group (now {source.group}) to match.")
        raise
    return True
