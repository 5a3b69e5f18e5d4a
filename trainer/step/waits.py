"""How long this rank waits for the others. It is measured in the device's own time, without waiting for the device."""

import torch

from samestep.compat import of_torch
from samestep.trainer.step.devices import Moment
from samestep.trainer.step.mesh import Mesh


class Waits:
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
