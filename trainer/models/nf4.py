"""Frozen linear layers in 4 bits, as in QLoRA: NF4 in blocks of 64, whose scales are quantised too.

bitsandbytes does the arithmetic. Its own layer hides its state in a subclass of Parameter, and ours holds plain
parameters, which DDP, FSDP, checkpoints and the memory trace treat like any others.
"""

import functools
import importlib.util
import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from samestep.compat import of_torch, of_transformers
from samestep.compat.of_torch import is_fake
from samestep.configs import Refusal

_BLOCK, _SCALE_BLOCK = 64, 256
_PUBLISHED = "published_in_4_bits"  # the attribute in which a layer carries its parts until it is packed
Parts = dict[str, Tensor]  # packed and scales; and scale_scales and scale_offset, if the scales are quantised


def require() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise Refusal("4-bit weights and adamw8bit need bitsandbytes, which is missing. Run: pip install bitsandbytes")


@functools.cache
def library() -> Any:
    """bitsandbytes, imported. On some processors, importing it would download a kernel from the hub."""
    require()
    hidden = os.environ.get("USE_HUB_KERNELS", "NO") == "NO"
    before = sys.modules.pop("kernels", None) if hidden else None
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    try:
        sys.modules.update({"kernels": None} if hidden else {})  # type: ignore[dict-item]
        return importlib.import_module("bitsandbytes.functional")
    finally:
        if hidden:
            del sys.modules["kernels"]
            sys.modules.update({"kernels": before} if before else {})


class Quantised(nn.Module):
    """What a linear layer becomes."""

    packed: Tensor
    shape: tuple[int, int]  # outputs x inputs
    bias: Any

    def forward(self, inputs: Tensor) -> Tensor:
        return _Product.apply(inputs.to(self._dtype()), self.bias, self)  # type: ignore[no-any-return, no-untyped-call]

    @property
    def weight(self) -> Tensor:
        """The dequantised weight, for the models that read it themselves."""
        matrix: Tensor = self.matrix(self._dtype())
        return matrix.T if isinstance(self, Conv1D) else matrix

    def _dtype(self) -> torch.dtype:
        kind = self.packed.device.type
        return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else torch.float32

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def matrix(self, dtype: torch.dtype) -> Tensor:
        if self.packed.is_meta or is_fake(self.packed):
            return self.packed.new_empty(self.shape, dtype=dtype)
        bnb, parts = library(), self._parameters
        scales = parts["scales"]
        if "scale_offset" in parts:
            code = _scale_code(self.packed.device)
            nested = bnb.QuantState(parts["scale_scales"], code=code, blocksize=_SCALE_BLOCK, dtype=torch.float32)
            scales = bnb.dequantize_blockwise(scales, nested) + parts["scale_offset"]
        state = bnb.QuantState(scales, self.shape, blocksize=_BLOCK, quant_type="nf4", dtype=dtype)
        return bnb.dequantize_4bit(self.packed, state).view(self.shape)  # type: ignore[no-any-return]


class QuantisedLinear(Quantised, nn.Linear): ...  # type: ignore[override]


class QuantisedConv1D(Quantised, Conv1D): ...  # type: ignore[misc]


def _packed_kind(layer: nn.Module) -> Any:
    """None if it cannot be packed. Subclasses of Linear other than Falcon's may compute something else."""
    is_linear = type(layer) is nn.Linear or type(layer).__name__ == "FalconLinear"
    return QuantisedLinear if is_linear else QuantisedConv1D if type(layer) is Conv1D else None


