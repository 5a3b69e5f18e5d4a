"""Mixed precision: which dtype each parameter is held in, and how a model runs with some of them narrowed.

Trained weights, their gradients and the optimizer's state are always fp32. Only frozen matrices are narrowed, most of
which autocast would cast anyway. All else computes as it would in fp32.
"""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.compat import of_torch, of_transformers
from samestep.compat.attributes import replaced
from samestep.data.parcel import ALIGNMENT
from samestep.trainer.step.mesh import Mesh

#: The dtype that each kind of mixed precision computes in.
MIXED = {"bf16": torch.bfloat16, "fp16": torch.float16}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
HALF = (torch.bfloat16, torch.float16)
_SLICE = 2**23  # values


def choose_precision(asked: str, mesh: Mesh, overflows_fp16: bool) -> str:
    if asked != "auto":
        return asked
    if not mesh.on_gpu:
        return "fp32"
    return "bf16" if mesh.bf16 else "fp32" if overflows_fp16 else "fp16"


def autocast(device: torch.device, precision: str) -> torch.autocast:
    # The cache would hold a second copy of all weights, and sharded weights change under it.
    return torch.autocast(device.type, MIXED.get(precision), enabled=precision in MIXED, cache_enabled=False)


def product_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a matrix product would take it now."""
    kind = tensor.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else tensor.dtype


@dataclass
class LossScale:
    """Keeps small fp16 gradients from rounding to zero.

    torch's GradScaler would cost a second read from the device each step, to learn what the
    gradient norm has told us already.
    """

    value: float = 2.0**16
    good_steps: int = 0
    interval: int = 2000

    def succeeded(self, value: float) -> None:
        """A step was finite at `value`, which is lower than the present one if that overflowed."""
        self.value, self.good_steps = value, self.good_steps + 1 if value == self.value else 1
        if self.good_steps >= self.interval:
            self.value, self.good_steps = value * 2, 0


def matrices(module: nn.Module) -> list[str]:
    """The names of the module's own weights that are only multiplied or looked up."""
    if _holds_experts(module):
        return [name for name, parameter in module.named_parameters(recurse=False) if parameter.ndim == 3]
    usual = isinstance(module, nn.Linear | nn.Embedding | of_torch.Convolution) or type(module).__name__ == "Conv1D"
    return ["weight"] if usual and "weight" in of_torch.parameters_of(module) else []


def _holds_experts(module: nn.Module) -> bool:
    """transformers holds a layer of all experts in one parameter."""
    return type(module).__name__.endswith("Experts")


def held_dtypes(model: nn.Module, frozen: str, all_frozen: bool = False) -> dict[nn.Parameter, torch.dtype]:
    """`frozen` for the matrices that do not train, and fp32 for all other floats."""
    dtypes = {p: torch.float32 if p.is_floating_point() else p.dtype for p in model.parameters()}
    narrow = (module.get_parameter(name) for module in model.modules() for name in matrices(module))
    return dtypes | {p: DTYPES[frozen] for p in narrow if p.is_floating_point() and (all_frozen or not p.requires_grad)}


def packed_parts(model: nn.Module) -> set[nn.Parameter]:
    """The parameters that hold weights in 4 bits, and their scales. No cast may touch them."""
    layers = (parts for module in model.modules() if "packed" in (parts := of_torch.parameters_of(module)))
    return {part for parts in layers for name, part in parts.items() if name != "bias"}


def hold(model: nn.Module, frozen: str = "fp32", device: torch.device | None = None, values: bool = True) -> nn.Module:
    """Cast and move one parameter at a time, so that no second copy of the model exists. Or only make room for them."""
    for parameter, dtype in held_dtypes(model, frozen).items():
        data = parameter.detach()
        # A CPU's kernels round by alignment, and a view of a file need not have that of a tensor from a checkpoint.
        is_askew = data.is_cpu and data.data_ptr() % ALIGNMENT != 0
        moved = partial(data.to, copy=is_askew) if values else partial(torch.empty_like, data)
        parameter.data = moved(device=device, dtype=dtype)
    return model


