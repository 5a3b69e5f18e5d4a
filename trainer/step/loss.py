"""What a loss function returns: one sum over the micro-batch, or several by name."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from samestep.configs.errors import Refusal

Sums = Tensor | Mapping[str, Any]
Loss = Callable[[Any, Any], Sums]  # of the model and a micro-batch

TERMS = "terms"  # the name under which a loss function may return its count of terms


def named_sums(value: Any) -> dict[str, Tensor]:
    """The entry "loss" is the one that is trained."""
    given = value if isinstance(value, Mapping) else {"loss": value}
    if "loss" not in given:
        raise Refusal(f"The loss function returned {', '.join(map(str, given))}. Name the sum to train on 'loss'.")
    for name, total in given.items():
        is_number = total.numel() == 1 if isinstance(total, Tensor) else isinstance(total, int | float)
        if not is_number:
            found = f"a tensor of shape {list(total.shape)}" if isinstance(total, Tensor) else type(total).__name__
            raise Refusal(f"The loss function must return one number as {name!r}, the sum over the batch, not {found}.")
    return {str(name): torch.as_tensor(total).sum() for name, total in given.items()}
