"""Any `state_dict`, as tensors by path and a JSON outline of the rest. Nothing is pickled."""

import json
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from samestep.configs import Refusal
from samestep.trainer.checkpoint import migration, shards

OUTLINES = "state.json"
_CONTAINERS: dict[str, Any] = {"Counter": Counter, "dict": dict, "list": list, "tuple": tuple, "set": set}
_GROUPS, _FIRST = "param_groups", "first_param_groups"
_OF_THE_HARDWARE = ("params", "fused", "foreach", "capturable")  # these keys of a group are not restored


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


class OptimizerState:
    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        self._optimizer, self._names = optimizer, {parameter: name for name, parameter in model.named_parameters()}
        #: The plain values that the groups were created with: now, and when the run began.
        self.given = self.first = [
            {key: value for key, value in group.items() if isinstance(value, float | tuple)}
            for group in optimizer.param_groups
        ]
        self._restored: list[dict[str, Any]] = []
        self.end_step()

    def end_step(self) -> None:
        """A group that a script adds from here on belongs to the next step. A resume from this one adds it again."""
        self._group_count = len(self._optimizer.param_groups)

    def parameters(self) -> dict[str, Tensor]:
        """The optimizer's parameters by name, in its order."""
        members = (parameter for group in self._optimizer.param_groups for parameter in group["params"])
        return {self._names.get(parameter, str(at)): parameter for at, parameter in enumerate(members)}

    def state_dict(self) -> dict[str, Any]:
        packed, names = self._optimizer.state_dict(), list(self.parameters())
        groups = [group | {"params": [names[at] for at in group["params"]]} for group in packed[_GROUPS]]
        del groups[self._group_count :]
        return {names[at]: state for at, state in packed["state"].items()} | {_GROUPS: groups, _FIRST: self.first}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        by_name = {name: parameter for parameter, name in self._names.items()}
        for added in stored[_GROUPS][len(self._optimizer.param_groups) :]:  # in mid-run, as for unfrozen layers
            free = by_name.keys() - self.parameters().keys()
            if len(self.given) == len(stored[_FIRST]) and free >= set(added["params"]):
                self._optimizer.add_param_group({"params": [by_name[name] for name in added["params"]]})
        self.end_step()
        groups = self._optimizer.state_dict()[_GROUPS]
        if stored[_GROUPS]:
            if [set(g["params"]) for g in stored[_GROUPS]] != [set(g["params"]) for g in self.state_dict()[_GROUPS]]:
                raise Refusal(
                    "The optimizer has other parameter groups than the one in the checkpoint. "
                    "Undo that change, or set another run.dir."
                )
            self._restored, self.first = stored[_GROUPS], stored[_FIRST]
        states = {at: stored[name] for at, name in enumerate(self.parameters()) if name in stored}
        self._optimizer.load_state_dict({"state": states, _GROUPS: groups})
        self.restore_groups()

    def restore_groups(self) -> None:
        for group, then in zip(self._optimizer.param_groups, self._restored, strict=False):
            group |= {key: value for key, value in then.items() if key not in _OF_THE_HARDWARE}
