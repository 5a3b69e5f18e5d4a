"""torch's private names, and what differs between its versions."""

import contextlib
import functools
import inspect
import logging
import os
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import FrameType, SimpleNamespace
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensorMode, is_fake
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from samestep.compat.attributes import replaced

__all__ = [  # noqa: RUF022
    "FakeTensorMode", "is_fake", "TorchDispatchMode",
    "TreeSpec", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten",
]  # fmt: skip

BatchNorm, Convolution = nn.modules.batchnorm._BatchNorm, nn.modules.conv._ConvNd
DisableTorchFunction = torch._C.DisableTorchFunction
SAMPLERS = torch._standard_gamma, torch._sample_dirichlet  # behind torch.distributions
foreach_copy, foreach_div, foreach_lerp = torch._foreach_copy_, torch._foreach_div_, torch._foreach_lerp_
foreach_mul, foreach_zero = torch._foreach_mul_, torch._foreach_zero_
_ROUNDS = 2000  # of a rendezvous
fake_tensor_log = logging.getLogger("torch._subclasses.fake_tensor")


class AnyBatchNorm(nn.modules.batchnorm._BatchNorm):
    def _check_input_dim(self, input: Tensor) -> None:
        """It takes any number of dimensions."""


def parameters_of(module: nn.Module) -> dict[str, Any]:
    """The very dict in which `module.weight` is looked up."""
    return module._parameters


def set_parameters(module: nn.Module, parameters: dict[str, Any]) -> None:
    vars(module)["_parameters"] = parameters


def change_tensors(module: nn.Module, change: Callable[[Tensor], Tensor]) -> None:
    """Change a module's tensors as `Module.to` does, which FSDP keeps track of."""
    module._apply(change)


def module_called_in(frame: FrameType) -> nn.Module | None:
    return frame.f_locals.get("self") if frame.f_code.co_name == "_call_impl" else None


def base_of(tensor: Tensor) -> Tensor:
    """What it is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """It rises with each change in place."""
    return tensor._version


def is_transformed() -> bool:
    """Whether `torch.func` is at work, as for `jvp`. It takes only plain operators."""
    return torch._C._are_functorch_transforms_active()


def after_backward(call: Callable[[], None]) -> None:
    """From a hook, have `call` run once the backward pass has queued all of its work."""
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(call)


@contextlib.contextmanager
def ending_checkpoints() -> Iterator[None]:
    """In torch 2.11, a checkpointed block that fails goes on taking all saved tensors while its traceback lives."""
    try:
        yield
    except Exception as error:
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if frame.f_globals is vars(torch.utils.checkpoint):
                frame.clear()
        raise


def divide_gradients(optimizer: torch.optim.Optimizer, divisor: Tensor | None) -> None:
    """Fused AdamW divides as it reads each gradient, which is how torch's GradScaler uses it."""
    vars(optimizer)["grad_scale"] = divisor


def with_graphs(count: int) -> Any:
    """A context in which a function may be compiled so many times."""
    return torch._dynamo.config.patch(recompile_limit=count)


def eager_on_failure(is_allowed: bool) -> Any:
    """A context in which a function that fails to compile may run as it is."""
    return torch._dynamo.config.patch(suppress_errors=is_allowed)


def with_independent_sizes() -> Any:
    """A context in which sizes that are equal by chance do not have to stay so for a graph to serve."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)  # type: ignore[attr-defined, unused-ignore]


def keep_order_of_graphs() -> None:
    """Where two graphs take the same inputs, a block that runs again has to get the one that it got before."""
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined, unused-ignore]


def keep_out_of_graphs(function: Callable[..., Any]) -> None:
    torch._dynamo.disallow_in_graph(function)


def collectives_entered(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def admit_later_nodes(store: Any) -> None:
    """Let nodes join an elastic torchrun, whose rendezvous has this store.

    A new node waits there for rank 0's address, under the number of the round. The others send it only in the first.
    """
    rounds = (f"torch.rendezvous.{os.environ['TORCHELASTIC_RUN_ID']}.{number}" for number in range(_ROUNDS))
    keys = [(prefix, name) for prefix in rounds for name in ("MASTER_ADDR", "MASTER_PORT")]
    store.multi_set([f"{prefix}/{name}" for prefix, name in keys], [os.environ[name] for _, name in keys])


def without_buffer_sync() -> dict[str, Any]:
    """DDP's argument for that, which torch 2.13 renamed."""
    renamed = "forward_sync_buffers" in inspect.signature(nn.parallel.DistributedDataParallel).parameters
    return {"forward_sync_buffers" if renamed else "broadcast_buffers": False}


def hide_from_ddp(module: nn.Module, names: list[str]) -> None:
    """DDP then neither sends these parameters to the other ranks nor exchanges their gradients."""
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, names)


@functools.cache
def varlen_takes_groups() -> bool:
    """Whether several heads of queries may share their keys, as from torch 2.13 on."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in inspect.signature(varlen_attn).parameters


@functools.cache
def efficient_attention_takes_groups() -> bool:
    return bool(torch.__version__ >= "2.14")


def _groups(units: Iterable[Any]) -> list[Any]:
    return list(filter(None, (unit._get_fsdp_state()._fsdp_param_group for unit in units)))


def set_fsdp_policy(units: Iterable[nn.Module], policy: Any) -> None:
    """FSDP keeps buffers in the dtype of its last mixed-precision policy. The units are resharded."""
    for group in _groups(units):
        group.mp_policy = policy
        group._init_mp_dtypes()
        for parameter in group.fsdp_params:
            parameter.all_gather_outputs = []
            vars(parameter).pop("_unsharded_param", None)


def sharding_whole_numbers() -> contextlib.AbstractContextManager[Any]:
    """torch 2.11 first asks for a gradient of each parameter that it shards, which only floats can have."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param

    def parameter(data: Tensor, requires_grad: bool = True) -> nn.Parameter:
        return nn.Parameter(data, requires_grad and data.is_floating_point())

    return replaced(_fsdp_param, "nn", SimpleNamespace(**vars(nn) | {"Parameter": parameter}))


def never_cast(units: Iterable[nn.Module], parameters: Iterable[Tensor]) -> None:
    """FSDP exchanges these in their own dtypes, whatever its policy is."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    exact = set(parameters)
    for held in (held for group in _groups(units) for held in group.fsdp_params if held.sharded_param in exact):
        held.init_dtype_attrs(MixedPrecisionPolicy())
        held.init_dtype_attrs = lambda _: None


def reset_fsdp(root: Any, units: Iterable[nn.Module]) -> None:
    """Make FSDP ready again after a pass that has failed on all ranks at the same point. Its gradients are dropped."""
    groups = _groups(units)
    for parameter in (parameter for group in groups for parameter in group.fsdp_params):
        parameter.unsharded_accumulated_grad = None
        if hasattr(parameter, "_unsharded_param"):
            parameter._unsharded_param.grad = None
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    # torch 2.11. What ends a backward pass also resets it, and has nothing to exchange without gradients.
    state = root._get_fsdp_state()
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None
    state._comm_ctx.all_gather_state = None
    for group in groups:
        group._to_sharded()
