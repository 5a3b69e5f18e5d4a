"""Buffers belong to the step. Every pass starts from the step's, and they change once, to the passes' mean by rows."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import attrgetter
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.compat import of_torch
from samestep.trainer.step.mesh import Mesh


class Slot(NamedTuple):
    """The place of a buffer in a model. A forward pass may put another tensor there."""

    module: nn.Module
    attribute: str
    is_parameter: bool

    @property
    def tensor(self) -> Tensor:
        """The buffer as it is held. During a pass, `module.weight` may be a copy in fp32."""
        if self.is_parameter:
            return dict(self.module.named_parameters(recurse=False))[self.attribute]
        return getattr(self.module, self.attribute)  # type: ignore[no-any-return]


def slots_of(model: nn.Module, names: Iterable[str], are_parameters: bool = False) -> list[Slot]:
    paths = (name.rpartition(".") for name in names)
    return [Slot(attrgetter(path)(model) if path else model, own, are_parameters) for path, _, own in paths]


class _Alike:
    """The buffers of one dtype and device as one vector, so that hundreds of them cost a few kernels."""

    def __init__(self, slots: list[Slot]) -> None:
        self.slots, self.tensors = slots, [slot.tensor for slot in slots]
        self._shapes = [tensor.shape for tensor in self.tensors]
        self.start = self.now()

    def now(self) -> Tensor:
        """One that has changed its shape is a cache, and counts as it was."""
        parts = [slot.tensor.detach() for slot in self.slots]
        if [part.shape for part in parts] != self._shapes:
            pairs = zip(parts, self.parts(self.start), strict=True)
            parts = [part if part.shape == start.shape else start for part, start in pairs]
        return torch.cat([part.reshape(-1) for part in parts]).to(self.tensors[0].dtype)

    def offset(self, values: Tensor) -> Tensor:
        """In float64, which does not hold every int64. So whole numbers count from their start."""
        return (values - self.start if values.dtype == torch.int64 else values).double()

    def of_offset(self, offset: Tensor) -> Tensor:
        values = (offset if self.start.is_floating_point() else offset.round()).to(self.start)
        return values + self.start if values.dtype == torch.int64 else values

    def parts(self, values: Tensor) -> list[Tensor]:
        parts = values.split([shape.numel() for shape in self._shapes])
        return [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def set(self, values: Tensor) -> None:
        targets, sources = [], []
        for slot, tensor, part in zip(self.slots, self.tensors, self.parts(values), strict=True):
            if slot.tensor.shape == part.shape:
                if slot.tensor is not tensor:
                    setattr(slot.module, slot.attribute, tensor)
                targets.append(tensor.data)
                sources.append(part)
        if targets:
            of_torch.foreach_copy(targets, sources)


class Buffers:
    """One step's change to the buffers. Until `commit`, they are as they were whenever no pass is under way."""

    def __init__(self, slots: Iterable[Slot], are_moving: bool = False) -> None:
        """Unless they are known to be moving, it is only noticed if they do."""
        kinds = defaultdict(list)
        for slot in slots:
            tensor = slot.tensor
            if tensor.layout == torch.strided and not tensor.is_complex() and not _is_expanded(tensor):
                kinds[tensor.device, tensor.dtype].append(slot)
        self._sets, self._are_moving = list(map(_Alike, kinds.values())), are_moving
        self.clear()

    def clear(self) -> None:
        """Forget the passes so far."""
        self.moved: list[Tensor] = []  # flags on the device
        self.means = [torch.zeros_like(each.start, dtype=torch.float64) for each in self._sets if self._are_moving]
        self._for_step: tuple[list[Tensor], float] | None = None

    @property
    def starts(self) -> list[Tensor]:
        """The values at the step's start, in the form that `means` have."""
        return [each.offset(each.start) for each in self._sets]

    def count(self, weight: float) -> None:
        """Note the buffers after the forward pass of so large a fraction of the step's rows."""
        for_step, self._for_step = self._for_step, None
        for at, each in enumerate(self._sets if weight else ()):
            now = each.now()
            if not self._are_moving:
                self.moved.append(((now != each.start) & (now == now)).any())
                continue
            self.means[at] += each.offset(now) * weight
            if for_step:
                self.means[at] += for_step[0][at] * (for_step[1] - weight)

    @contextlib.contextmanager
    def changed_for_step(self, weight: float) -> Iterator[None]:
        """Count what a loss over the whole step changes.

        What it changes counts in full, and this rank adds `weight` times that.
        """
        befores = [each.offset(each.now()) for each in self._sets]
        yield
        pairs = zip(self._sets, befores, strict=True)
        changes = [(each.offset(each.now()) - before).nan_to_num(0) for each, before in pairs]
        self._for_step = changes, weight

    def restore(self) -> None:
        for each in self._sets:
            each.set(each.start)

    def commit(self, mesh: Mesh) -> None:
        """All ranks call it, and so hold the same buffers afterwards."""
        if not self.means:
            return
        whole = torch.cat([mean.to(mesh.device) for mean in self.means])
        if mesh.ranks > 1:
            dist.all_reduce(whole)
        for each, mean in zip(self._sets, whole.split([len(mean) for mean in self.means]), strict=True):
            each.set(each.of_offset(mean))


def _is_expanded(tensor: Tensor) -> bool:
    """Then it cannot be written to, and so is a constant."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
