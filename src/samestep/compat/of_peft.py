"""The fields of peft's layers. Importing this imports peft."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from peft.tuners import lora
from torch import Tensor, nn
from transformers.integrations import moe

from samestep.compat.attributes import replaced
from samestep.compat.of_transformers import groups_its_products


class Experts(lora.ParamWrapper):  # type: ignore[misc]
    """Each routed token goes through its expert's two thin matrices. peft adds their product to all experts' weights.

    There is one of these for each adapted parameter, around the other. The outer one does the work of both.
    """

    def forward(self, *arguments: Any, **options: Any) -> Any:
        experts, plain = self.get_base_layer(), moe._grouped_linear
        if self.merged or self.disable_adapters or not groups_its_products(experts):
            return super().forward(*arguments, **options)
        adapters = {id(_held(layer.get_param())): layer for layer in self.modules() if isinstance(layer, Experts)}

        def adapted(states: Tensor, weight: Tensor, offsets: Tensor, **more: Any) -> Tensor:
            output: Tensor = plain(states, weight, offsets, **more)
            if not (layer := adapters.get(id(_held(weight)))):
                return output
            for factor in layer.factors()[:: 1 if experts.is_transposed else -1]:
                states = plain(states, factor.to(weight.dtype).contiguous(), offsets, None, experts.is_transposed)
            return output.add(states, alpha=layer.scaling["default"])

        with replaced(moe, "_grouped_linear", adapted):
            return moe.grouped_mm_experts_forward(experts, *arguments, **options)

    def factors(self) -> tuple[Tensor, Tensor]:
        """Their product is added to the weights. Zeros make the rank a multiple of 8, as the grouped kernel needs."""
        down, up = self.lora_A["default"].weight, self.lora_B["default"].weight
        down = down.reshape(self.num_experts, -1, down.shape[-1])
        up = up.reshape(len(up), -1, self.num_experts).permute(2, 0, 1)
        down, up = F.pad(down, (0, 0, 0, missing := -down.shape[1] % 8)), F.pad(up, (0, missing))
        return (up, down) if getattr(self, "_did_swap_in_out_features", False) else (down.mT, up.mT)


def _held(weight: Tensor) -> Tensor:
    """A pass may see a copy in another dtype."""
    return getattr(weight, "copy_of", weight)


def avoid_copies(model: Any) -> None:
    """peft would copy all experts' weights, and each adapter's input in fp32, which autocast then rounds again."""
    for layer in model.modules():
        if type(layer) is lora.ParamWrapper:
            layer.__class__ = Experts
        elif type(layer) is lora.Linear:
            layer.cast_input_dtype_enabled = False


@contextlib.contextmanager
def without_importing_bitsandbytes() -> Iterator[None]:
    """peft would, to look for its layers. That takes most of a second, and may download a kernel."""
    with contextlib.ExitStack() as stack:
        for name in () if "bitsandbytes" in sys.modules else ("is_bnb_available", "is_bnb_4bit_available"):
            stack.enter_context(replaced(lora.model, name, lambda: False))
        yield


def set_dropout(layer: Any, rate: float) -> None:
    layer.lora_dropout["default"] = nn.Dropout(rate)


def trained_copies(model: Any) -> dict[str, nn.Module]:
    """The trained copies of the modules that an adapter holds in full."""
    modules = model.named_modules()
    return {name: module.modules_to_save["default"] for name, module in modules if hasattr(module, "original_module")}


def factors_of(model: Any) -> dict[str, tuple[Tensor, Tensor, float]]:
    """Each adapter's first matrix, its second, and their scale."""
    found = {}
    for name, layer in model.named_modules():
        if "default" in getattr(layer, "lora_A", ()):
            found[name] = layer.lora_A["default"].weight, layer.lora_B["default"].weight, layer.scaling["default"]
        elif "default" in getattr(layer, "lora_embedding_A", ()):
            found[name] = layer.lora_embedding_A["default"], layer.lora_embedding_B["default"], layer.scaling["default"]
    return found
