"""What differs between the ways of spreading a model over ranks."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.compat import of_torch
from samestep.compat.attributes import replaced
from samestep.trainer.step import grouped_heads
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.precision import HALF, Casting


class Strategy(ABC):
    copies: int  # how many ranks hold each gradient value
    lockstep: bool  # all ranks must make the same passes
    gathered_blocks: Sequence[nn.Module] = ()  # at each of which the ranks wait for each other
    loss_identity: Hashable = None  # another loss may go through other blocks
    can_retry: bool  # whether a pass that has just failed left no collective half done

    def __init__(self, model: nn.Module, mesh: Mesh, mixed: bool, gathers_halves: bool = False) -> None:
        self.model, self._mixed = model, mixed
        self._casting = Casting(model, gathers_halves or any(p.dtype in HALF for p in model.parameters()))
        self._has_flash, self._has_groups = mesh.bf16, mesh.on_gpu and grouped_heads.has_groups(model)
        #: The parameters that train or have trained. One that is frozen again counts as unused.
        self.trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._used: set[str] = set()  # the parameters that this rank's passes have given a gradient

    @abstractmethod
    def backward(self, loss: Callable[[nn.Module], Tensor], weight: float, last: bool) -> None:
        """Add the gradient of `weight * loss(model)`.

        After every rank's `last` call of a step, the gradients are the sum over all ranks. DDP and FSDP take the
        mean, so each rank multiplies by their number: a tensor outside the model gets that multiple.
        """

    @abstractmethod
    def infer(self, function: Callable[[nn.Module], T]) -> T:
        """`function(model)`, without gradients."""

    def in_fp32(self) -> contextlib.AbstractContextManager[None]:
        """Run passes without autocast, whose gradients are to be exact."""
        return replaced(self, "_mixed", False)

    @contextlib.contextmanager
    def _for_kernels(self) -> Iterator[None]:
        """Give a pass the dtypes and the shapes that the device's fast kernels take."""
        ungroups = self._has_groups and not grouped_heads.is_fused(self._has_flash, self._mixed)
        with (
            self._casting.during_pass(self._mixed),
            grouped_heads.Ungrouping() if ungroups else contextlib.nullcontext(),
            of_torch.ending_checkpoints(),
        ):
            yield

    def follow_freezing(self) -> None:
        """Take account of changes to `requires_grad`. All ranks call it together, between two steps' passes."""
        named = dict(self.model.named_parameters())
        self.trained = {name: p for name, p in named.items() if p.requires_grad or name in self.trained}

    def recover(self) -> None:  # noqa: B027
        """Go on after a pass that has failed on all ranks alike."""

    def gradients(self) -> list[Tensor]:
        """The parts that this rank holds."""
        with torch.no_grad():
            return [local(p.grad) for p in self.trained.values() if p.grad is not None]

    def squared_norm(self) -> Tensor:
        return torch.nn.utils.get_total_norm([g for g in self.gradients() if g.numel()]).double().square()

    def clear_gradients(self) -> None:
        """Set the gradients to zeros, since all ranks have to exchange the same ones, whichever their rows use."""
        if gradients := self.gradients():
            of_torch.foreach_zero(gradients)
        for parameter in self.trained.values():
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        self._used.clear()

    @contextlib.contextmanager
    def _noting_use(self, named: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
        """Note which parameters a backward pass reaches.

        The graph would not show what a reentrant checkpoint reaches.
        """
        with contextlib.ExitStack() as stack:
            for name, parameter in named:
                if name not in self._used and parameter.requires_grad:
                    stack.enter_context(parameter.register_post_accumulate_grad_hook(partial(self._note_use, name)))
            yield

    def _note_use(self, name: str, _: Tensor) -> None:
        self._used.add(name)

    def uses(self) -> list[bool]:
        """For each trained parameter, whether this rank's rows have used it."""
        return [name in self._used for name in self.trained]

    def drop_unused_gradients(self, uses: Sequence[float]) -> None:
        """Set to None, as one process would have left them, those that no rank's rows have used."""
        for parameter, is_used in zip(self.trained.values(), uses, strict=True):
            if not is_used:
                parameter.grad = None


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


def with_rows_of(tensor: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """A matrix of zeros that has as many rows as `tensor`, divided among the ranks alike."""
    own = local(tensor).new_zeros(len(local(tensor)), width, dtype=dtype)
    if not hasattr(tensor, "to_local"):
        return own
    like: Any = tensor
    whole = {"shape": torch.Size([len(like), width]), "stride": (width, 1)}
    return like.from_local(own, like.device_mesh, like.placements, **whole).to(own.device)  # type: ignore[no-any-return]


def nodes(value: Tensor) -> set[Any]:
    """The nodes of a tensor's graph."""
    seen: set[Any] = {None, value.grad_fn}
    waiting: list[Any] = [value.grad_fn] if value.grad_fn else []
    while waiting:
        new = {node for node, _ in waiting.pop().next_functions} - seen
        seen |= new
        waiting += new
    return seen - {None}


def leaves(value: Tensor) -> set[Tensor]:
    """The parameters that `value` depends on."""
    return {node.variable for node in nodes(value) if hasattr(node, "variable")}
