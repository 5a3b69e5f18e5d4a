"""The pass that is under way, and collating its batch."""

import contextlib
import copy
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from samestep.compat.attributes import replaced
from samestep.data.generators import Generator, Purpose, held_by, keeping_rng_state
from samestep.data.packing import sliced
from samestep.data.passes import WHOLE_STEP, Pass, Traits
from samestep.trainer.step import devices
from samestep.trainer.step.randomness.draws import Drawers, Draws


class Unforeseen(Exception):
    """A pass has done what the plan's traits do not cover. All ranks raise it, and the step has left no trace."""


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
    """Run the pass that these are the draws of, forward and backward."""
    global _running
    before, _running = _running, Running(draws.micro, draws, loss_factor)
    try:
        with draws.under_way():
            yield draws
    finally:
        _running = before


def traced(tiled: bool) -> contextlib.AbstractContextManager[None]:
    """Run a pass on fake tensors, which draws nothing."""
    return replaced(sys.modules[__name__], "_running", _running._replace(micro=replace(_NO_PASS, tiled=tiled)))


@contextlib.contextmanager
def over_the_step() -> Iterator[None]:
    """Run a loss over the whole step, within a pass. Every rank has all rows there, and draws the same numbers."""
    micro, draws, _ = _running
    traits = Traits(together=WHOLE_STEP)
    whole = Pass(
        micro.rows, micro.places, micro.seed, micro.step, traits=traits, unoptimised=micro.unoptimised, watched=True
    )
    with draws.suspended(), under_way(Draws(whole, draws.drawers, draws.device, Purpose.STEP_LOSS)):
        yield


def without_draws() -> contextlib.AbstractContextManager[None]:
    """Run code whose draws do not count, and which runs in only some passes."""
    return _running.draws.suspended()


@dataclass
class Collator:
    """Gives a pass its batch. What `collate` draws follows the examples too."""

    collate: Callable[[list[Any]], Any]
    pack: Callable[[list[Any], float], Any] | None = None
    _held: list[Generator] | None = None

    def __call__(self, micro: Pass, examples: list[Any], share: float) -> Pass:
        return self.with_draws(micro, examples, share)[0]

    def with_draws(self, micro: Pass, examples: list[Any], share: float) -> tuple[Pass, Draws]:
        if self._held is None:
            with keeping_rng_state(held_by(self.collate)):  # it may make its generator when it first needs it
                self.collate(copy.deepcopy(examples))
            self._held = held_by(self.collate)
        draws = Draws(micro, Drawers(held=self._held), devices.CPU, Purpose.COLLATE)
        with draws.under_way():
            batch = (
                sliced(self.pack(examples, share), micro.slice)
                if self.pack and micro.packed
                else self.collate(examples)
            )
        return replace(micro, batch=batch, unforeseen=draws.unforeseen, rng_state=draws.rng_state), draws
