"""One pass of one micro-batch through the model, and what happens when it runs out of memory."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from samestep.configs.errors import Ending
from samestep.data.batches import map_tensors
from samestep.data.generators import Generator, held_by
from samestep.data.passes import Pass
from samestep.data.seeds import Stream
from samestep.data.sources.source import Source
from samestep.trainer.step import devices
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.randomness.draws import Drawers, Draws

_SIGNS = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


@dataclass
class OutOfMemory(Exception):
    cause: str
    finer: Plan | None  # with a lower budget. None if the micro-batch cannot be cut
    in_place: bool  # whether this rank can try the finer plan without the others


class Unforeseen(Exception):
    """A pass has done what the plan's traits do not cover. All ranks raise it, and the step has left no trace."""


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS))


class Running(NamedTuple):
    """The pass that is under way in this process."""

    micro: Pass
    draws: Draws
    #: What its loss will be multiplied by. A loss that takes a part of its gradient early, in fp16, has to apply this
    #: factor first, or small values would round to zero.
    loss_factor: float


# Outside any pass, as when a test or an export runs the model, it is an empty one.
_NO_PASS = Pass(np.zeros(1, dtype=np.int64), np.zeros(1, dtype=np.int64))
# Not a context variable, because a GPU's backward pass has a thread of its own.
_running = Running(_NO_PASS, Draws(_NO_PASS, Drawers(), devices.CPU), 1.0)


def running() -> Running:
    return _running


@contextlib.contextmanager
def under_way(draws: Draws, loss_factor: float = 1.0) -> Iterator[Draws]:
    """For the pass that these are the draws of, forward and backward."""
    global _running
    before, _running = _running, Running(draws.micro, draws, loss_factor)
    try:
        with draws.under_way():
            yield draws
    finally:
        _running = before


@contextlib.contextmanager
def over_the_step() -> Iterator[None]:
    """For a loss over the whole step, within a pass. Every rank has all rows there, and draws the same numbers."""
    micro, draws, _ = _running
    whole = Pass(micro.rows, micro.places, micro.seed, micro.step, plain=micro.plain, watched=True)
    with draws.suspended(), under_way(Draws(whole, draws.drawers, draws.device, Stream.STEP_LOSS)):
        yield


def without_draws() -> contextlib.AbstractContextManager[None]:
    """For code whose draws do not count, and which runs in only some passes."""
    return _running.draws.suspended()


@dataclass
class Collator:
    """Gives a pass its batch. What `collate` draws follows the examples too."""

    collate: Callable[[list[Any]], Any]
    pack: Callable[[list[Any], float], Any] | None = None

    def __call__(self, micro: Pass, examples: list[Any], share: float) -> Pass:
        return self.with_draws(micro, examples, share)[0]

    def with_draws(self, micro: Pass, examples: list[Any], share: float) -> tuple[Pass, Draws]:
        draws = Draws(micro, Drawers(held=self.held), devices.CPU, Stream.COLLATE)
        with draws.under_way():
            batch = self.pack(examples, share) if self.pack and micro.packed else self.collate(examples)
        return replace(micro, batch=batch, unforeseen=draws.unforeseen), draws

    @cached_property
    def held(self) -> list[Generator]:
        return held_by(self.collate)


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
