"""Running the layers that treat each token alone, the feed-forward and the norms, on some of a pass's tokens at a time.

Each tile keeps only its input, and runs again in the backward pass. The check before step 1 compares that with the
model's own forward pass.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep.compat import of_transformers
from samestep.trainer.step.passes import running

T = TypeVar("T")
MOST_TILES = 16  # sharded ranks add up the tiles' gradients in the run's precision
_LEAST_VALUES = 2**19  # in a tile's input, if there are more than two
_EXPERTS = ("experts", "shared_expert", "shared_experts")
_FEED_FORWARDS = ("mlp", "feed_forward", "ffn", "block_sparse_moe")


def tile(blocks: list[nn.Module], is_balanced: bool) -> None:
    """A balancing loss reads each router's scores, so then no router takes tiles."""
    for layer in (layer for block in blocks for layer in tiled_layers(block)):
        if not (is_balanced and any(type(part).__name__.endswith(("Router", "Gating")) for part in layer.modules())):
            layer.forward = partial(_in_tiles, layer.forward)


def is_tiled() -> bool:
    """Whether the pass under way runs in tiles. A survey of draws has to see each layer whole."""
    micro = running().micro
    is_keyed = micro.traits.is_cut_free and micro.traits.is_keyable and not (micro.watched and micro.step)
    return micro.tiled and is_keyed and not micro.unoptimised


def each_tile(run: Callable[..., T], tiled: Sequence[Tensor], size: int, *whole: Tensor) -> Iterator[T]:
    """`run(start, *tiles, *whole)` for each tile. Tokens are in the last dimension but one.

    A tensor that `run` closed over would stay until the backward pass, even in a block that is recomputed.
    """
    total, call = tiled[0].shape[-2], partial(checkpoint, run, use_reentrant=False) if torch.is_grad_enabled() else run
    for start, *parts in zip(range(0, total, size), *(each.split(size, dim=-2) for each in tiled), strict=True):
        with running().draws.on_tokens(start, parts[0].shape[-2], total):
            yield call(start, *parts, *whole)


def tiled_layers(block: nn.Module) -> Iterator[nn.Module]:
    """Of a mixture of experts, only the experts where that can be."""
    for name, child in block.named_children():
        if name in _FEED_FORWARDS and of_transformers.routes_tokens(getattr(child, "experts", None)):
            yield from (part for own, part in child.named_children() if own in _EXPERTS)
        elif name in _FEED_FORWARDS or type(child).__name__.endswith(("RMSNorm", "LayerNorm")):
            yield child


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_tiles(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Even a short pass has two tiles, so that the checks see them."""
    tokens = {each.shape[:-1] if isinstance(each, Tensor) and each.ndim in (2, 3) else None for each in arguments}
    if options or len(tokens) != 1 or None in tokens or not is_tiled():
        return forward(*arguments, **options)
    size = math.ceil(arguments[0].shape[-2] / min(max(arguments[0].numel() // _LEAST_VALUES, 2), MOST_TILES))
    outputs = list(each_tile(lambda _, *parts: forward(*(part.contiguous() for part in parts)), arguments, size))

    def joined(parts: Sequence[Tensor]) -> Tensor:
        """A mixture of experts may have flattened the rows."""
        if parts[0].ndim < arguments[0].ndim:
            return torch.cat([part.unflatten(0, (len(arguments[0]), -1)) for part in parts], dim=1).flatten(0, 1)
        return torch.cat(list(parts), dim=-2)

    return joined(outputs) if isinstance(outputs[0], Tensor) else tuple(map(joined, zip(*outputs, strict=True)))
