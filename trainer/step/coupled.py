"""A loss that couples a step's examples, such as a contrastive one, with only one micro-batch's activations held.

A rank runs its later micro-batches without a graph, and its first with one. All ranks then compute the loss over all
outputs. That backward pass also gives the gradient of every other output, which each later micro-batch takes on through
the model when it runs again.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_map, tree_unflatten

from samestep.configs.errors import Refusal
from samestep.data.loader import Micro, Share
from samestep.data.seeds import Stream, keeping_streams, reseed
from samestep.data.sources.examples import Ints
from samestep.trainer.step import devices
from samestep.trainer.step.loss import Loss, Sums, named_sums
from samestep.trainer.step.mesh import Mesh

Outputs = Any  # a tensor, or several in dicts and tuples. The first dimension has an entry for each row, or each group


@dataclass(frozen=True)
class Coupled:
    """Called as a loss, it is `stand_in`: a sum over rows with the same passes, for checks and for trials of memory."""

    forward: Callable[[Any, Any, int], tuple[Sums, Outputs]]  # of the model, a micro-batch and its number of rows
    step_loss: Callable[[Any, Outputs], Sums]  # of the model and the whole step's outputs. It is not divided
    stand_in: Loss

    def __call__(self, model: Any, batch: Any) -> Sums:
        return self.stand_in(model, batch)


def weighted_sum(outputs: Outputs) -> Tensor:
    """A sum over rows that depends on every value of the outputs."""
    parts = (part.reshape(len(part), -1).float() for part in _checked(outputs)[0] if part.is_floating_point())
    terms = [(part.nan_to_num(0, 0, 0) * torch.arange(part.shape[1], device=part.device).cos()).sum() for part in parts]
    return torch.stack(terms).sum()


def _checked(outputs: Outputs) -> tuple[list[Tensor], TreeSpec]:
    parts, layout = tree_flatten(outputs)
    if not all(isinstance(part, Tensor) and part.ndim for part in parts) or not any(
        map(torch.is_floating_point, parts)
    ):
        found = ", ".join(str(list(p.shape)) if isinstance(p, Tensor) else type(p).__name__ for p in parts)
        raise Refusal(
            f"The outputs must be tensors with an entry for each row, at least one of floats. They are: {found}."
        )
    return [part.float() if part.dtype in (torch.float16, torch.bfloat16) else part for part in parts], layout


def on_host(outputs: Outputs) -> Outputs:
    """Copies, because a view would be sent to the other ranks with all of its base."""
    tensors, layout = _checked(outputs)
    return tree_unflatten([tensor.detach().to("cpu", copy=True) for tensor in tensors], layout)


class Part(NamedTuple):
    """The outputs of one micro-batch, on the host."""

    places: Ints  # of its entries in the step
    outputs: Outputs

    @staticmethod
    def of(outputs: Outputs, places: Ints, group: int) -> "Part":
        lengths = set(map(len, tree_leaves(outputs := on_host(outputs))))
        if lengths not in ({len(places)}, {len(places) // group}):
            raise Refusal(
                f"A micro-batch of {len(places)} rows has outputs of {' and '.join(map(str, sorted(lengths)))} "
                "entries. Give each output one entry for each row, in its first dimension."
            )
        return Part(places[:: len(places) // min(lengths)], outputs)


def joined(parts: list[Part], device: torch.device) -> Outputs:
    """Each output over the whole step, in the step's order."""
    if len(shapes := {str(tree_map(lambda tensor: list(tensor.shape[1:]), part.outputs)) for part in parts}) > 1:
        raise Refusal(
            f"A row's outputs have the shapes {' in one micro-batch and '.join(sorted(shapes)[:2])} in another. "
            "Pool or pad them to a fixed size."
        )
    order = torch.from_numpy(np.concatenate([part.places for part in parts]).argsort())
    return tree_map(lambda *pieces: torch.cat(pieces)[order].to(device), *(part.outputs for part in parts))


def whole_loss(step_loss: Loss, model: nn.Module, outputs: Outputs, terms: int) -> dict[str, Tensor]:
    """In fp32, and as sums over the step's `terms`, like those of any other loss."""
    with torch.autocast(tree_leaves(outputs)[0].device.type, enabled=False):
        return {name: value * max(terms, 1) for name, value in named_sums(step_loss(model, outputs)).items()}


