"""A loss that couples a step's examples, such as a contrastive one, with only one micro-batch's activations held.

A rank runs its later micro-batches without a graph, and its first with one. All ranks then compute the loss over all
outputs. That backward pass also gives the gradient of every other output, which each later micro-batch takes on through
the model when it runs again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samestep.compat.of_torch import tree_leaves, tree_unflatten
from samestep.configs.errors import Refusal
from samestep.data.passes import Pass
from samestep.data.sources.examples import Ints
from samestep.trainer.step.buffers import Buffers
from samestep.trainer.step.loss import TERMS, Loss, Outputs, Part, Sums, flattened, joined, named_sums
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.passes import over_the_step


@dataclass(frozen=True)
class Coupled:
    """Called as a loss, it is `stand_in`: a sum over rows with the same passes, for checks and for trials of memory."""

    forward: Callable[[Any, Any, int], tuple[Sums, Outputs]]  # of the model, a micro-batch and its number of rows
    step_loss: Callable[[Any, Outputs], Sums]  # of the model and the whole step's outputs. It is not divided
    stand_in: Loss

    def __call__(self, model: Any, batch: Any) -> Sums:
        return self.stand_in(model, batch)


def whole_loss(step_loss: Loss, model: nn.Module, outputs: Outputs, terms: int) -> dict[str, Tensor]:
    """The loss over the whole step in fp32, as sums over the step's `terms`, like those of any other loss."""
    with over_the_step(), torch.autocast(tree_leaves(outputs)[0].device.type, enabled=False):
        values = named_sums(step_loss(model, outputs))
    if TERMS in values:
        raise Refusal(f"A loss over the whole step is not divided, so it has no {TERMS!r}. Return its mean as 'loss'.")
    return {name: value * max(terms, 1) for name, value in values.items()}


