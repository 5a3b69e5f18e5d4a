"""A torch optimizer's state by the names of its parameters, so that it is restored under any sharding."""

from typing import Any

import torch
from torch import Tensor, nn

from samestep.configs import Refusal

_GROUPS, _FIRST = "param_groups", "first_param_groups"
_OF_THE_HARDWARE = ("params", "fused", "foreach", "capturable")  # these keys of a group are not restored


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
            if len(self.given) == len(stored[_FIRST]) and by_name.keys() - self.parameters().keys() >= {
                *added["params"]
            }:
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
