"""What a loss function returns: sums over a micro-batch, or its outputs for a loss over the whole step."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.compat.of_torch import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_unflatten
from samestep.configs.errors import Refusal
from samestep.data.sources.examples import Ints

Sums = Tensor | Mapping[str, Any]
Loss = Callable[[Any, Any], Sums]  # of the model and a micro-batch

TERMS = "terms"  # the name under which a loss function may return its count of terms
Outputs = Any  # a tensor, or several in dicts and tuples. The first dimension has an entry for each row, or each group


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


def weighted_sum(outputs: Outputs) -> Tensor:
    """A sum over rows that depends on every value of the outputs."""
    parts = (part.reshape(len(part), -1).float() for part in flattened(outputs)[0] if part.is_floating_point())
    terms = [(part.nan_to_num(0, 0, 0) * torch.arange(part.shape[1], device=part.device).cos()).sum() for part in parts]
    return torch.stack(terms).sum()


def flattened(outputs: Outputs) -> tuple[list[Tensor], TreeSpec]:
    """Its tensors, with none in half precision."""
    parts, layout = tree_flatten(outputs)
    if not (all(torch.is_tensor(part) and part.ndim for part in parts) and any(map(torch.is_floating_point, parts))):
        found = ", ".join(str(list(p.shape)) if isinstance(p, Tensor) else type(p).__name__ for p in parts)
        raise Refusal(
            f"The outputs must be tensors with an entry for each row, at least one of floats. They are: {found}."
        )
    return [part.float() if part.dtype in (torch.float16, torch.bfloat16) else part for part in parts], layout


def on_host(outputs: Outputs) -> Outputs:
    """Copies, because a view would be sent to the other ranks with all of its base."""
    tensors, layout = flattened(outputs)
    return tree_unflatten([tensor.detach().to("cpu", copy=True) for tensor in tensors], layout)


class Part(NamedTuple):
    """The outputs of one micro-batch, on the host."""

    places: Ints  # of its entries in the step
    outputs: Outputs

    @staticmethod
    def of(outputs: Outputs, places: Ints, group: int) -> "Part":
        lengths = set(map(len, tree_leaves(outputs := on_host(outputs))))
        if lengths not in ({len(places)}, {len(places) // group}):
            raise Refusal(
                f"A micro-batch of {len(places)} rows has outputs of {' and '.join(map(str, sorted(lengths)))} "
                "entries. Give each output one entry for each row, or for each group, in its first dimension."
            )
        return Part(places[:: len(places) // min(lengths)], outputs)


def joined(parts: list[Part], device: torch.device) -> Outputs:
    """Each output over the whole step, in the step's order."""
    if len(shapes := {str(tree_map(lambda tensor: list(tensor.shape[1:]), part.outputs)) for part in parts}) > 1:
        raise Refusal(
            f"A row's outputs have the shapes {' in one micro-batch and '.join(sorted(shapes)[:2])} in another. "
            "Pool or pad them to a fixed size."
        )
    order = torch.from_numpy(np.concatenate([part.places for part in parts]).argsort())
    return tree_map(lambda *pieces: torch.cat(pieces)[order].to(device), *(part.outputs for part in parts))