class Coupling:
    """One attempt at a step, on one rank. It talks to the others exactly once, even if its share is cut again."""

    def __init__(self, loss: Coupled, mesh: Mesh, seed: int) -> None:
        self._loss, self._mesh, self._seed = loss, mesh, seed
        self._whole: list[Tensor] = []

    def losses(self, share: Share, infer: Callable[[int, Callable[[Any, Any], Part]], Part]) -> list[Loss]:
        """What to differentiate for each micro-batch, in order. `infer(at, function)` runs one without a graph."""
        micros, places = share.micros, _places(share)

        def outputs(at: int, model: nn.Module, batch: Any) -> Part:
            return Part.of(self._loss.forward(model, batch, len(places[at]))[1], places[at], share.examples.group)

        later = {at: infer(at, partial(outputs, at)) for at in range(1, 0 if self._whole else len(micros))}
        known = [part for at, part in later.items() if not micros[at].filler]
        first = partial(self._first, share, known, places[0])
        return [first, *(partial(self._later, *pair) for pair in zip(micros[1:], places[1:], strict=True))]

    def _first(self, share: Share, known: list[Part], places: Ints, model: nn.Module, batch: Any) -> Sums:
        sums, outputs = self._loss.forward(model, batch, len(places))
        (live, layout), is_filler = _checked(outputs), share.micros[0].filler
        if not self._whole:
            self._gather(share, known if is_filler else [*known, Part.of(outputs, places, share.examples.group)])
        for leaf in self._whole:
            leaf.grad = None
        pairs = zip(self._whole, live, strict=True)
        spliced = self._whole if is_filler else [self._spliced(whole, own, places) for whole, own in pairs]
        # Each rank that has rows counts an equal part of the loss, so that its own parameters count once in all.
        with keeping_streams(), devices.seeded(self._mesh.device, reseed(self._seed, Stream.STEP_LOSS, share.index)):
            whole = whole_loss(self._loss.step_loss, model, tree_unflatten(spliced, layout), self._terms)
        if whole["loss"].requires_grad:
            whole["loss"].register_hook(lambda factor: setattr(self, "_factor", factor))
        parts = {name: value / self._busy for name, value in whole.items()}
        return _added(named_sums(sums), parts, *({"loss": _with_gradient(own, None)} for own in _floats(live)))

    def _gather(self, share: Share, own: list[Part]) -> None:
        terms = sum(micro.terms for micro in share.micros if not micro.filler)
        self._mesh.activity.mark("the exchange of outputs")
        by_rank, all_terms = zip(*self._mesh.gather((own, terms)), strict=True)
        parts = [part for of_rank in by_rank for part in of_rank]
        self._busy, self._terms = sum(map(bool, by_rank)), sum(all_terms)
        self._places = np.sort(np.concatenate([part.places for part in parts]))
        self._factor: Tensor | None = None  # by which the backward pass has multiplied the loss
        tensors = tree_leaves(joined(parts, self._mesh.device))
        self._whole = [whole.requires_grad_(whole.is_floating_point()) for whole in tensors]

    def _spliced(self, whole: Tensor, own: Tensor, places: Ints) -> Tensor:
        """With this micro-batch's outputs in their places. No other rank passes a gradient on to them."""
        if not own.requires_grad:
            return whole
        (own := own.clone()).register_hook(lambda gradient: gradient * self._busy)
        return whole.index_copy(0, self._index(places, len(own)), own)

    def _later(self, micro: Micro, places: Ints, model: nn.Module, batch: Any) -> Sums:
        sums, outputs = self._loss.forward(model, batch, len(places))

        def gradient(whole: Tensor, own: Tensor) -> Tensor | None:
            if micro.filler or whole.grad is None or self._factor is None:
                return None
            return whole.grad.index_select(0, self._index(places, len(own))) / self._factor

        pairs = zip(self._whole, _checked(outputs)[0], strict=True)
        links = (_with_gradient(own, gradient(whole, own)) for whole, own in pairs if own.is_floating_point())
        return _added(named_sums(sums), *({"loss": link} for link in links))

    def _index(self, places: Ints, entries: int) -> Tensor:
        at = self._places.searchsorted(places[:: len(places) // entries])
        return torch.from_numpy(at).to(self._mesh.device, non_blocking=True)


def _places(share: Share) -> list[Ints]:
    """Of each micro-batch's rows in the step. Filler comes last, and gets places that are never used."""
    group, lengths = share.examples.group, [len(micro.rows) for micro in share.micros]
    real = (np.concatenate(share.pieces)[:, None] * group + np.arange(group)).reshape(-1)
    return np.split(np.pad(real, (0, sum(lengths) - len(real))), np.cumsum(lengths)[:-1])


def _floats(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    return filter(torch.is_floating_point, tensors)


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
