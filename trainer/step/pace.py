"""How fast each rank works, and how long it waits. Both are in the device's own time, with no wait for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from samestep.compat import of_torch
from samestep.data.cut import Limits
from samestep.data.loader import Share
from samestep.trainer.step.devices import Moment
from samestep.trainer.step.mesh import Mesh

_WINDOW, _LEAST_SECONDS = 8, 1.0  # steps, and seconds of forward passes, from which speeds are judged
_SLOWER, _STILL_SLOWER = 1.25, 1.12  # times the usual rank's time, to get fewer rows and to keep that
_STEADY = 0.2  # the share of steps in which a slow rank may keep up
_WORTH_CHANGING = 0.08  # of a speed
_SLOWEST = 0.1  # so that a rank still gets rows, by which it is timed


class Pace:
    """Each rank's speed, from the time of its forward passes for what the cut has planned them to cost.

    That cost is only a model. So while the ranks count as even, they take turns at the shares, and the model's errors
    cancel. Sharded ranks wait for each other in every block, so only the blocks' own work is timed there.
    """

    def __init__(self, mesh: Mesh, blocks: Sequence[nn.Module]) -> None:
        self._mesh, self._has_blocks = mesh, bool(blocks)
        self._spans: list[tuple[Moment, Moment]] = []
        self._began: Moment | None = None
        self._is_timing = False
        self._steps: list[tuple[float, float]] = []  # the seconds and the cost of each
        for block in blocks:
            block.register_forward_pre_hook(lambda *_: self._begin())  # after FSDP's, which waits for the weights
            block.register_forward_hook(lambda *_: self._end(), prepend=True)

    def begin_forward(self, counts: bool) -> None:
        self._is_timing = counts and self._mesh.ranks > 1
        if not self._has_blocks:
            self._begin()

    def end_forward(self) -> None:
        self._end()
        self._is_timing = False

    def _begin(self) -> None:
        self._began = Moment(self._mesh.device) if self._is_timing else None

    def _end(self) -> None:
        if self._began:
            self._spans.append((self._began, Moment(self._mesh.device)))
        self._began = None

    def speeds(self, share: Share, limits: Limits) -> tuple[float, ...] | None:
        """All ranks call it after each step. New speeds, if they have changed; none at all stand for even ranks."""
        spans, self._spans = self._spans, []
        if self._mesh.ranks == 1 or not limits.may_follow_speeds:
            return None
        cost = sum(micro.tokens + limits.overhead for micro in share.passes if not (micro.filler or micro.slice))
        self._steps.append((sum(start.seconds_until(end) for start, end in spans), cost))
        if len(self._steps) % _WINDOW:
            return None
        seconds, costs = np.array(self._mesh.gather(self._steps)).transpose(2, 0, 1)  # ranks x steps
        if seconds.sum(axis=1).max() < _LEAST_SECONDS:
            del self._steps[: -100 * _WINDOW]
            return None
        self._steps = []
        return new_speeds(seconds, costs, limits.speeds)


def new_speeds(seconds: Any, costs: Any, known: tuple[float, ...]) -> tuple[float, ...] | None:
    """Both arrays are ranks x steps. None if the `known` speeds still hold."""
    is_whole = ((seconds > 0) & (costs > 0)).all(axis=0)
    if 2 * is_whole.sum() < len(is_whole):
        return None
    rates = seconds[:, is_whole] / costs[:, is_whole]
    slowness, before = rates / np.quantile(rates, 0.5, axis=0, method="lower"), np.array(known or [1.0] * len(rates))
    usual = np.median(slowness, axis=1)
    is_slow = np.where(before < 1, usual > _STILL_SLOWER, np.quantile(slowness, _STEADY, axis=1) > _SLOWER)
    speeds = np.where(is_slow, (1 / usual).clip(min=_SLOWEST), 1).round(2)
    if np.abs(speeds / before - 1).max() < _WORTH_CHANGING:
        return None
    return tuple(speeds.tolist()) if is_slow.any() else ()


class Waits:
    """How long this rank waits for the others after its last pass."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._spans: list[tuple[Moment, Moment]] = []
        self._done: Moment | None = None

    def watch(self, loss: torch.Tensor) -> None:
        """Note when the backward pass of `loss` has done this rank's own work, before DDP waits for the exchange."""

        def note() -> None:
            self._done = Moment(self._mesh.device)

        if loss.requires_grad:
            loss.register_hook(lambda _: of_torch.after_backward(note))

    def met(self) -> None:
        if self._done is not None and self._mesh.ranks > 1:
            self._spans.append((self._done, Moment(self._mesh.device)))

    def take(self) -> float:
        """The seconds since the last call."""
        spans, self._spans = self._spans, []
        return sum(start.seconds_until(end) for start, end in spans)