class Casting:
    """What a model's code sees of its parameters in a pass.

    Those in half precision are in fp32, but for matrices under autocast. Experts are in autocast's dtype, since their
    grouped product is not on autocast's list, and a GPU has a fast kernel for it only in half precision.
    """

    def __init__(self, model: nn.Module, has_halves: bool) -> None:
        modules = [module for module in model.modules() if has_halves or _holds_experts(module)]
        self._has_halves = has_halves
        owners = filter(of_torch.parameters_of, modules)
        self._owners = {m: (matrices(m), m if _holds_experts(m) else None) for m in owners}
        # transformers' `dtype` would be that of the embeddings.
        self._kinds = {type(m) for m in modules if isinstance(getattr(type(m), "dtype", None), property)}
        self._embeddings = [module for module in modules if isinstance(module, nn.Embedding)]

    @contextlib.contextmanager
    def during_pass(self, mixed: bool) -> Iterator[None]:
        """If it is not `mixed`, every weight is widened, so backward casts them again instead of keeping the copies."""
        with contextlib.ExitStack() as stack:
            if self._has_halves and not mixed:
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(_without_copy, _with_copy))
                for module in filter(is_sliced, self._owners):
                    stack.enter_context(replaced(module, "forward", partial(_by_slices, module)))
            for kind in self._kinds:
                stack.enter_context(replaced(kind, "dtype", torch.float32))
            for module in self._embeddings:  # or the sums of all later layers would be in half precision too
                stack.enter_context(module.register_forward_hook(_in_fp32))
            stack.callback(_restore, self._owners)
            for module, roles in self._owners.items():
                of_torch.set_parameters(module, _Cast(of_torch.parameters_of(module), *roles))
            yield


class _Cast(dict[str, Any]):
    """A module's parameters. `module.weight` goes through `__getitem__`, and `named_parameters` does not."""

    def __init__(self, parameters: dict[str, Any], matrices: list[str], experts: nn.Module | None) -> None:
        super().__init__(parameters)
        self._matrices, self._experts = matrices, experts

    def __getitem__(self, name: str) -> Any:
        held = super().__getitem__(name)
        if held is None or hasattr(held, "to_local"):
            return held
        dtype = torch.float32 if held.dtype in HALF else held.dtype
        if name in self._matrices and torch.is_autocast_enabled(held.device.type):
            is_grouped = of_transformers.groups_its_products(self._experts)
            dtype = torch.get_autocast_dtype(held.device.type) if is_grouped else held.dtype
        return held if dtype == held.dtype else _copy_of(held, dtype, as_parameter=self._experts is not None)

    def __setitem__(self, name: str, value: Any) -> None:
        """LoRA on experts takes a parameter out, and puts back what it was given."""
        super().__setitem__(name, getattr(value, "copy_of", value))


def _copy_of(held: Tensor, dtype: torch.dtype = torch.float32, as_parameter: bool = False) -> Tensor:
    copy = held.to(dtype)
    if not torch.compiler.is_compiling():
        copy = nn.Parameter(copy, requires_grad=False) if as_parameter and not held.requires_grad else copy
        vars(copy)["copy_of"] = held
    return copy


def is_sliced(module: nn.Module) -> bool:
    """Whether it is too large to widen at once, as a vocabulary's embeddings and output layer are."""
    held = of_torch.parameters_of(module).get("weight")
    is_large = held is not None and held.dtype in HALF and held.numel() > 2 * _SLICE
    return is_large and type(module) in (nn.Linear, nn.Embedding)


def _by_slices(module: Any, inputs: Tensor) -> Tensor:
    held: Any = of_torch.parameters_of(module).get("weight")
    if isinstance(module, nn.Embedding):
        return F.embedding(inputs, held)
    outputs = torch.cat([F.linear(inputs, _copy_of(rows)) for rows in held.split(_SLICE // held.shape[1])], dim=-1)
    return outputs if module.bias is None else outputs + module.bias


def _restore(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        of_torch.set_parameters(module, dict(of_torch.parameters_of(module).items()))


def _in_fp32(_: nn.Module, __: Any, output: Any) -> Any:
    return output.float() if isinstance(output, Tensor) and output.dtype in HALF else output


def _without_copy(saved: Tensor) -> Any:
    held = getattr(of_torch.base_of(saved), "copy_of", None)
    return saved.detach() if held is None else (held, saved.shape, saved.stride(), saved.storage_offset())


def _with_copy(packed: Any) -> Tensor:
    return packed if isinstance(packed, Tensor) else packed[0].detach().float().as_strided(*packed[1:])
