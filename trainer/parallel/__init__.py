"""What differs between the ways of spreading a model over ranks."""

from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from torch import Tensor, nn

T = TypeVar("T")


class Strategy(Protocol):
    model: nn.Module
    copies: int  # how many ranks hold each gradient value
    lockstep: bool  # all ranks must make the same passes
    can_retry: bool  # whether a pass that has just failed left no collective half done

    def backward(self, loss: Callable[[nn.Module], Tensor], weight: float, last: bool) -> Tensor:
        """Add the gradient of `weight * loss(model)`, and return the loss.

        After every rank's `last` call of a step, the gradients are the sum over all ranks.
        """
        ...

    def infer(self, function: Callable[[nn.Module], T]) -> T:
        """`function(model)`, without gradients."""
        ...

    def recover(self) -> None:
        """Go on after a pass that has failed on all ranks alike."""
        ...


class Caller(nn.Module):
    """DDP and FSDP act around one forward call. Inside this one, a task may use the plain model freely."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[nn.Module], Any]) -> Any:
        return function(self.model)
