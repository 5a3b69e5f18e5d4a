"""A model's repeated blocks: the units that are sharded and recomputed one at a time."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from samestep.trainer.step.parallel.host_inputs import HostInputs
from samestep.trainer.step.passes import running

_WITHHELD = "went_without_its_cache"


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The outermost members of a ModuleList or Sequential that are more than one layer, and share no weights."""
    found = list(dict.fromkeys(_members(model)))
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))

    def self_contained(block: nn.Module) -> bool:
        own = Counter(id(p) for _, p in block.named_parameters(remove_duplicate=False))
        return bool(own) and all(uses[key] == count for key, count in own.items())

    return list(filter(self_contained, found))


def _members(module: nn.Module) -> Iterator[nn.Module]:
    listed = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if listed and any(True for _ in child.children()) and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from _members(child)


def recompute(blocks: list[nn.Module], on_host: bool = False) -> None:
    """Keep only each block's input, on the device or the host, and run the block again during backward."""
    host = HostInputs() if on_host else None
    for block in blocks:
        block.forward = partial(_checkpointed, block, block.forward, host)


def has_withheld_a_cache(model: nn.Module) -> bool:
    """Whether a recomputed block was given a cache of keys and values, which it gets only in a pass without a graph."""
    return any(_WITHHELD in vars(module) for module in model.modules())


def _is_cache(value: Any) -> bool:
    return hasattr(value, "get_seq_length")


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], host: HostInputs | None, /, *arguments: Any, **options: Any
) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
    if any(map(_is_cache, (*arguments, *options.values()))):  # it would be filled twice
        vars(block)[_WITHHELD] = True
        options = {name: None if _is_cache(each) else each for name, each in options.items()}
        arguments = tuple(None if _is_cache(each) else each for each in arguments)
    # torch restores the random state and autocast only for devices that it finds among the positional arguments.
    tensors = [options, list(itertools.islice(block.parameters(), 1))]
    buffers = dict(block.named_buffers()) if running().micro.traits.moves_buffers else {}
    before, runs = {name: buffer.clone() for name, buffer in buffers.items()}, itertools.count()

    def run(_: Any, *given: Any) -> Any:
        with _with_buffers(block, before) if next(runs) else contextlib.nullcontext():
            return forward(*given, **options)

    with host.taking(arguments[0]) if host and arguments else contextlib.nullcontext():
        return checkpoint(run, tensors, *arguments, use_reentrant=False)


@contextlib.contextmanager
def _with_buffers(block: nn.Module, values: dict[str, torch.Tensor]) -> Iterator[None]:
    """The second run of a block has to see the buffers that the first did, and must not move the real ones."""
    with contextlib.ExitStack() as stack:
        for name, value in values.items():
            path, _, own = name.rpartition(".")
            stack.callback(setattr, module := block.get_submodule(path), own, block.get_buffer(name))
            setattr(module, own, value.clone())
        yield
