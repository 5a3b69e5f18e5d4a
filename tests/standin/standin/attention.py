"""Attention by the kernel that CUDA would choose. Of a fused one, only the inputs and the output take device memory."""

from collections import Counter

import torch

from standin import api, card
from standin.operators import drawing_from
from standin.storage import aten, on_device, on_host, register

_OPERATOR = aten.scaled_dot_product_attention.default
calls = Counter()  # by kernel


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


def _kernel(query, key, value, mask):
    """By the conditions in torch's sdp_utils.cpp, with cuDNN off."""
    is_new, width = api.get_device_capability() >= (8, 0), query.shape[-1]
    if query.ndim != 4 or query.dtype == torch.float64:
        return "math"
    if is_new and query.dtype.itemsize == 2 and mask is None and width == value.shape[-1] <= 256:
        return "flash"
    is_grouped = key.shape[1] != query.shape[1] and torch.__version__ < "2.14"
    is_aligned = all(each.shape[-1] * query.dtype.itemsize % 16 == 0 for each in (query, value))
    return "efficient" if is_aligned and not is_grouped and (is_new or query.dtype != torch.bfloat16) else "math"


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **options):
    calls[kernel := _kernel(query, key, value, attn_mask)] += 1
    options |= {"dropout_p": dropout_p, "is_causal": is_causal}
    if attn_mask is not None and attn_mask.dtype == torch.bool:  # the kernels take one that is added
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    inputs = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    if kernel == "math":
        return aten._scaled_dot_product_attention_math.default(*inputs, **options)[0]
    return _Fused.apply(options, *inputs)


register(_OPERATOR, "AutogradPrivateUse1", _attention)
