"""Any `state_dict`, as tensors by path and a JSON outline of the rest. Nothing is pickled."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from samestep.configs import Refusal
from samestep.trainer.checkpoint import migration, shards

OUTLINES = "state.json"
_CONTAINERS: dict[str, Any] = {"Counter": Counter, "dict": dict, "list": list, "tuple": tuple, "set": set}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def restore(holder: Stateful, name: str, checkpoint: Path | None, like: Mapping[str, Tensor] | None = None) -> None:
    """Give `holder` the state that the checkpoint has under `name`, if it has any.

    A tensor takes the device and the sharding of the holder's present one, or of its parent path's in `like`.
    """
    present = dict(like or {})
    flatten(holder.state_dict(), name, present)  # what cannot be saved is refused now
    if checkpoint and name in (stored := outlines(checkpoint)):
        holder.load_state_dict(_load(checkpoint, stored[name], present))


def flatten(value: Any, path: str, tensors: dict[str, Tensor]) -> Any:
    """The outline of `value`. Its tensors are added to `tensors`, under names that start with `path`."""
    if isinstance(value, Tensor | np.ndarray):
        tensors[path] = value.detach() if isinstance(value, Tensor) else torch.tensor(value)
        return {"tensor" if isinstance(value, Tensor) else "array": path}
    if isinstance(value, Mapping):
        pairs = [[flatten(key, path, {}), flatten(item, f"{path}/{key}", tensors)] for key, item in value.items()]
        return {"Counter" if isinstance(value, Counter) else "dict": pairs}
    for kind in list, tuple, set:
        if isinstance(value, kind):
            return {kind.__name__: [flatten(item, f"{path}/{at}", tensors) for at, item in enumerate(value)]}
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, int | float | str):
        return value
    raise Refusal(
        f"{path} is a {type(value).__name__}, which a checkpoint cannot hold. "
        "State may be made of tensors, arrays, numbers and text, in dicts, lists, tuples and sets."
    )


def outlines(checkpoint: Path) -> dict[str, Any]:
    """The outline of each state in the checkpoint, by name."""
    if (checkpoint / OUTLINES).exists():
        return dict(json.loads((checkpoint / OUTLINES).read_bytes()))
    return migration.outlines_of(shards.read_index(checkpoint))


def _load(checkpoint: Path, outline: Any, like: Mapping[str, Tensor]) -> Any:
    index, tensors = shards.read_index(checkpoint), dict[str, Tensor]()

    def allocate(path: str) -> Tensor:
        shape, dtype = index[path]["shape"], getattr(torch, index[path]["dtype"])
        model = like.get(path, like.get(path.rpartition("/")[0]))
        is_alike = model is not None and list(model.shape) == shape
        tensors[path] = torch.empty_like(model, dtype=dtype) if is_alike else torch.empty(shape, dtype=dtype)  # type: ignore[arg-type]
        return tensors[path]

    def rebuild(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        ((kind, content),) = node.items()
        if kind in ("tensor", "array"):
            return allocate(content) if kind == "tensor" else allocate(content).numpy()
        if kind in ("dict", "Counter"):
            return _CONTAINERS[kind]({rebuild(key): rebuild(item) for key, item in content})
        return _CONTAINERS[kind](map(rebuild, content))

    value = rebuild(outline)
    if tensors:
        shards.load(tensors, checkpoint)
    return value