@dataclass(frozen=True)
class _Gathered:
    """What all ranks have told each other."""

    parts: list[Part]
    terms: int
    busy: int  # on how many ranks the first pass counts

    def index(self, places: Ints, output: Tensor) -> Tensor:
        """Where a micro-batch's entries of an output stand among those of the whole step."""
        every = np.sort(np.concatenate([part.places for part in self.parts]))
        at = every.searchsorted(places[:: len(places) // len(output)])
        return torch.from_numpy(at).to(output.device, non_blocking=True)


class Coupling:
    """One attempt at a step, on one rank. It talks to the others exactly once, even if its share is cut again.

    `weight` is what the strategy's backward pass is given for each of the losses. `end_forward` tells batch norm
    that no more of its layers will come, before the ranks wait for each other here.
    """

    def __init__(
        self, loss: Coupled, mesh: Mesh, weight: float, buffers: Buffers, end_forward: Callable[[], None]
    ) -> None:
        self._loss, self._mesh, self._weight, self._buffers = loss, mesh, weight, buffers
        self._end_forward = end_forward
        self._gathered: _Gathered | None = None
        self._of_split: dict[bytes, Part] = {}  # by their places. A rank that begins again cannot repeat them alone
        self._whole: list[Tensor] = []  # each output of the step. The first backward pass fills its `.grad`

    def losses(self, passes: list[Pass], infer: Callable[[Pass, Callable[[Any, Any], Part]], Part]) -> list[Loss]:
        """What to differentiate for each pass, in order. `infer(micro, function)` runs one without a graph."""

        def outputs(micro: Pass, model: nn.Module, batch: Any) -> Part:
            return Part.of(self._loss.forward(model, batch, len(micro.rows))[1], micro.places, micro.group)

        known: list[Part] = []
        if self._gathered is None:
            for micro in passes[1:]:
                part = self._of_split.get(micro.places.tobytes()) if micro.slice else None
                part = part or infer(micro, partial(outputs, micro))
                if micro.slice:
                    self._of_split[micro.places.tobytes()] = part
                known += [part] * micro.reports
        terms = sum(micro.terms for micro in passes if micro.reports)
        first = partial(self._first, passes[0], known, terms, not all(micro.filler for micro in passes))
        return [first, *(partial(self._later, each) for each in passes[1:])]

    def _first(self, micro: Pass, known: list[Part], terms: int, has_later: bool, model: nn.Module, batch: Any) -> Sums:
        sums, outputs = self._loss.forward(model, batch, len(micro.rows))
        self._end_forward()
        own, layout = flattened(outputs)
        if self._gathered is None:
            first = [Part.of(outputs, micro.places, micro.group)] if micro.reports else []
            self._gathered = self._gather(first + known, terms, micro.reports)
        gathered = self._gathered
        leaves = tree_leaves(joined(gathered.parts, self._mesh.device))
        tensors = self._whole = [leaf.requires_grad_(leaf.is_floating_point()) for leaf in leaves]
        if not micro.filler:
            tensors = [_spliced(leaf, part, gathered, micro.places) for leaf, part in zip(leaves, own, strict=True)]
        with self._buffers.changed_for_step(micro.reports / gathered.busy):
            whole = whole_loss(self._loss.step_loss, model, tree_unflatten(tensors, layout), gathered.terms)
        # Each rank that has rows counts an equal part of the loss, so that its own parameters count once in all.
        counted = {name: value / gathered.busy for name, value in whole.items()}
        if micro.filler and has_later:  # its own backward pass has no weight, and a split pass follows
            floats = [leaf for leaf in leaves if leaf.requires_grad]
            (counted["loss"] * self._weight * self._mesh.gradient_axis.size).backward(inputs=floats, retain_graph=True)
        return _added(named_sums(sums), counted, _linked(own, [None] * len(own)))

    def _gather(self, own: list[Part], terms: int, is_busy: bool) -> _Gathered:
        self._mesh.activity.mark("the exchange of outputs")
        by_rank, all_terms, busy = zip(*self._mesh.gather((own, terms, is_busy)), strict=True)
        return _Gathered([part for parts in by_rank for part in parts], sum(all_terms), sum(busy))

    def _later(self, micro: Pass, model: nn.Module, batch: Any) -> Sums:
        gathered = self._gathered
        assert gathered is not None
        sums, outputs = self._loss.forward(model, batch, len(micro.rows))
        own = flattened(outputs)[0]
        factor = self._weight * self._mesh.gradient_axis.size / gathered.busy  # as in the first backward pass
        gradients = [
            None if micro.filler or whole.grad is None else whole.grad[gathered.index(micro.places, part)] / factor
            for whole, part in zip(self._whole, own, strict=True)
        ]
        return _added(named_sums(sums), _linked(own, gradients))


def _spliced(whole: Tensor, own: Tensor, gathered: _Gathered, places: Ints) -> Tensor:
    """The step's outputs, with a micro-batch's own in their places.

    They get the gradient of the whole loss from this rank alone.
    """
    if not own.requires_grad:
        return whole
    (own := own.clone()).register_hook(lambda gradient: gradient * gathered.busy)
    return whole.index_copy(0, gathered.index(places, own), own)


def _linked(outputs: list[Tensor], gradients: list[Tensor | None]) -> dict[str, Any]:
    pairs = zip(outputs, gradients, strict=True)
    return {"loss": sum(_with_gradient(output, gradient) for output, gradient in pairs if output.is_floating_point())}


def _added(*sums: dict[str, Tensor]) -> dict[str, Any]:
    names = dict.fromkeys(name for named in sums for name in named)
    return {name: sum(named[name] for named in sums if name in named) for name in names}


class _WithGradient(torch.autograd.Function):
    """Zero, with a given gradient by an output. Even with none, it keeps sharded ranks' backward passes alike."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, gradient: Tensor | None) -> Tensor:
        ctx.gradient = torch.zeros_like(output) if gradient is None else gradient
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor, None]:
        return factor * ctx.gradient, None


_with_gradient: Callable[[Tensor, Tensor | None], Tensor] = _WithGradient.apply
