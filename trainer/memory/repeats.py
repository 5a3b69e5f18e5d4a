"""Tracing a deep model by its first blocks. Each later block counts as much as the earlier one of its kind."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.compat.of_torch import tree_leaves

_WORTH_IT = 4  # blocks of a list that need not run


@dataclass
class Stack:
    """The blocks of one list. `traced` are the names of the first few, and a Repeat takes the place of each other."""

    traced: list[str]
    kinds: list[Any]  # of those
    repeats: dict[nn.Module, "Repeat"] = field(default_factory=dict)

    def watch(self, copy: nn.Module, tracker: Any) -> None:
        """`copy` is the model with the repeats in place."""
        self._tracker, self._entries, self._output, self._extra = tracker, list[tuple[int, Any]](), None, 0
        for at, name in enumerate(self.traced):
            copy.get_submodule(name).register_forward_pre_hook(partial(self._enter, at), with_kwargs=True)
        copy.get_submodule(self.traced[-1]).register_forward_hook(lambda _, __, out: setattr(self, "_output", out))

    def _enter(self, at: int, _: object, arguments: Any, options: Any) -> None:
        tensors = [leaf for leaf in tree_leaves((arguments, options)) if isinstance(leaf, Tensor)]
        self._entries[at:] = [(self._tracker.live, tensors[0].shape)]
        if at == len(self.traced) - 1 and tensors[0].requires_grad:
            tensors[0].register_hook(self._release)  # the real peak is in the backward pass of the last block

    def _release(self, _: Tensor) -> None:
        self._tracker.live, self._extra = self._tracker.live - self._extra, 0

    def repeat(self, repeat: "Repeat", arguments: Any, options: Any) -> Any:
        if len(self._entries) == len(self.traced):
            self._enter(len(self.traced), None, arguments, options)
        at = max(at for at, kind in enumerate(self.kinds) if kind == repeat.kind)
        (before, shape), (after, later_shape) = self._entries[at : at + 2]
        if shape != later_shape:
            raise ValueError("the blocks change the shape of their input")
        if torch.is_grad_enabled():
            self._tracker.add(max(after - before, 0))
            self._extra += max(after - before, 0)
        output = self._output
        if repeat.is_last:
            self._output = None
        return output


class Repeat(nn.Module):
    """It has the block's attributes, but not its parameters."""

    def __init__(self, stack: Stack, block: nn.Module, is_last: bool) -> None:
        super().__init__()
        vars(self).update(stack=stack, block=block, kind=_kind(block), is_last=is_last)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["block"], name)

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.stack.repeat(self, arguments, options)


def find_stacks(model: nn.Module, blocks: list[nn.Module]) -> list[Stack]:
    lists: dict[str, dict[str, nn.Module]] = defaultdict(dict)
    for name, module in model.named_modules():
        if module in blocks:
            lists[name.rpartition(".")[0]][name] = module
    stacks = []
    for members in lists.values():
        modules, kinds = list(members.values()), list(map(_kind, members.values()))
        # The very first block may keep less, since its input may need no gradient.
        count = 1 + max((kinds.index(kind, 1) for kind in kinds[1:]), default=0)
        if len(modules) - count >= _WORTH_IT:
            stacks.append(stack := Stack(list(members)[:count], kinds[:count]))
            stack.repeats = {block: Repeat(stack, block, block is modules[-1]) for block in modules[count:]}
    return stacks


def _kind(block: nn.Module) -> Any:
    return type(block), [(name, p.shape, p.requires_grad) for name, p in block.named_parameters()]
