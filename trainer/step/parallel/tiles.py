"""Running the layers that treat each token alone, the feed-forward and the norms, on some of a pass's tokens at a time.

Each tile keeps only its input, and runs again in the backward pass. The check before step 1 compares that with the
model's own forward pass.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from samestep.trainer.step.passes import running

_MOST_TILES = 16  # sharded ranks add up the tiles' gradients in the run's precision
_LEAST_VALUES = 2**19  # in a tile's input, if there are more than two
_FEED_FORWARDS = ("mlp", "feed_forward", "ffn", "block_sparse_moe")


def tile(model: nn.Module, blocks: list[nn.Module]) -> None:
    vars(model)["runs_in_tiles"] = _MOST_TILES  # a loss over tokens takes at least as many chunks
    for layer in (layer for block in blocks for layer in tiled_layers(block)):
        layer.forward = partial(_in_tiles, layer.forward)


def tiled_layers(block: nn.Module) -> Iterator[nn.Module]:
    for name, child in block.named_children():
        if name in _FEED_FORWARDS or type(child).__name__.endswith(("RMSNorm", "LayerNorm")):
            yield child


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _in_tiles(forward: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Even a short pass has two tiles, so that the checks see them. A survey of draws has to see the layer whole."""
    micro, draws, _ = running()
    states = arguments[0] if len(arguments) == 1 and not options else None
    is_allowed = micro.traits.is_cut_free and micro.traits.is_keyable and not (micro.watched and micro.step)
    if not (isinstance(states, Tensor) and states.ndim == 3 and is_allowed) or micro.unoptimised:
        return forward(*arguments, **options)
    count, outputs, start = min(max(states.numel() // _LEAST_VALUES, 2), _MOST_TILES), [], 0

    def run(part: Tensor) -> Any:
        return forward(part.contiguous())  # a mixture of experts takes a flat view

    for part in states.chunk(count, dim=1):
        with draws.on_tokens(start, part.shape[1], states.shape[1]):
            outputs.append(checkpoint(run, part, use_reentrant=False) if torch.is_grad_enabled() else run(part))
        start += part.shape[1]
    if isinstance(outputs[0], Tensor):
        return torch.cat(outputs, dim=1)
    return tuple(
        torch.cat(parts, dim=parts[0].ndim - 2) for parts in zip(*outputs, strict=True)
    )  # and a router's scores
