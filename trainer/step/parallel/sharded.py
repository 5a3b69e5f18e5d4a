"""Gradients and optimizer state, and perhaps the weights, divided among the ranks by FSDP2."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._C._distributed_c10d import HashStore
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard

from samestep.configs.errors import Refusal
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.parallel import Caller, Strategy, leaves
from samestep.trainer.step.plan import Plan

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
        dist.init_process_group("gloo", store=HashStore(), rank=0, world_size=1)
    try:
        if shards == mesh.ranks:
            yield init_device_mesh(mesh.device.type, (shards,))
        else:
            yield init_device_mesh(mesh.device.type, (mesh.ranks // shards, shards), mesh_dim_names=("copy", "shard"))
    finally:
        if _users_of_lone_group == {user} and dist.is_initialized():
            dist.destroy_process_group()
        _users_of_lone_group.discard(user)


class Sharded(Strategy):
    """Gradients are exchanged after every micro-batch; holding them until the last would save no memory.

    Each block's exchange is a collective, so all ranks must make the same passes through the same blocks.
    """

    lockstep, can_retry = True, False

    def __init__(self, model: nn.Module, blocks: list[nn.Module], mesh: Mesh, plan: Plan, grid: DeviceMesh) -> None:
        self.copies, self._ranks = mesh.ranks // plan.shards(mesh), mesh.ranks
        self._keeps_weights = plan.shard != "full"
        self._names = {module: name for name, module in model.named_modules()}
        self._usual_orders: dict[bool, list[nn.Module]] = {}  # in train mode and in eval mode
        self._order: list[nn.Module] | None = None  # of the training pass that is under way
        self._gathered: dict[Tensor, str] = {}  # the whole parameters of the pass under way, with their names
        _drop_layers_in_lockstep(model, blocks)

        policy = CPUOffloadPolicy(pin_memory=mesh.on_gpu) if plan.offload else OffloadPolicy()
        self._root: Any = Caller(model)
        self._units: list[Any] = [*blocks, self._root]
        for unit in self._units:
            reshard = unit is not self._root and not self._keeps_weights
            fully_shard(unit, mesh=grid, offload_policy=policy, reshard_after_forward=reshard)
            unit.register_forward_pre_hook(self._note_weights)
        for block in blocks:
            block.register_forward_pre_hook(self._check_order, prepend=True)  # before its collective
        super().__init__(model)
        self._offloaded = list(self.trained.values()) if plan.offload else []

    def backward(self, loss: Callable[[nn.Module], Tensor], weight: float, last: bool) -> None:
        self._root.set_reshard_after_backward(last or not self._keeps_weights)
        self._order = []
        value: Tensor = self._root(loss)
        order, self._order = self._order, None
        if (usual := self._usual_orders.get(self.model.training, order)) != order:
            self._refuse(usual[min(len(order), len(usual) - 1)])
        self._usual_orders[self.model.training] = order
        # FSDP exchanges only the gradients that exist, and another rank may have used what this one did not.
        reached = leaves(value)
        for parameter, name in self._gathered.items():
            if parameter not in reached:
                parameter.grad = torch.zeros_like(parameter)
            elif self.used is not None:
                self.used.add(name)
        self._gathered.clear()
        with _adding_afterwards(self._offloaded):
            (value * (weight * self._ranks)).backward()  # FSDP takes the mean over ranks
        if last:
            self._reshard()

    def infer(self, function: Callable[[nn.Module], T]) -> T:
        with torch.no_grad():
            result: T = self._root(function)
        self._reshard()
        return result

    def recover(self) -> None:
        self._order, self._gathered = None, {}
        if hasattr(self._root, "reset_iter_state"):  # torch 2.13
            self._root.reset_iter_state()

    def _reshard(self) -> None:
        for unit in self._units:
            unit.reshard()

    def _note_weights(self, unit: nn.Module, _: Any) -> None:
        if self._order is not None:
            named = self.model.named_parameters() if unit is self._root else unit.named_parameters(self._names[unit])
            self._gathered |= {p: name for name, p in named if p.requires_grad and not hasattr(p, "to_local")}

    def _check_order(self, block: nn.Module, _: Any) -> None:
        if self._order is None:
            return
        at, usual = len(self._order), self._usual_orders.get(self.model.training)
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


def _drop_layers_in_lockstep(model: nn.Module, blocks: list[nn.Module]) -> None:
    """Layerdrop skips blocks at random. Here they always run, and a dropped one's output counts for nothing."""
    stacks: list[Any] = [
        m for m in model.modules() if hasattr(m, "layers") and set(m.children()) and _all_in(m, blocks)
    ]
    owners = [stack if hasattr(stack, "layerdrop") else getattr(stack, "config", None) for stack in stacks]
    for stack, owner, rate in zip(stacks, owners, [getattr(owner, "layerdrop", 0) for owner in owners], strict=True):
        if rate:
            owner.layerdrop = 0.0  # type: ignore[union-attr]
            for layer in stack.layers:
                layer.register_forward_hook(partial(_maybe_drop, rate), with_kwargs=True)


def _all_in(stack: Any, blocks: list[nn.Module]) -> bool:
    return isinstance(stack.layers, nn.ModuleList) and set(stack.layers) <= set(blocks)


def _maybe_drop(rate: float, layer: nn.Module, arguments: Any, options: Any, output: Any) -> Any:
    if not layer.training or torch.rand([]) >= rate:
        return output
    given = arguments[0] if arguments else options["hidden_states"]
    return given + 0 * output if isinstance(output, Tensor) else (given + 0 * output[0], *output[1:])
