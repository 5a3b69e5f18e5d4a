"""One step's gradient: the same one, however its examples are cut into shares and micro-batches."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.compat import of_torch
from samestep.data.batches import to_device
from samestep.data.loader import Loader, Share
from samestep.data.passes import Pass, Traits
from samestep.data.sources.source import Cursor, Source
from samestep.trainer.step import context
from samestep.trainer.step.batch_norm import BatchNorm, batch_norms
from samestep.trainer.step.buffers import Buffers, Slot, slots_of
from samestep.trainer.step.coupled import Coupled, Coupling
from samestep.trainer.step.loss import TERMS, Loss, named_sums
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.module_state import persistent_buffers
from samestep.trainer.step.out_of_memory import OutOfMemory, fits
from samestep.trainer.step.pace import Pace, Waits
from samestep.trainer.step.parallel import Strategy
from samestep.trainer.step.passes import Unforeseen, under_way
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.precision import LossScale, autocast
from samestep.trainer.step.randomness.draws import Drawers, Draws

Flags = Callable[[], dict[str, float]]  # the caller's own values. Every rank learns the largest of each
Passes = Callable[[Share], list[T]]  # a result for each of its passes
Done = list[tuple[Pass, dict[str, Tensor]]]  # the sums of each pass that counts


class Result(NamedTuple):
    """What all ranks know after a step's backward passes."""

    sums: dict[str, float]  # of the loss function, over the global batch
    terms: float
    grad_norm: float
    flags: dict[str, float]
    by_part: Mapping[str, float] = {}  # the mean loss of each source of a mixture, in steps that tell them apart
    further: tuple[str, ...] = ()  # the names of the sums that are not the first loss's

    @property
    def means(self) -> dict[str, float]:
        return {name: total / (self.terms or 1) for name, total in self.sums.items()}

    def followed_by(self, later: "Result", number: int) -> "Result":
        """The step's result with that of its loss of this `number`. A name that is taken gets the number."""
        means = {f"{name}_{number}" if name in self.sums else name: mean for name, mean in later.means.items()}
        return self._replace(
            sums=self.sums | {name: mean * (self.terms or 1) for name, mean in means.items()},
            further=(*self.further, *means),
            grad_norm=math.hypot(self.grad_norm, later.grad_norm) if later.finite else math.nan,
            flags={name: max(value, later.flags[name]) for name, value in self.flags.items()},
        )

    @property
    def finite(self) -> bool:
        return math.isfinite(self.sums["loss"]) and math.isfinite(self.grad_norm)


