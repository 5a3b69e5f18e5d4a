"""Gradients and optimizer state, and perhaps the weights, divided among the ranks by FSDP2."""

import contextlib
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from samestep.compat import of_torch, of_transformers
from samestep.configs.errors import Refusal
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.parallel import Caller, Strategy, leaves, local
from samestep.trainer.step.passes import running
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.precision import MIXED, held_dtypes, packed_parts

# T5's blocks return a view, but nothing changes it in place.
warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDP\w*T5Block\) returned a view")


_users_of_lone_group: set[object] = set()


@contextlib.contextmanager
def device_mesh(mesh: Mesh, plan: Plan) -> Iterator[DeviceMesh]:
    """Offload on one GPU still goes through FSDP, which wants a process group. Runs in one process may overlap."""
    user, shards = object(), plan.shards(mesh)
    if _users_of_lone_group or not dist.is_initialized():
        _users_of_lone_group.add(user)
    if not dist.is_initialized():
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    try:
        if shards == mesh.gradient_axis.size:
            yield init_device_mesh(mesh.device.type, (shards,))
        else:
            yield init_device_mesh(
                mesh.device.type, (mesh.gradient_axis.size // shards, shards), mesh_dim_names=("copy", "shard")
            )
    finally:
        if _users_of_lone_group == {user} and dist.is_initialized():
            dist.destroy_process_group()
        _users_of_lone_group.discard(user)


class Sharded(Strategy):
    """Gradients are divided after every micro-batch, or they would save no memory. Copies add them up once a step.

    Each block's exchange is a collective, so all ranks must make the same passes through the same blocks.
    """

    lockstep, can_retry = True, False

    def __init__(
        self, model: nn.Module, blocks: list[nn.Module], mesh: Mesh, plan: Plan, grid: DeviceMesh, values: bool = True
    ) -> None:
        """Without `values`, the parameters are left for a checkpoint to fill."""
        self.copies, self._ranks = mesh.gradient_axis.size // plan.shards(mesh), mesh.gradient_axis.size
        self._keeps_weights = plan.shard != "full"
        self._gathered_to_generate = blocks if plan.gather_to_generate and not self._keeps_weights else []
        self._names = {module: name for name, module in model.named_modules()}
        self._usual_orders: dict[Hashable, tuple[Any, list[nn.Module]]] = {}  # for each kind of pass
        self._order: list[nn.Module] | None = None  # of the training pass that is under way
        self._gathered: dict[Tensor, str] = {}  # the whole parameters of the pass under way, with their names

        whole = _take_parameters(model, plan.frozen_dtype)
        offload = CPUOffloadPolicy(pin_memory=mesh.on_gpu) if plan.offload else OffloadPolicy()
        self._exchange = MixedPrecisionPolicy(MIXED.get(plan.precision), torch.float32, cast_forward_inputs=False)
        self._root: Any = Caller(model)
        self._units: list[Any] = [*blocks, self._root]
        for unit in self._units:
            full = unit is not self._root and not self._keeps_weights
            with of_torch.sharding_whole_numbers():
                fully_shard(
                    unit, mesh=grid, mp_policy=self._exchange, offload_policy=offload, reshard_after_forward=full
                )
            unit.register_forward_pre_hook(self._note_weights)
        for stack in model.modules():
            if hasattr(stack, "layers") and not hasattr(stack, "generate"):
                of_transformers.allow_layerdrop(stack)
        for block in blocks:
            block.register_forward_pre_hook(self._check_order, prepend=True)  # before its collective

        home, shards = devices.CPU if plan.offload else mesh.device, plan.shards(mesh)
        of_torch.change_tensors(self._root, lambda each: torch.empty_like(each, device=home) if each.is_meta else each)
        of_torch.never_cast(self._units, packed_parts(model))
        if values:
            for name, parameter in model.named_parameters():
                if (part := local(parameter.detach())).numel():  # a rank reads only its own rows of the pretrained file
                    part.copy_(whole.pop(name).chunk(shards)[mesh.shard_axis(plan.within_node).rank % shards])
        super().__init__(model, mesh, plan.precision in MIXED, gathers_halves=plan.precision in MIXED)
        self._offloads, self.gathered_blocks = plan.offload, blocks

    def follow_freezing(self) -> None:
        super().follow_freezing()
        of_torch.set_fsdp_policy(self._units, self._exchange)  # FSDP reads `requires_grad` only when it starts

    def backward(self, loss: Callable[[nn.Module], Tensor], weight: float, last: bool) -> None:
        with self._for_kernels():
            self._backward(loss, weight, last)

    def _backward(self, loss: Callable[[nn.Module], Tensor], weight: float, last: bool) -> None:
        self._root.set_reshard_after_backward(last or not self._keeps_weights)
        self._order = []
        value: Tensor = self._root(loss)
        order, self._order = self._order, None
        if (usual := self._usual_order()) is not None and usual != order:
            self._refuse(usual[min(len(order), len(usual) - 1)])
        # Between nodes that each have a copy. What waits stays on the device, and FSDP mixes up a block's two runs.
        self._root.set_requires_all_reduce(last or self._offloads or len(set(order)) < len(order))
        kind, step = self._kind_of_pass()
        self._usual_orders[kind] = step, order
        # FSDP exchanges only the gradients that exist, and another rank may have used what this one did not.
        reached = leaves(value)
        gathered, self._gathered = self._gathered, {}
        for parameter in gathered.keys() - reached:
            parameter.grad = torch.zeros_like(parameter)
        offloaded = list(self.trained.values()) if self._offloads else []
        with _adding_afterwards(offloaded), self._noting_use((name, p) for p, name in gathered.items()):
            (value * (weight * self._ranks)).backward()  # FSDP takes the mean over ranks
        if last:
            self._reshard()

    def infer(self, function: Callable[[nn.Module], T]) -> T:
        for block in self._gathered_to_generate:
            block.set_reshard_after_forward(False)  # type: ignore[operator]
        with torch.no_grad(), self._for_kernels():
            result: T = self._root(function)
        for block in self._gathered_to_generate:
            block.set_reshard_after_forward(True)  # type: ignore[operator]
        self._reshard()
        return result

    @contextlib.contextmanager
    def in_fp32(self) -> Iterator[None]:
        """All weights would take twice their planned room, so only one block is gathered at a time."""
        self._exchange_by(MixedPrecisionPolicy(), keeps_weights=False)
        try:
            with super().in_fp32():
                yield
        finally:
            self._exchange_by(self._exchange, self._keeps_weights)

    def _exchange_by(self, policy: MixedPrecisionPolicy, keeps_weights: bool) -> None:
        if self._exchange.param_dtype is None:
            return
        self._reshard()
        of_torch.set_fsdp_policy(self._units, policy)
        for block in self._units[:-1]:
            block.set_reshard_after_forward(not keeps_weights, recurse=False)

    def recover(self) -> None:
        self._order, self._gathered = None, {}
        of_torch.reset_fsdp(self._root, self._units)

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _note_weights(self, unit: nn.Module, _: Any) -> None:
        if self._order is not None:
            named = self.model.named_parameters() if unit is self._root else unit.named_parameters(self._names[unit])
            self._gathered |= {p: name for name, p in named if p.requires_grad and not hasattr(p, "to_local")}

    def _kind_of_pass(self) -> tuple[Hashable, Any]:
        """The kind of the pass under way, and the step if that may decide which blocks run.

        Under layerdrop all ranks skip the same ones.
        """
        micro = running().micro
        step = (micro.seed, micro.step) if micro.traits.draws_for_step else None
        return (self.model.training, micro.packed, micro.unoptimised, self.loss_identity), step

    def _usual_order(self) -> list[nn.Module] | None:
        kind, step = self._kind_of_pass()
        then, order = self._usual_orders.get(kind, (step, None))
        return order if then == step else None

    def _check_order(self, block: nn.Module, _: Any) -> None:
        if self._order is None:
            return
        at, usual = len(self._order), self._usual_order()
        if usual is not None and usual[at : at + 1] != [block]:
            self._refuse(block)
        self._order.append(block)

    def _refuse(self, block: nn.Module) -> None:
        if self._ranks > 1:
            raise Refusal(
                f"The model's blocks run in another order for some rows (first at {self._names[block]}), and sharded "
                "ranks would wait for each other for ever. Set memory.shard=none and memory.offload=false. A Task "
                "may instead have a method blocks(model) that returns only the blocks that every row goes through."
            )


def _take_parameters(model: nn.Module, frozen_dtype: str) -> dict[str, Tensor]:
    """The values by name. The model is left with their shapes, in the dtypes that they are to be held in."""
    values = {name: parameter.detach() for name, parameter in model.named_parameters()}
    shapes = {
        parameter: nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device="meta"), parameter.requires_grad)
        for parameter, dtype in held_dtypes(model, frozen_dtype).items()
    }
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, shapes[parameter])
    return values


@contextlib.contextmanager
def _adding_afterwards(parameters: list[nn.Parameter]) -> Iterator[None]:
    """To add to a gradient on the host, FSDP waits for each parameter's copy. New gradients are copied as it goes."""
    totals = [parameter.grad for parameter in parameters]
    for parameter in parameters:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, total in zip(parameters, totals, strict=True):
            if total is not None:
                parameter.grad = total if parameter.grad is None else total.add_(parameter.grad)
