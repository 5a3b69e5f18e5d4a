"""What differs between the ways of spreading a model over ranks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from samestep.trainer.step.mesh import T


class Strategy(ABC):
    copies: int  # how many ranks hold each gradient value
    lockstep: bool  # all ranks must make the same passes
    can_retry: bool  # whether a pass that has just failed left no collective half done

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}

    @abstractmethod
    def backward(self, loss: Callable[[nn.Module], Tensor], weight: float, last: bool) -> None:
        """Add the gradient of `weight * loss(model)`.

        After every rank's `last` call of a step, the gradients are the sum over all ranks.
        """

    @abstractmethod
    def infer(self, function: Callable[[nn.Module], T]) -> T:
        """`function(model)`, without gradients."""

    def recover(self) -> None:  # noqa: B027
        """Go on after a pass that has failed on all ranks alike."""

    def gradients(self) -> list[Tensor]:
        """The parts that this rank holds."""
        with torch.no_grad():
            return [local(p.grad) for p in self.trained.values() if p.grad is not None]

    def squared_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([g for g in self.gradients() if g.numel()]).double().square()

    def clear_gradients(self) -> None:
        """A parameter that a step does not use then has a zero gradient, on every rank and under every cut."""
        if gradients := self.gradients():
            torch._foreach_zero_(gradients)
        for parameter in self.trained.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)


class Caller(nn.Module):
    """DDP and FSDP act around one forward call. Inside this one, a task may use the plain model freely."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded."""
    part: Tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
    return part
