"""One step's gradient: the same one, however its examples are cut into shares and micro-batches."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.data.batches import to_device
from samestep.data.loader import Loader, Micro, Share
from samestep.data.sources.source import Cursor, Source
from samestep.trainer.step.coupled import Coupled, Coupling
from samestep.trainer.step.loss import Loss, named_sums
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.module_state import Snapshot, persistent_buffers
from samestep.trainer.step.outputs import Part
from samestep.trainer.step.parallel import Strategy
from samestep.trainer.step.passes import OutOfMemory, fits, seeded_pass
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.precision import LossScale, autocast
from samestep.trainer.step.waits import Waits

Flags = Callable[[], dict[str, float]]  # the caller's own values. Every rank learns the largest of each
Passes = Callable[[Share], list[T]]  # a result for each of its micro-batches
Position = tuple[int, int]  # the index of the global batch, and that of the micro-batch within this rank's share


class Result(NamedTuple):
    """What all ranks know after a step's backward passes."""

    sums: dict[str, float]  # of the loss function, over the global batch
    terms: int
    grad_norm: float
    flags: dict[str, float]
    by_part: Mapping[str, float] = {}  # the mean loss of each source of a mixture, in steps that tell them apart

    @property
    def means(self) -> dict[str, float]:
        return {name: total / max(self.terms, 1) for name, total in self.sums.items()}

    @property
    def finite(self) -> bool:
        return math.isfinite(self.sums["loss"]) and math.isfinite(self.grad_norm)


