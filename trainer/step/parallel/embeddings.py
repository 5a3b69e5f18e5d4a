"""Embeddings that add their gradient by rows. torch makes one of the whole table for each use, nearly all zeros."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_VOCABULARY = 128  # rows. A smaller table, as of relative positions, is looked up far more often than it has rows


def add_gradients_by_rows(model: nn.Module) -> None:
    """For unsharded weights on a CPU, whose `grad` every pass finds. A GPU would add the rows in no fixed order."""
    for table in (module for module in model.modules() if type(module) is nn.Embedding):
        is_plain = table.max_norm is None and not table.scale_grad_by_freq
        if is_plain and table.weight.requires_grad and table.num_embeddings >= _VOCABULARY:
            table.forward = partial(_looked_up, table)  # type: ignore[method-assign]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _looked_up(table: nn.Embedding, input: Tensor) -> Any:
    return _Lookup.apply(table.weight, input, table)  # type: ignore[no-untyped-call]


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, ids: Tensor, table: nn.Embedding) -> Tensor:
        ctx.ids, ctx.table = ids.flatten(), table
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """The zeros that it returns take no memory. They tell DDP that the weight was used, and is now ready."""
        weight, rows = ctx.table.weight, gradient.reshape(-1, ctx.table.embedding_dim)
        if ctx.table.padding_idx is not None:
            rows = rows.masked_fill((ctx.ids == ctx.table.padding_idx)[:, None], 0)
        weight.grad.index_add_(0, ctx.ids, rows)
        return weight.new_zeros(()).expand_as(weight), None, None