@dataclass
class Stepper:
    """It owns the plan. All ranks call `backward` and `infer` together.

    Both raise OutOfMemory if a finer cut in place cannot help, and Unforeseen if the plan has to learn more first.
    """

    strategy: Strategy
    mesh: Mesh
    plan: Plan
    on_replan: Callable[[Plan, Source], None] = lambda plan, source: None  # called when a budget has fallen
    loss_scale: LossScale = field(default_factory=LossScale)

    def __post_init__(self) -> None:
        self.model, self.waits = self.strategy.model, Waits(self.mesh)
        self.pace = Pace(self.mesh, self.strategy.gathered_blocks)
        self.drawers = Drawers({module: name for name, module in self.model.named_modules()})
        self.slots = slots_of(self.model, persistent_buffers(self.model))  # of the buffers that belong to the step
        self._names = ["loss"]  # of the sums that all ranks know of
        self._names_by_loss: dict[Hashable, list[str]] = {}
        self._layers = batch_norms(self.model)
        self._embeddings = [module for module in self.model.modules() if isinstance(module, nn.Embedding)]
        self._norm: BatchNorm | None = None  # of the pass that is under way
        if self.plan.context_parallel > 1:
            context.group_of(self.plan.context_parallel)
        self._seed_offset = 0
        self._unforeseen = False  # in this attempt at a step
        self._rng_states: set[tuple[int, int]] = set()  # by its passes and their `collate`

    def shares(self, loader: Loader, cursor: Cursor, indices: range) -> Iterator[Share]:
        return loader.shares(cursor, indices, lambda: self.plan.limits(loader.source, self.mesh))

    def refilled(self, loader: Loader, share: Share) -> Share:
        """Cut anew, for the plan as it is now."""
        return loader.filled(share, self.plan.limits(loader.source, self.mesh))

    def begin_loss(self, number: int, identity: Hashable) -> None:
        """A step may have several losses, counted from 0. Each draws other random numbers for the same rows."""
        self._seed_offset, self.strategy.loss_identity = number << 32, identity
        self._names = self._names_by_loss.setdefault(identity, ["loss"])

    def all_slots(self, traits: Traits) -> list[Slot]:
        """A frozen parameter that passes change, such as a teacher's, counts as a buffer."""
        return [*self.slots, *slots_of(self.model, traits.moving_parameters, are_parameters=True)]

    def backward(self, loader: Loader, share: Share, loss: Loss, flags: Flags) -> Result:
        """Leave in each `.grad` the gradient of the mean loss over the global batch, and move the buffers."""
        source, fp16 = loader.source, self.plan.precision == "fp16"
        scale = self.loss_scale.value if fp16 else 1.0
        buffers = Buffers(self.all_slots(self.plan.traits), self.plan.traits.moves_buffers)
        expected_terms = max(int(share.examples.terms.sum()), 1)
        usual_states = self._usual_rng_states(loader, share, loss)
        while True:
            plan, passes = self.plan, self._backward_passes(source, loss, scale / expected_terms, buffers)
            done, budget = self._through(loader, share, passes)
            self._unforeseen |= usual_states not in (None, self._rng_states)
            result = self._agree(source, done, budget, buffers, flags)
            if isinstance(loss, Coupled) and self.plan != plan:
                share = self.refilled(loader, share)  # the outputs that the ranks exchanged were of the coarser cut
            elif result.finite or not math.isfinite(result.sums["loss"]) or scale <= 1:
                break
            else:  # only the scaled gradient has overflowed
                scale /= 2
        if result.finite:
            buffers.commit(self.mesh)
        if fp16 and result.finite:
            self.loss_scale.succeeded(scale)

        excess = scale * (result.terms or 1) / expected_terms  # random masking changes the count of terms
        if excess != 1 and (gradients := self.strategy.gradients()):
            of_torch.foreach_div(gradients, excess)
        by_part = self._losses_by_part(source, done) if share.by_source else {}
        return result._replace(grad_norm=result.grad_norm / excess, by_part=by_part)

    def _usual_rng_states(self, loader: Loader, share: Share, loss: Loss) -> set[tuple[int, int]] | None:
        """Where numpy or `random` draw for the step, every pass has to leave them as one over ordinary rows does."""
        limits, known = self.plan.limits(loader.source, self.mesh), loader.source.known
        if limits.traits.generators != "step" or limits.traits.together:
            return None
        ordinary = known.take(known.by_memory[-min(limits.groups, 2) :])
        self._rng_states = set()
        self.trial_pass(loader.source, loader.load(ordinary, limits, share.index)[0], loss)
        return self._rng_states

    def _end_forward(self) -> None:
        self.pace.end_forward()
        if self._norm:
            self._norm.finish()

    def _losses_by_part(self, source: Source, done: Done) -> dict[str, float]:
        own = [
            (source.part_of(micro.rows)[0], float(named["loss"]), float(named.get(TERMS, micro.terms)))
            for micro, named in done
        ]
        sums = np.zeros((len(source.part_names), 2))
        for part, loss, terms in itertools.chain(*self.mesh.gather(own)):
            sums[part] += loss, terms
        named = zip(source.part_names, sums.tolist(), strict=True)
        return {name: loss / terms for name, (loss, terms) in named if terms}

    def infer(
        self, loader: Loader, share: Share, function: Callable[[Any, Any], T], flags: Flags
    ) -> tuple[list[tuple[list[int], int, T]], dict[str, float]]:
        """The rows, the loss terms and `function(model, batch)` of all ranks' micro-batches, and the flags."""

        def passes(share: Share) -> list[T]:
            return [self.infer_pass(loader.source, micro, function) for micro in share.passes]

        done, budget = self._through(loader, share, passes)
        own = [(micro.rows.tolist(), micro.terms, output) for micro, output in done]
        by_rank = self.mesh.gather((own, budget, flags(), self._unforeseen))
        outputs, budgets, all_flags, news = zip(*by_rank, strict=True)
        self.lower_budget(loader.source, min(budgets))
        if any(news):
            raise Unforeseen
        largest = {name: max(each[name] for each in all_flags) for name in all_flags[0]}
        return [output for of_rank in outputs for output in of_rank], largest

    def _backward_passes(
        self, source: Source, loss: Loss, weight: float, buffers: Buffers
    ) -> Passes[dict[str, Tensor]]:
        coupling = Coupling(loss, self.mesh, weight, buffers, self._end_forward) if isinstance(loss, Coupled) else None

        def passes(share: Share) -> list[dict[str, Tensor]]:
            self.strategy.clear_gradients()  # a failed pass may have added a part of its gradient
            buffers.clear()
            micros, rows = share.passes, len(share.examples.rows)
            losses = coupling.losses(micros, partial(self.infer_pass, source)) if coupling else [loss] * len(micros)
            return [
                self.backward_pass(source, micro, own, weight, micro is micros[-1], buffers, len(micro.rows) / rows)
                for micro, own in zip(micros, losses, strict=True)
            ]

        return passes

    def _through(self, loader: Loader, share: Share, passes: Passes[T]) -> tuple[list[tuple[Pass, T]], int]:
        """The result of each micro-batch that counts, and the budget that this rank's share turned out to need."""
        source, plan = loader.source, self.plan
        while True:
            self._unforeseen, self._rng_states = False, set()
            try:
                done = zip(share.passes, passes(share), strict=True)
                return [(micro, result) for micro, result in done if micro.reports], plan.budget_for(source)
            except OutOfMemory as error:
                if error.finer is None or not error.in_place:
                    raise
                plan = error.finer
            share = loader.finer(share, plan.limits(source, self.mesh))

    def _agree(self, source: Source, done: Done, budget: int, buffers: Buffers, flags: Flags) -> Result:
        """The step's one collective and one read from the device. After it, every rank acts on the same figures."""
        sums = dict.fromkeys(self._names, torch.zeros((), dtype=torch.float64, device=self.mesh.device))
        terms_here = torch.zeros_like(sums["loss"])
        for micro, named in done:
            terms_here = terms_here + named.get(TERMS, micro.terms)
            sums |= {name: sums.get(name, 0) + total.double() for name, total in named.items() if name != TERMS}
        new = {name: float(sums.pop(name)) for name in sorted(sums.keys() - self._names)}

        moved = sum((flag.to(self.mesh.device) for flag in buffers.moved), torch.zeros((), device=self.mesh.device))
        summed, largest = self.mesh.reduce(
            on_device=[*sums.values(), self.strategy.squared_norm() / self.strategy.copies, moved, terms_here],
            on_host=[self._unforeseen, *self.strategy.uses()],
            maxima={"new names": len(new), "budget cut": self.plan.budget - budget, **flags()},
        )
        self.waits.met()
        self.lower_budget(source, self.plan.budget - int(largest.pop("budget cut")))
        squared_norm, has_moved, terms, unforeseen, *uses = summed[len(sums) :]
        if has_moved or unforeseen:
            raise Unforeseen
        self.strategy.drop_unused_gradients(uses)
        agreed = Counter(dict(zip(sums, summed, strict=False)))
        if largest.pop("new names"):  # they take a second collective, but only in the step where they first appear
            for of_rank in self.mesh.gather(new):
                agreed.update(of_rank)
            self._names[:] = agreed
        return Result(dict(agreed), terms, math.sqrt(squared_norm), largest)

    def lower_budget(self, source: Source, budget: int) -> None:
        """All ranks call this with the same budget, since they must cut each batch alike."""
        if budget < self.plan.budget_for(source):
            self.plan = self.plan.with_budget(source, budget)
            self.on_replan(self.plan, source)

    def backward_pass(
        self,
        source: Source,
        micro: Pass,
        loss: Loss,
        weight: float,
        last: bool,
        buffers: Buffers | None = None,
        fraction: float = 0.0,
    ) -> dict[str, Tensor]:
        """Add `weight` times the gradient of one pass's loss, and return its sums. It has `fraction` of the rows."""
        buffers, sums = buffers or Buffers(self.all_slots(micro.traits)), dict[str, Tensor]()
        weight, fraction = (0.0, 0.0) if micro.filler else (weight, fraction)

        def forward(batch: Any, model: nn.Module) -> Tensor:
            self.pace.begin_forward(counts=fraction > 0 and not micro.slice)
            with autocast(self.mesh.device, self.plan.precision):
                named = named_sums(loss(model, batch))
            self._end_forward()
            buffers.count(fraction)
            sums.update({name: total.detach() for name, total in named.items()})
            self.waits.watch(named["loss"])
            return named["loss"]

        factor = weight if self.plan.precision == "fp16" and weight else 1.0
        self._pass(source, micro, lambda b: self.strategy.backward(partial(forward, b), weight, last), buffers, factor)
        return sums

    def trial_pass(self, source: Source, micro: Pass, loss: Loss) -> dict[str, Tensor]:
        """A pass that adds nothing to the gradient. Under DDP it is not the last, and so nothing is exchanged."""
        return self.backward_pass(source, micro, loss, 0.0, self.strategy.lockstep)

    def infer_pass(self, source: Source, micro: Pass, function: Callable[[Any, Any], T]) -> T:
        outputs: list[T] = []
        activity = self.mesh.activity

        def forward(batch: Any) -> None:
            with autocast(self.mesh.device, self.plan.precision), contextlib.ExitStack() as stack:
                for layer in self._embeddings:  # each generated token is progress
                    stack.enter_context(layer.register_forward_pre_hook(lambda *_: activity.mark(activity.phase)))
                outputs.append(self.strategy.infer(lambda model: function(model, batch)))
            self._end_forward()

        self._pass(source, micro, forward, Buffers(self.all_slots(micro.traits)))
        return outputs[0]

    def _pass(
        self, source: Source, micro: Pass, run: Callable[[Any], None], buffers: Buffers, loss_factor: float = 1.0
    ) -> None:
        mesh = self.mesh
        if source.training and self._seed_offset:
            micro = replace(micro, seed=micro.seed + self._seed_offset)
        mesh.activity.mark(f"a pass over {source.split} rows")
        with under_way(Draws(micro, self.drawers, mesh.device), loss_factor) as draws:
            may_train = micro.traits.batch_norm or any(layer.training for layer in self._layers)
            self._norm = BatchNorm(mesh, self.drawers.names) if may_train else None
            with self._norm or contextlib.nullcontext():
                fitted = fits(lambda: run(to_device(micro.batch, mesh.device)), source, micro)
        buffers.restore()
        self._unforeseen |= micro.unforeseen or draws.unforeseen or bool(self._norm and self._norm.unforeseen)
        self._rng_states.add((micro.rng_state, draws.rng_state))
        mesh.activity.mark("the exchange of results, or the loading of rows")
        if not fitted:
            can_halve = len(micro.rows) > source.group and micro.traits.is_cut_free
            cause = f"Rank {mesh.rank} ran out of memory on {source.split} rows {source.names(micro.rows)}."
            can_split = self.plan.limits(source, mesh).context_parallel > 1 and not micro.slice
            finer = self.plan.with_budget(source, micro.tokens // 2) if can_halve or can_split else None
            raise OutOfMemory(cause, finer, self.strategy.can_retry and can_halve and not micro.slice)
