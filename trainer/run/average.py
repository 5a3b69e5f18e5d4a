"""An exponential moving average of the trained weights, as in torch's AveragedModel."""

import contextlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from samestep.compat import of_torch
from samestep.trainer.checkpoint import shards
from samestep.trainer.step.parallel import local

NAME = "ema"  # in a checkpoint
WEIGHTS = f"{NAME}/weights/"


class MovingAverage:
    def __init__(self, decay: float, trained: Mapping[str, Tensor]) -> None:
        self._decay, self._trained, self._updates = decay, trained, 0
        self._average = {name: parameter.detach().clone() for name, parameter in trained.items()}

    def update(self) -> None:
        """The first update copies the weights."""
        averages, weights = zip(*self._pairs(), strict=True)
        of_torch.foreach_lerp(averages, weights, 1 - self._decay if self._updates else 1.0)
        self._updates += 1

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for average, weight in self._pairs():
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(local(self._average[name]), local(weight.detach())) for name, weight in self._trained.items()]

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._average, "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average, self._updates = state["weights"], state["updates"]


def load_average(model: nn.Module, checkpoint: Path) -> None:
    """Put the checkpoint's average, if it has one, in place of the model's weights."""
    stored = shards.read_index(checkpoint)
    wanted = {f"{WEIGHTS}{name}": parameter.detach() for name, parameter in model.named_parameters()}
    if averaged := {path: parameter for path, parameter in wanted.items() if path in stored}:
        shards.load(averaged, checkpoint)
