"""The fields of peft's layers. Importing this imports peft."""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class Linear(lora.Linear):  # type: ignore[misc]
    """The matrix kernel scales and adds the adapter's product. peft goes over the layer's output three times."""

    def forward(self, states: Tensor, *others: Any, **options: Any) -> Any:
        if others or options or self.merged or self.disable_adapters or not torch.is_grad_enabled():
            return super().forward(states, *others, **options)
        down, up, flat = self.lora_A["default"], self.lora_B["default"].weight, states.reshape(-1, states.shape[-1])
        low, output = down(self.lora_dropout["default"](states).reshape(flat.shape)), self.base_layer(flat)
        output.addmm_(low.to(output.dtype), up.T.to(output.dtype), alpha=self.scaling["default"])
        return output.view(*states.shape[:-1], len(up))


def add_in_one_product(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = Linear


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
