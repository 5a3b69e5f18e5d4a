"""The optimizer and its schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from samestep.configs.schema import Optim
from samestep.trainer.step.parallel import Strategy, local


def learning_rate(config: Optim, step: int, steps: int) -> float:
    """The rate of step `step`, counted from 1, in a run of `steps`. No step has a rate of zero."""
    warmup = math.ceil(config.warmup * steps if config.warmup < 1 else config.warmup)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    return (
        config.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    )


class Optimizer:
    """The optimizer that the config asks for, with its schedule and its clipping."""

    def __init__(self, config: Optim, strategy: Strategy) -> None:
        self.config, self._strategy = config, strategy
        trained = strategy.trained.values()
        groups = [
            {"params": [p for p in trained if p.ndim > 1], "weight_decay": config.weight_decay},
            {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.inner = _create(config.name, [group for group in groups if group["params"]])

    def allocate(self) -> None:
        """Take the state's memory now, so that the trial before step 1 counts it."""
        self._strategy.clear_gradients()
        if not self.inner.state:
            self.inner.step()  # at rate 0. Zeroed, the state that this leaves is a new optimizer's
            for state in self.inner.state.values():
                state |= {key: value.zero_() if isinstance(value, Tensor) else 0 for key, value in state.items()}

    def set_learning_rate(self, step: int, steps: int) -> float:
        lr = learning_rate(self.config, step, steps)
        for group in self.inner.param_groups:
            group["lr"] = lr
        return lr

    def step(self, grad_norm: float) -> None:
        factor = min(1.0, self.config.clip / (grad_norm + 1e-6)) if self.config.clip else 1.0
        first = next(iter(self._strategy.trained.values()))
        if self.inner.defaults.get("fused") and local(first) is first:
            # The kernel divides as it reads each gradient, which is how torch's GradScaler uses it.
            vars(self.inner)["grad_scale"] = torch.full((), 1 / factor, device=first.device) if factor != 1 else None
        elif factor != 1:
            torch._foreach_mul_(self._strategy.gradients(), factor)
        self.inner.step()


class OptimizerState:
    """A torch optimizer's state by the names of its parameters, so that it is restored under any sharding."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
        self._optimizer, self._names = optimizer, {parameter: name for name, parameter in model.named_parameters()}

    def parameters(self) -> dict[str, Tensor]:
        """In the optimizer's order."""
        members = (parameter for group in self._optimizer.param_groups for parameter in group["params"])
        return {self._names.get(parameter, str(at)): parameter for at, parameter in enumerate(members)}

    def state_dict(self) -> dict[str, Any]:
        packed, names = self._optimizer.state_dict(), list(self.parameters())
        return {names[at]: state for at, state in packed["state"].items()}

    def load_state_dict(self, stored: dict[str, Any]) -> None:
        states = {at: stored[name] for at, name in enumerate(self.parameters()) if name in stored}
        self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": states})


def _create(name: str, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    if name == "adafactor":
        from transformers import Adafactor  # torch's has a relative rate, which optim.lr is not

        return Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)  # type: ignore[no-any-return]
    if name == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    return torch.optim.AdamW(groups, lr=0.0, fused=True)
