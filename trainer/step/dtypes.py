"""Which dtype each parameter is held in, and how a model runs with some of them in half precision.

Only matrices are narrowed, most of which autocast would cast anyway. All else computes as it would in fp32.
"""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HALF = (torch.bfloat16, torch.float16)
_SLICE = 2**23  # values
_ALIGNMENT = 64  # bytes, as torch allocates


def matrices(module: nn.Module) -> list[str]:
    """The names of the module's own weights that are only multiplied or looked up."""
    if type(module).__name__.endswith("Experts"):  # transformers holds a layer of all experts in one parameter
        return [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
    usual = isinstance(module, nn.Linear | nn.Embedding | nn.modules.conv._ConvNd) or type(module).__name__ == "Conv1D"
    return ["weight"] if usual and "weight" in module._parameters else []


def held_dtypes(model: nn.Module, frozen: str, all_frozen: bool = False) -> dict[nn.Parameter, torch.dtype]:
    """`frozen` for the matrices that do not train, and fp32 for all other floats."""
    dtypes = {p: torch.float32 if p.is_floating_point() else p.dtype for p in model.parameters()}
    narrow = (module.get_parameter(name) for module in model.modules() for name in matrices(module))
    return dtypes | {p: DTYPES[frozen] for p in narrow if p.is_floating_point() and (all_frozen or not p.requires_grad)}


def hold(model: nn.Module, frozen: str = "fp32", device: torch.device | None = None, values: bool = True) -> nn.Module:
    """Cast and move one parameter at a time, so that no second copy of the model exists. Or only make room for them."""
    for parameter, dtype in held_dtypes(model, frozen).items():
        data = parameter.detach()
        # A CPU's kernels round by alignment, and a view of a file need not have that of a tensor from a checkpoint.
        is_askew = data.is_cpu and data.data_ptr() % _ALIGNMENT != 0
        moved = partial(data.to, copy=is_askew) if values else partial(torch.empty_like, data)
        parameter.data = moved(device=device, dtype=dtype)
    return model


@contextlib.contextmanager
def widening(model: nn.Module, mixed: bool) -> Iterator[None]:
    """For a pass. The model's code sees its half-precision parameters in fp32, but for matrices under autocast.

    If the pass is not `mixed`, that is every weight, so backward casts them again instead of keeping the copies.
    """
    owners = [module for module in model.modules() if module._parameters]
    with contextlib.ExitStack() as stack:
        if not mixed:
            stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_without_copy, _with_copy))
        for kind in {type(module) for module in model.modules()}:
            if isinstance(getattr(kind, "dtype", None), property):  # transformers' would be that of the embeddings
                stack.enter_context(mock.patch.object(kind, "dtype", torch.float32))
        for module in owners:
            module._parameters = _Widening(module)
            stack.callback(_restore, module)
            if isinstance(module, nn.Embedding):  # or the sums of all later layers would be in half precision too
                stack.enter_context(module.register_forward_hook(_in_fp32))
            if not mixed and is_sliced(module):
                stack.enter_context(mock.patch.object(module, "forward", partial(_by_slices, module)))
        yield


class _Widening(dict[str, Any]):
    """A module's parameters. `module.weight` goes through `__getitem__`, and `named_parameters` does not."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module._parameters)
        self._matrices = matrices(module)

    def __getitem__(self, name: str) -> Any:
        held = super().__getitem__(name)
        if held is None or held.dtype not in HALF or hasattr(held, "to_local"):
            return held
        if name in self._matrices and torch.is_autocast_enabled(held.device.type):
            return held
        return _widened(held)


def _widened(held: Tensor) -> Tensor:
    wide = held.float()
    if not torch.compiler.is_compiling():
        vars(wide)["widened_from"] = held
    return wide


def is_sliced(module: nn.Module) -> bool:
    """Whether it is too large to widen at once, as a vocabulary's embeddings and output layer are."""
    held = module._parameters.get("weight")
    is_large = held is not None and held.dtype in HALF and held.numel() > 2 * _SLICE
    return is_large and type(module) in (nn.Linear, nn.Embedding)


def _by_slices(module: Any, inputs: Tensor) -> Tensor:
    held = module._parameters.get("weight")
    if isinstance(module, nn.Embedding):
        return F.embedding(inputs, held)
    outputs = torch.cat([F.linear(inputs, _widened(rows)) for rows in held.split(_SLICE // held.shape[1])], dim=-1)
    return outputs if module.bias is None else outputs + module.bias


def _restore(module: nn.Module) -> None:
    module._parameters = dict(module._parameters.items())


def _in_fp32(_: nn.Module, __: Any, output: Any) -> Any:
    return output.float() if isinstance(output, Tensor) and output.dtype in HALF else output


def _without_copy(saved: Tensor) -> Any:
    held = getattr(saved if saved._base is None else saved._base, "widened_from", None)
    return saved.detach() if held is None else (held, saved.shape, saved.stride(), saved.storage_offset())


def _with_copy(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed[0].detach().float().as_strided(*packed[1:])
