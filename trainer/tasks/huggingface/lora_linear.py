"""A linear layer with LoRA, whose adapter's product is scaled and added by the matrix kernel itself.

peft's own forward pass writes that product, scales it and adds it, and so goes over the layer's output three times.
"""

from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn


class Linear(lora.Linear):  # type: ignore[misc]
    def forward(self, states: Tensor, *others: Any, **options: Any) -> Any:
        if others or options or self.merged or self.disable_adapters or not torch.is_grad_enabled():
            return super().forward(states, *others, **options)
        down, up, flat = self.lora_A["default"], self.lora_B["default"].weight, states.reshape(-1, states.shape[-1])
        low, output = down(self.lora_dropout["default"](states).reshape(flat.shape)), self.base_layer(flat)
        output.addmm_(low.to(output.dtype), up.T.to(output.dtype), alpha=self.scaling["default"])
        return output.view(*states.shape[:-1], len(up))


def use_in(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = Linear
