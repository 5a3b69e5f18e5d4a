"""A model's blocks through `torch.compile`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn

from samestep.compat import of_torch


class Compiled:
    """Like blocks share one graph, and it takes any shape. Evaluation is not compiled: generating would recompile."""

    def __init__(self, is_optional: bool) -> None:
        """If it `is_optional`, it waits to be switched on, and a graph that fails to compile runs as it is."""
        self.is_optional, self.is_on = is_optional, not is_optional
        self.has_blocks = False

    def wrap(self, blocks: list[nn.Module]) -> None:
        options: Any = {"fallback_random": True}  # or what is not keyed would differ from a pass without a graph
        # torch would compile these without asking the mode that keys them.
        for function in torch.rand_like, torch.randn_like, torch.randint_like, torch.normal:
            of_torch.keep_out_of_graphs(function)
        of_torch.keep_order_of_graphs()
        self.has_blocks = True
        for block in blocks:
            compiled = torch.compile(block.forward, dynamic=True, options=options)
            block.forward = partial(self._call, block, compiled, block.forward)

    def _call(
        self, block: nn.Module, compiled: Callable[..., Any], plain: Callable[..., Any], /, *given: Any, **options: Any
    ) -> Any:
        if not self.is_on or not (block.training or torch.is_grad_enabled()):
            return plain(*given, **options)
        with of_torch.eager_on_failure(self.is_optional), of_torch.with_independent_sizes():
            return compiled(*given, **options)
