"""Attention as a fused kernel has it: only its inputs and its output take device memory."""

import torch

from standin import card
from standin.operators import drawing_from
from standin.storage import aten, on_device, on_host, register

_OPERATOR = aten.scaled_dot_product_attention.default


def _attend(generator, inputs, options):
    with drawing_from(generator), torch.autocast("cpu", enabled=False):
        return _OPERATOR.decompose(*inputs, **options)


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx, options, *inputs):
        if any(tensor.is_cpu for tensor in inputs):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found gpu:0 and cpu, in {_OPERATOR}"
            )
        ctx.options, ctx.generator, card.busy = options, card.generator.clone_state(), True
        output = on_device(_attend(card.generator, list(map(on_host, inputs)), options))
        ctx.save_for_backward(*inputs, output)
        return output

    @staticmethod
    def backward(ctx, d_output):
        needed = ctx.needs_input_grad[1:]
        inputs = [on_host(tensor).requires_grad_(need) for tensor, need in zip(ctx.saved_tensors, needed, strict=False)]
        with torch.enable_grad():
            _attend(ctx.generator.clone_state(), inputs, ctx.options).backward(on_host(d_output))
        return None, *(None if tensor.grad is None else on_device(tensor.grad) for tensor in inputs)


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    inputs = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    return _Fused.apply(options | {"dropout_p": dropout_p, "is_causal": is_causal}, *inputs)


register(_OPERATOR, "AutogradPrivateUse1", _attention)
