"""Every rank holds the whole model: DDP, or a single process."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.parallel import Caller, Strategy


class Replicated(Strategy):
    """Gradients are exchanged once a step, during each rank's last backward pass.

    Ranks may therefore make different numbers of passes.
    """

    lockstep = False

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        super().__init__(model.to(mesh.device))
        self.copies, self.can_retry = mesh.ranks, True
        self._caller: Any = Caller(model)
        if mesh.ranks > 1 and self.trained:
            self._wrap()
        for module in () if mesh.on_gpu else model.modules():
            # A pass then adds its few rows to the dense gradient, instead of filling a whole matrix with zeros
            # first. Only now: DDP would have expected a gradient that stays sparse.
            if isinstance(module, nn.Embedding) and not module.scale_grad_by_freq:
                module.sparse = True

    def _wrap(self) -> None:
        for parameter in self.trained.values():
            # DDP moves a gradient that exists into its buckets, so there are never two copies.
            parameter.grad = parameter.new_zeros(()).expand_as(parameter)
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters  # torch 2.13
        quiet_buffers: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
        self._caller = DistributedDataParallel(
            self._caller, find_unused_parameters=True, gradient_as_bucket_view=True, **quiet_buffers
        )

    def backward(self, loss: Callable[[nn.Module], Tensor], weight: float, last: bool) -> None:
        with contextlib.nullcontext() if last or self.copies == 1 else self._caller.no_sync():
            value: Tensor = self._caller(loss)
            self.can_retry = not last or self.copies == 1
            (value * (weight * self.copies)).backward()  # DDP takes the mean over ranks
            self.can_retry = True

    def infer(self, function: Callable[[nn.Module], T]) -> T:
        with torch.no_grad():
            return function(self.model)  # past DDP, so no rank waits for another