@dataclass
class Stepper:
    """All ranks call `backward` and `infer` together. Both raise OutOfMemory if a finer cut in place cannot help."""

    strategy: Strategy
    mesh: Mesh
    plan: Plan
    on_replan: Callable[[Plan, Source], None] = lambda plan, source: None  # called when a budget has fallen
    loss_scale: LossScale = field(default_factory=LossScale)

    def __post_init__(self) -> None:
        self.model, self.waits = self.strategy.model, Waits(self.mesh)
        self._names = ["loss"]  # of the sums that all ranks know of

    def shares(self, loader: Loader, cursor: Cursor, indices: range) -> Iterator[Share]:
        return loader.shares(cursor, indices, lambda: self.plan.limits(loader.source, self.mesh))

    def backward(self, loader: Loader, share: Share, loss: Loss, flags: Flags) -> Result:
        """Leave in each `.grad` the gradient of the mean loss over the global batch."""
        source, fp16, is_coupled = loader.source, self.plan.precision == "fp16", isinstance(loss, Coupled)
        scale = self.loss_scale.value if fp16 else 1.0
        buffers = Snapshot(persistent_buffers(self.model).values() if fp16 or is_coupled else ())
        expected_terms = max(int(share.examples.terms.sum()), 1)
        while True:
            plan, passes = self.plan, self._backward_passes(source, loss, scale / expected_terms, buffers)
            done, budget = self._through(loader, share, passes)
            result = self._agree(source, done, budget, flags)
            if is_coupled and self.plan != plan:  # a finer cut has drawn other dropout masks than the outputs had
                share = loader.filled(share, self.plan.limits(source, self.mesh))
            elif result.finite or not math.isfinite(result.sums["loss"]) or scale <= 1:
                break
            else:  # only the scaled gradient has overflowed
                scale /= 2
            buffers.restore()
        if fp16 and result.finite:
            self.loss_scale.succeeded(scale)

        excess = scale * max(result.terms, 1) / expected_terms  # random masking changes the count of terms
        if excess != 1 and (gradients := self.strategy.gradients()):
            torch._foreach_div_(gradients, excess)
        by_part = self._losses_by_part(source, done) if loader.is_apart(share) else {}
        return result._replace(grad_norm=result.grad_norm / excess, by_part=by_part)

    def _losses_by_part(self, source: Source, done: list[tuple[Micro, dict[str, Tensor]]]) -> dict[str, float]:
        own = [(source.part_of(micro.rows)[0], float(named["loss"]), micro.terms) for micro, named in done]
        sums = np.zeros((len(source.part_names), 2))
        for part, loss, terms in itertools.chain(*self.mesh.gather(own)):
            sums[part] += loss, terms
        return {
            name: loss / terms for name, (loss, terms) in zip(source.part_names, sums.tolist(), strict=True) if terms
        }

    def infer(
        self, loader: Loader, share: Share, function: Callable[[Any, Any], T], flags: Flags
    ) -> tuple[list[tuple[list[int], int, T]], dict[str, float]]:
        """The rows, the loss terms and `function(model, batch)` of all ranks' micro-batches, and the flags."""

        def passes(share: Share) -> list[T]:
            return [self.infer_pass(loader.source, m, (share.index, at), function) for at, m in enumerate(share.micros)]

        done, budget = self._through(loader, share, passes)
        own = [(micro.rows.tolist(), micro.terms, output) for micro, output in done]
        outputs, budgets, all_flags = zip(*self.mesh.gather((own, budget, flags())), strict=True)
        self.lower_budget(loader.source, min(budgets))
        largest = {name: max(each[name] for each in all_flags) for name in all_flags[0]}
        return [output for of_rank in outputs for output in of_rank], largest

    def _backward_passes(
        self, source: Source, loss: Loss, weight: float, buffers: Snapshot
    ) -> Passes[dict[str, Tensor]]:
        coupling = Coupling(loss, self.mesh, source.seed, weight) if isinstance(loss, Coupled) else None

        def passes(share: Share) -> list[dict[str, Tensor]]:
            def infer(at: int, function: Callable[[Any, Any], Part]) -> Part:
                part = self.infer_pass(source, share.micros[at], (share.index, at), function)
                buffers.restore()
                return part

            losses = coupling.losses(share, infer) if coupling else [loss] * len(share.micros)
            return [
                self.backward_pass(source, micro, (share.index, at), losses[at], weight, micro is share.micros[-1])
                for at, micro in enumerate(share.micros)
            ]

        return passes

    def _through(self, loader: Loader, share: Share, passes: Passes[T]) -> tuple[list[tuple[Micro, T]], int]:
        """The result of each micro-batch that counts, and the budget that this rank's share turned out to need."""
        source, plan = loader.source, self.plan
        while True:
            if source.training:
                self.strategy.clear_gradients()  # a failed pass may have added a part of its gradient
            try:
                done = zip(share.micros, passes(share), strict=True)
                return [(micro, result) for micro, result in done if not micro.filler], plan.budget_for(source)
            except OutOfMemory as error:
                if error.finer is None or not error.in_place:
                    raise
                plan = error.finer
            share = loader.finer(share, plan.limits(source, self.mesh))

    def _agree(self, source: Source, done: list[tuple[Micro, dict[str, Tensor]]], budget: int, flags: Flags) -> Result:
        """The step's one collective and one read from the device. After it, every rank acts on the same figures."""
        sums = dict.fromkeys(self._names, torch.zeros((), dtype=torch.float64, device=self.mesh.device))
        for _, named in done:
            sums |= {name: sums.get(name, 0) + total.double() for name, total in named.items()}
        new = {name: float(sums.pop(name)) for name in sorted(sums.keys() - self._names)}

        (*totals, squared_norm, terms), largest = self.mesh.reduce(
            on_device=[*sums.values(), self.strategy.squared_norm() / self.strategy.copies],
            on_host=[sum(micro.terms for micro, _ in done)],
            maxima={"new names": len(new), "budget cut": self.plan.budget - budget, **flags()},
        )
        self.waits.met()
        self.lower_budget(source, self.plan.budget - int(largest.pop("budget cut")))
        agreed = Counter(dict(zip(sums, totals, strict=True)))
        if largest.pop("new names"):  # they take a second collective, but only in the step where they first appear
            for of_rank in self.mesh.gather(new):
                agreed.update(of_rank)
            self._names = list(agreed)
        return Result(dict(agreed), int(terms), math.sqrt(squared_norm), largest)

    def lower_budget(self, source: Source, budget: int) -> None:
        """All ranks call this with the same budget, since they must cut each batch alike."""
        if budget < self.plan.budget_for(source):
            self.plan = self.plan.with_budget(source, budget)
            self.on_replan(self.plan, source)

    def backward_pass(
        self, source: Source, micro: Micro, position: Position, loss: Loss, weight: float, last: bool
    ) -> dict[str, Tensor]:
        """Add `weight` times the gradient of one micro-batch's loss, and return its sums."""
        weight, sums = 0.0 if micro.filler else weight, dict[str, Tensor]()

        def forward(batch: Any, model: nn.Module) -> Tensor:
            with autocast(self.mesh.device, self.plan.precision, weight):
                named = named_sums(loss(model, batch))
            sums.update({name: total.detach() for name, total in named.items()})
            self.waits.watch(named["loss"])
            return named["loss"]

        self._pass(source, micro, position, lambda batch: self.strategy.backward(partial(forward, batch), weight, last))
        return sums

    def infer_pass(self, source: Source, micro: Micro, position: Position, function: Callable[[Any, Any], T]) -> T:
        outputs: list[T] = []

        def forward(batch: Any) -> None:
            with autocast(self.mesh.device, self.plan.precision):
                outputs.append(self.strategy.infer(lambda model: function(model, batch)))

        self._pass(source, micro, position, forward)
        return outputs[0]

    def _pass(self, source: Source, micro: Micro, position: Position, run: Callable[[Any], None]) -> None:
        mesh = self.mesh
        mesh.activity.mark(f"a pass over {source.split} rows")
        with seeded_pass(mesh.device, source.seed, mesh.rank, *position):
            fitted = fits(lambda: run(to_device(micro.batch, mesh.device)), source, micro)
        mesh.activity.mark("the exchange of results, or the loading of rows")
        if not fitted:
            finer = self.plan.with_budget(source, micro.tokens // 2) if len(micro.rows) > source.group else None
            cause = f"Rank {mesh.rank} ran out of memory on {source.split} rows {source.names(micro.rows)}."
            raise OutOfMemory(cause, finer, self.strategy.can_retry)
