"""Every rank holds the whole model: DDP, or a single process."""

import contextlib
import gc
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from samestep.compat import of_torch
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.parallel import Caller, Strategy, nodes
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.precision import MIXED, hold


class Replicated(Strategy):
    """Gradients are exchanged once a step, during each rank's last backward pass.

    Ranks may therefore make different numbers of passes.
    """

    lockstep = False

    def __init__(
        self, model: nn.Module, mesh: Mesh, plan: Plan, values: bool = True, frozen_are_alike: bool = False
    ) -> None:
        """Without `values`, the parameters are left for a checkpoint to fill.

        If the `frozen_are_alike`, every rank has read those weights from the same files, and they will never train.
        """
        hold(model, plan.frozen_dtype, mesh.device, values).to(mesh.device)
        super().__init__(model, mesh, plan.precision in MIXED)
        self.copies, self.can_retry = mesh.gradient_axis.size, True
        # DDP takes what a reentrant checkpoint hides for unused, and then fails. Those gradients are exchanged here.
        self._is_reentrant = False
        self._exchanged: set[Hashable] = set()  # the losses that are past their checks
        self._caller: Any = Caller(model)
        for embedding in (module for module in model.modules() if isinstance(module, nn.Embedding)):
            embedding.sparse = False  # or DDP would expect a gradient that stays sparse
        self._bucket_views: dict[nn.Parameter, Tensor | None] = {}
        if frozen_are_alike:
            named = self._caller.named_parameters(remove_duplicate=False)
            of_torch.hide_from_ddp(self._caller, [name for name, parameter in named if not parameter.requires_grad])
        if mesh.gradient_axis.size > 1 and self.trained:
            self._wrap(sends_weights=values)

    def follow_freezing(self) -> None:
        count = len(self.trained)
        super().follow_freezing()
        if self.copies > 1 and len(self.trained) > count:
            self._caller, self._exchanged = Caller(self.model), set()
            gc.collect()  # the old DDP takes its hooks with it
            self._wrap(sends_weights=True)

    def _wrap(self, sends_weights: bool) -> None:
        frozen = [parameter for parameter in self.trained.values() if not parameter.requires_grad]
        for parameter in self.trained.values():
            # DDP moves a gradient that exists into its buckets, so there are never two copies.
            parameter.requires_grad_(True).grad = parameter.new_zeros(()).expand_as(parameter)
        # Whether a step uses every parameter cannot be known in advance. If one does, DDP warns past Python's filters.
        self._caller.unused = nn.Parameter(next(iter(self.trained.values())).new_zeros(1))
        options: Any = {"init_sync": sends_weights, "find_unused_parameters": True, "gradient_as_bucket_view": True}
        self._caller = DistributedDataParallel(self._caller, **options, **of_torch.without_buffer_sync())
        # DDP's graphs share this weak reference. With no other holder, a collection amid a backward pass may clear it.
        self._reference = weakref.ref(self._caller)
        self._bucket_views = {parameter: parameter.grad for parameter in self.trained.values()}
        for parameter in frozen:
            parameter.requires_grad_(False)

    def clear_gradients(self) -> None:
        for parameter, view in self._bucket_views.items():  # which a user's `zero_grad` has set to None
            parameter.grad = view
        super().clear_gradients()

    def backward(self, loss: Callable[[nn.Module], Tensor], weight: float, last: bool) -> None:
        exchanges = last and self.copies > 1
        if exchanges:
            self._exchanged.add(self.loss_identity)
        is_silent = self.copies > 1 and (not last or self._is_reentrant)
        with self._caller.no_sync() if is_silent else contextlib.nullcontext(), self._for_kernels():
            value: Tensor = self._caller(loss)
            if self.copies > 1 and self.loss_identity not in self._exchanged:  # all ranks run the checks alike
                self._is_reentrant |= any(node.name() == "CheckpointFunctionBackward" for node in nodes(value))
            self.can_retry = not exchanges
            with self._noting_use(self.trained.items()):
                (value * (weight * self.copies)).backward()  # DDP takes the mean over ranks
            if exchanges and self._is_reentrant:
                for gradient in self.gradients():
                    dist.all_reduce(gradient.div_(self.copies))
            self.can_retry = True

    def infer(self, function: Callable[[nn.Module], T]) -> T:
        with torch.no_grad(), self._for_kernels():
            return function(self.model)  # past DDP, so no rank waits for another
