"""What the body of a user's loop gets for each global batch."""

import math
from collections.abc import Callable
from typing import Any

from samestep.configs import Refusal
from samestep.data.loader import Share
from samestep.data.sources.source import Cursor
from samestep.trainer.step.loss import Loss, Outputs
from samestep.trainer.step.stepper import Result

Forward = Callable[[Any, Any], Outputs]  # of the model and a micro-batch


class Step:
    """One global batch. `number` and `epoch` count from 1."""

    def __init__(self, share: Share, backward: Callable[..., Any], cursor: Cursor, updates: int) -> None:
        self.number, self.epoch = share.index + 1, cursor.get("epoch", 0) + 1
        self.ends_epoch = share.cursor["epoch"] == self.epoch
        self._share, self._backward = share, backward
        self._result: Result | None = None
        self._cursor_before, self._updates_before = cursor, updates  # to take the step again, if it is left undone
        self._lr = math.nan
        self._logged: dict[str, float] = {}

    def backward(self, loss: Loss, outputs: Forward | None = None) -> Any:
        """Set each `.grad` to the gradient of the mean loss over the global batch, and return that mean.

        `loss(model, batch)` returns the SUM over a micro-batch, or a mapping of named sums of which "loss" is trained.
        For a mapping, a dict of means is returned. If the loss or a gradient is not finite, all gradients are None.
        A step may have several calls, as for a GAN. Each replaces the gradients.

        For a loss that couples examples, `outputs(model, batch)` gives tensors with an entry for each row. `loss` then
        gets those of the whole step in place of a batch, and returns the step's loss, which is not divided.
        """
        return self._backward(self, loss, outputs)

    def log(self, **values: Any) -> None:
        """Record numbers in metrics.jsonl and wandb, as train/NAME unless the name has a slash. Rank 0's are kept."""
        for name, value in values.items():
            try:
                number = float(value.full_tensor() if hasattr(value, "full_tensor") else value)
            except (TypeError, ValueError, RuntimeError):
                raise Refusal(f"step.log takes single numbers, but {name} is {str(value)[:80]}.") from None
            self._logged[name if "/" in name else f"train/{name}"] = number
