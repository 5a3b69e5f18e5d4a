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

from samestep.compat.attributes import replaced
from samestep.trainer.step.parallel.host_inputs import HostInputs
from samestep.trainer.step.passes import running

_CACHES = "cache", "past_key_values", "layer_past"
_KEEPS_CACHE = "keeps_its_cache"  # in a pass without a graph. A recomputed block has this once it was given a cache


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


def blocks_with_a_cache(model: nn.Module) -> list[nn.Module]:
    """The recomputed blocks that were given a cache of keys and values, which they get only without a graph."""
    return [module for module in model.modules() if _KEEPS_CACHE in vars(module)]


@contextlib.contextmanager
def without_caches(blocks: list[nn.Module]) -> Iterator[None]:
    """Run passes without a graph in which these blocks compute what they do with one."""
    with contextlib.ExitStack() as stack:
        for block in blocks:
            stack.enter_context(replaced(block, _KEEPS_CACHE, False))
        yield


def _checkpointed(
    block: nn.Module, forward: Callable[..., Any], host: HostInputs | None, /, *arguments: Any, **options: Any
) -> Any:
    caches = [options[name] for name in _CACHES if hasattr(options.get(name), "update")]
    caches += [each for each in arguments if hasattr(each, "get_seq_length")]
    # A block that runs twice would fill its cache twice.
    if caches and (not vars(block).setdefault(_KEEPS_CACHE, True) or torch.is_grad_enabled()):
        options = {name: None if id(each) in map(id, caches) else each for name, each in options.items()}
        arguments = tuple(None if id(each) in map(id, caches) else each for each in arguments)
    if not torch.is_grad_enabled():
        return forward(*arguments, **options)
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