class _Product(torch.autograd.Function):
    """Backward unpacks the matrix again, so that it is not kept."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, bias: Tensor | None, layer: Quantised) -> Tensor:
        ctx.layer = layer
        return F.linear(inputs, layer.matrix(inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, slope: Tensor) -> tuple[Tensor | None, ...]:
        d_inputs = slope @ ctx.layer.matrix(slope.dtype) if ctx.needs_input_grad[0] else None
        d_bias = slope.reshape(-1, slope.shape[-1]).sum(dim=0, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        return d_inputs, d_bias, None


@functools.cache
def _scale_code(device: torch.device) -> Tensor:
    return library().create_dynamic_map().to(device)  # type: ignore[no-any-return]


def quantise(model: nn.Module, device: torch.device, home: torch.device) -> None:
    """Pack the frozen linear layers on `device`, and leave them at `home`.

    As in transformers, the output layer and those that need fp32 stay.
    """
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    head = getattr(model, "get_output_embeddings", lambda: None)()
    delicate = of_transformers.layers_in_fp32(model)
    named = (layer for name, layer in model.named_modules() if delicate.isdisjoint(name.split(".")))
    layers: list[Any] = [layer for layer in named if _packed_kind(layer) and layer is not head]
    layers = [layer for layer in layers if not layer.weight.requires_grad and uses[id(layer.weight)] == 1]
    if not layers:
        raise Refusal(
            "Weights in 4 bits cannot train, and this model has no frozen linear layer. "
            "Set model.lora.rank=16, or freeze layers with model.train_only."
        )
    for layer in layers:
        matrix = layer.weight.detach().T if isinstance(layer, Conv1D) else layer.weight.detach()
        _replace_weight(layer, _room_for(layer, True) if matrix.is_meta else _quantised(matrix.to(device), home))


def _quantised(matrix: Tensor, home: torch.device) -> Parts:
    packed, state = library().quantize_4bit(
        matrix.contiguous(), blocksize=_BLOCK, compress_statistics=True, quant_type="nf4"
    )
    return {name: part.to(home) for name, part in _parts(packed, state).items()}


def _parts(packed: Tensor, state: Any) -> Parts:
    parts = {"packed": packed.view(torch.uint8).view(-1, 1), "scales": state.absmax}
    if state.nested:
        parts |= {"scale_scales": state.state2.absmax, "scale_offset": state.offset.float().reshape(1)}
    return parts


def _room_for(layer: Any, nested: bool) -> Parts:
    count, new = layer.weight.numel(), layer.weight.new_empty
    blocks = math.ceil(count / _BLOCK)
    parts = {"packed": new((count + 1) // 2, 1, dtype=torch.uint8)}
    parts["scales"] = new(blocks, dtype=torch.uint8 if nested else torch.float32)
    if nested:
        sizes = {"scale_scales": math.ceil(blocks / _SCALE_BLOCK), "scale_offset": 1}
        parts |= {name: new(size, dtype=torch.float32) for name, size in sizes.items()}
    return parts


def _replace_weight(layer: Any, parts: Parts) -> None:
    """Give a layer its 4-bit parts in place, so that it keeps its name, its hooks and its adapter."""
    shape = of_torch.parameters_of(layer).pop("weight").shape
    layer.shape = tuple(shape[::-1] if isinstance(layer, Conv1D) else shape)
    layer.__class__ = _packed_kind(layer)
    for name, part in parts.items():
        layer.register_parameter(name, nn.Parameter(part, requires_grad=False))


def quantise_as_stored(model: nn.Module, stored: Collection[str]) -> None:
    """Make room for the 4-bit parts that a checkpoint has under the names in `stored`."""
    for name in (name.removesuffix(".packed") for name in stored if name.endswith(".packed")):
        _replace_weight(layer := model.get_submodule(name), _room_for(layer, f"{name}.scale_offset" in stored))


def dequantise(part: nn.Module) -> None:
    """Back to plain layers, with the values that the packed ones compute with, in fp32."""
    for layer in (layer for layer in part.modules() if isinstance(layer, Quantised)):
        weight = nn.Parameter(layer.weight.contiguous(), requires_grad=False)
        of_torch.set_parameters(layer, {"weight": weight, "bias": layer.bias})
        layer.__class__ = type(layer).__bases__[1]


def adopt_published(model: nn.Module) -> None:
    """Replace the layers that transformers has loaded in 4 bits by plain ones without values, which peft can adapt."""
    for name, loaded in list(model.named_modules()):
        if state := getattr(getattr(loaded, "weight", None), "quant_state", None):
            outputs, inputs = state.shape
            with torch.device("meta"):
                layer = Conv1D(outputs, inputs) if loaded.source_cls is Conv1D else nn.Linear(inputs, outputs)
            layer.weight, layer.bias = nn.Parameter(torch.tensor(math.nan).expand(layer.weight.shape)), loaded.bias
            vars(layer)[_PUBLISHED] = _parts(loaded.weight.data, state)
            model.set_submodule(name, layer)


def use_published(model: nn.Module) -> bool:
    """Give those layers their values, and say whether there were any."""
    layers: dict[str, Any] = {name: layer for name, layer in model.named_modules() if _PUBLISHED in vars(layer)}
    for name, layer in layers.items():
        if layer.weight.requires_grad:
            raise Refusal(
                f"{name} was published in 4 bits, and so cannot train. Set model.lora.rank=16, or freeze it with "
                "model.train_only, or name the model that it was quantised from."
            )
        _replace_weight(layer, vars(layer).pop(_PUBLISHED))
    return bool(layers)
