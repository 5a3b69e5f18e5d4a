"""The optimizer and its schedule."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from samestep.configs.schema import Optim


def learning_rate(config: Optim, step: int, steps: int) -> float:
    """The rate of step `step`, counted from 1, in a run of `steps`. No step has a rate of zero."""
    warmup = math.ceil(config.warmup * steps if config.warmup < 1 else config.warmup)
    if step <= warmup:
        return config.lr * step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    return (
        config.lr * {"constant": 1, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]
    )


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part


class Optimizer:
    """Every trained parameter has a gradient and its state from the start.

    One that a step did not use has a zero gradient, so the update does not depend on which rank
    or micro-batch happened to use it.
    """

    def __init__(self, model: nn.Module, config: Optim) -> None:
        self.clip = config.clip
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        matrices = [p for p in self.trained.values() if p.ndim > 1]
        others = [p for p in self.trained.values() if p.ndim <= 1]
        groups = [
            {"params": matrices, "weight_decay": config.weight_decay},
            {"params": others, "weight_decay": 0.0},
        ]
        self.inner = _create(config.name, [group for group in groups if group["params"]])
        for parameter in self.trained.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        # A step at rate 0 allocates the state. Zeroed, that state is a new optimizer's.
        self.inner.step()
        self.load({name: torch.zeros_like(value) for name, value in self.state().items() if not value.ndim})

    @property
    def _gradients(self) -> list[Tensor]:
        with torch.no_grad():
            return [local(p.grad) for p in self.trained.values() if p.grad is not None]

    def squared_norm(self) -> Tensor:
        """Of the gradients that this rank holds."""
        return torch.nn.utils.get_total_norm([g for g in self._gradients if g.numel()]).double().square()

    def step(self, lr: float, norm: float, scale: float) -> None:
        """Apply gradients that are `scale` times too large, and whose true norm is `norm`."""
        factor = min(1.0, self.clip / (norm + 1e-6) if self.clip else 1.0) / scale
        first = next(iter(self.trained.values()))
        if self.inner.defaults.get("fused") and local(first) is first:
            # The kernel divides as it reads each gradient, which is how torch's GradScaler uses it.
            divisor = torch.full((), 1 / factor, device=first.device) if factor != 1 else None
            vars(self.inner)["grad_scale"] = divisor
        elif factor != 1:
            torch._foreach_mul_(self._gradients, factor)
        for group in self.inner.param_groups:
            group["lr"] = lr
        self.inner.step()

    def clear(self) -> None:
        torch._foreach_zero_(self._gradients)

    def state(self) -> dict[str, Tensor]:
        """The state by "parameter/key". Tensors are the live ones."""
        return {
            f"{name}/{key}": value if isinstance(value, Tensor) else torch.tensor(value)
            for name, parameter in self.trained.items()
            for key, value in self.inner.state.get(parameter, {}).items()
            if value is not None
        }

    def load(self, state: dict[str, Tensor]) -> None:
        for path, value in state.items():
            name, _, key = path.rpartition("/")
            own = self.inner.state[self.trained[name]]
            if not isinstance(own[key], Tensor):
                own[key] = value.item()
            elif own[key] is not value:
                own[key].copy_(value)


def _create(name: str, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    if name == "adafactor":
        from transformers import Adafactor  # torch's has a relative rate, which optim.lr is not

        return Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)  # type: ignore[no-any-return]
    if name == "sgd":
        return torch.optim.SGD(groups, lr=0.0)
    return torch.optim.AdamW(groups, lr=0.0, fused=True)
