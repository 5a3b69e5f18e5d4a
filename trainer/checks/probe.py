"""Passes over a few real examples, in fp32 and in the mode that the run has, whose results can be compared."""

import contextlib
import copy
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from samestep.compat.attributes import replaced
from samestep.configs import Ending, Refusal
from samestep.data.batches import map_tensors, to_device
from samestep.data.generators import held_by
from samestep.data.packing import Slice
from samestep.data.passes import Pass, Traits
from samestep.data.sources.examples import Examples
from samestep.data.sources.source import Source
from samestep.trainer.step import devices
from samestep.trainer.step.batch_norm import FixedBatchNorm, batch_norms
from samestep.trainer.step.buffers import Buffers
from samestep.trainer.step.loss import Loss, Part, joined, named_sums
from samestep.trainer.step.mesh import T
from samestep.trainer.step.module_state import Snapshot, checksums, in_eval_mode
from samestep.trainer.step.out_of_memory import is_out_of_memory, name_the_pass
from samestep.trainer.step.parallel import Strategy, local
from samestep.trainer.step.passes import Collator, under_way
from samestep.trainer.step.plan import Depth, Plan
from samestep.trainer.step.precision import MIXED, autocast
from samestep.trainer.step.randomness.draws import Draws
from samestep.trainer.step.randomness.survey import needs_doubling, surveyed
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import objective_of

log = logging.getLogger(__name__)

_ROUNDING = 4 * torch.finfo(torch.float32).eps
_FEWEST_TOKENS, _MOST_TOKENS = 24, 48  # in a row


class Row(NamedTuple):
    number: int
    place: int  # which its random numbers follow, so that it draws the same ones in any pass
    example: Any


Group = list[Row]


class Way(NamedTuple):
    """How the probe's passes go, but for those of the reference."""

    packed: bool = False
    share: float = 0.0
    muted: bool = False
    slice: Slice | None = None
    precision: str = "fp32"
    compiled: bool = False


class Comparison(NamedTuple):
    """How rows together, as a run takes them, differ from each alone."""

    norm: float  # of the gradient
    difference: float  # its norm
    losses: float = 0.0  # how far they differ, relative
    buffers: float = 0.0  # how far their changes differ, relative
    ties_batch_norm: bool = False  # padding reaches batch norm, or some rows skip a layer of it


@contextlib.contextmanager
def leaving_no_trace(task: Task, strategy: Strategy) -> Iterator[None]:
    """Undo afterwards what passes that do not count have changed.

    A task that is not self-contained may update frozen parameters too, such as an EMA copy.
    """
    model = strategy.model
    frozen = [p for p in model.parameters() if not p.requires_grad and not task.capabilities.is_self_contained]
    # Those of a large teacher would not fit in host memory for each rank.
    snapshot = Snapshot([*model.buffers(), *(frozen if sum(p.nbytes for p in frozen) < 2**31 else ())], devices.CPU)
    task_state = copy.deepcopy(task.state_dict())
    strategy.clear_gradients()
    try:
        yield
    finally:
        if task.capabilities.has_state_dict:
            task.load_state_dict(task_state)
        snapshot.restore()
    strategy.clear_gradients()


def _nudge(tensor: Tensor) -> Tensor:
    """Whole numbers stay, since they may be masks or labels."""
    if not isinstance(tensor, Tensor) or tensor.dtype != torch.float32:
        return tensor
    values = tensor.detach()
    return tensor + torch.where(values == values.round(), 0, values.nextafter(torch.zeros_like(values)) - values)


class Probe:
    """All ranks make the same passes, because sharded weights need them all."""

    def __init__(self, task: Task, stepper: Stepper, source: Source, traits: Traits, step: int = 1) -> None:
        self.task, self.strategy, self.mesh, self.source = task, stepper.strategy, stepper.mesh, source
        self.traits, self.way = traits, Way()
        self.trained = {name: p for name, p in self.strategy.trained.items() if p.requires_grad}
        self._loss, self._stepper = objective_of(task), stepper
        self._collator, self.step = Collator(task.collate, task.capabilities.pack), step if source.training else 0
        self._drawers = stepper.drawers
        self._norms = FixedBatchNorm(stepper.drawers.names)
        self.draws: list[Draws] = []  # of the last pass's `collate`, and of that pass
        self.names: set[str] = set()  # of the sums that the loss has returned
        self.reached: set[str] = set()  # the parameters that have had a gradient
        self.depth, self.has_to_pack = stepper.plan.depth, stepper.plan.context_parallel > 1
        self._tokens = _MOST_TOKENS
        if self.mesh.on_gpu:  # three rows, twice over and in fp32, are to take what a micro-batch does
            self._tokens = min(max(stepper.plan.budget_for(source) // 12, _FEWEST_TOKENS), _MOST_TOKENS)
        if stepper.plan.tiles or self.has_to_pack:  # a long row's tokens take far less than the reference's logits
            self._tokens = _FEWEST_TOKENS

    def loaded(self, chosen: Examples) -> list[Group]:
        """Long rows are cut short, to different lengths, both odd and even."""
        groups = []
        for at in range(len(chosen.shapes)):
            each = replace(chosen, places=chosen.placed).take([at])
            examples, most = self.source.load_all(each), self._tokens * (8 - at % 4) // 8 - at % 2
            if self.task.capabilities.is_self_contained:
                examples = [self.task.shortened(example, most) for example in examples]
            groups.append(list(map(Row, each.rows.tolist(), each.placed.tolist(), examples)))
        return groups

    @contextlib.contextmanager
    def steady(self) -> Iterator[None]:
        with devices.exact_arithmetic(), self.strategy.in_fp32(), leaving_no_trace(self.task, self.strategy):
            yield

    @contextlib.contextmanager
    def going(self, way: Way) -> Iterator[None]:
        """A muted recurrent layer has no dropout either."""
        recurrent = [m for m in self._drawers.names if isinstance(m, nn.RNNBase) and way.muted]
        with contextlib.ExitStack() as stack:
            for layer in recurrent:
                stack.enter_context(replaced(layer, "dropout", 0.0))
            stack.enter_context(replaced(self, "way", way))
            yield

    @contextlib.contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """Run passes that a task need not allow. If one fails, the rest of the block is skipped.

        Memory may run out on one rank alone, so that ends the check.
        """
        try:
            yield
        except Exception as error:
            if isinstance(error, Ending) or is_out_of_memory(error):
                raise
            log.debug("%s fails on this model: %r", what, error)

    def survey(self, groups: list[Group], function: Loss | None = None, *, alone: bool = False) -> bool:
        """Add to the traits what a pass over these rows does, and return whether any of that is new.

        If the rows have to go `alone`, only the first is taken.
        """
        groups, before = [groups[0][:1]] if alone else groups, self.traits
        buffers = self._buffers(self.traits)
        self._norms = FixedBatchNorm(self._drawers.names)
        with self._noting_frozen_changes():
            once = self._watch(groups, function, alone, buffers)
        if needs_doubling(self.traits, once):
            # The copies have other places, so that draws which depend on earlier ones show it.
            again = [[Row(row.number, row.place + 2**20, row.example) for row in group] for group in groups]
            self.traits = surveyed(self.traits, once, None if alone else self._watch(groups + again, function, alone))
        if self.source.training:
            moves = bool(self._norms.values or self.traits.moving_parameters) or any(map(bool, buffers.moved))
            batch_norm = self.traits.batch_norm or ("pass" if self._norms.values else None)
            self.traits = replace(self.traits, batch_norm=batch_norm, moves_buffers=self.traits.moves_buffers or moves)
        return self.traits != before

    @contextlib.contextmanager
    def _noting_frozen_changes(self) -> Iterator[None]:
        """A teacher that begins as a copy of its student would not move. So one value of each is put off meanwhile."""
        may_change = self.source.training and not self.task.capabilities.is_self_contained
        named = self.strategy.model.named_parameters() if may_change else ()
        frozen = {name: p for name, p in named if not p.requires_grad and p.is_floating_point() and local(p).numel()}
        before = Snapshot(firsts := [local(p.data)[(slice(1),) * p.ndim] for p in frozen.values()])
        for first in firsts:
            first.add_(first.abs() / 16 + 1e-3)
        sums = checksums(frozen)
        try:
            yield
            moved = {name for name, value in checksums(frozen).items() if value != sums[name]}
        finally:
            before.restore()
        if names := sorted(moved.union(self.traits.moving_parameters, *self._gather(moved))):
            self.traits = replace(self.traits, moving_parameters=names)

    def _watch(
        self, groups: list[Group], of: Loss | None, unoptimised: bool, buffers: Buffers | None = None
    ) -> list[Draws]:
        try:
            self._pass(groups, unoptimised, of or self._loss, self.strategy.infer, buffers, watched=True)
        except RuntimeError as error:
            if "require grad" not in str(error):  # as a gradient penalty says without a graph
                raise
            self._backward(groups, 0.0, unoptimised=unoptimised, of=of, buffers=buffers, watched=True)
        return self.draws

    def compare(self, groups: list[Group], copies: int = 1, each: int = 1) -> Comparison:
        """So many `copies` of the rows in one pass, against a pass for `each` copies of a single one.

        The second gradient is subtracted in place, so this takes no more memory than a step.
        """
        if self.depth == Depth.GRADIENTS:
            return self._compare(groups, copies, each)
        loss = self.loss(*groups)
        losses = [self.sums(part, unoptimised=True)["loss"] for part in self.smallest_parts(groups)]
        return Comparison(sum(map(abs, losses)), abs(loss - sum(losses)), losses=math.inf)

    def _compare(self, groups: list[Group], copies: int, each: int) -> Comparison:
        together, apart = (self._buffers(self.traits, self.traits.moves_buffers) for _ in range(2))
        self._norms, parts = FixedBatchNorm(self._drawers.names), self.smallest_parts(groups)
        self.strategy.clear_gradients()
        loss = float(self._backward(groups * copies, 1 / copies, unoptimised=False, buffers=together)) / copies
        self._note_reached()
        norm, values = self.norm(), self._norms.take()
        losses, of_parts = [], []
        for part in parts:
            alone = self._backward([part] * each, -1 / each, unoptimised=True, buffers=apart, fraction=1 / len(parts))
            losses.append(float(alone) / each)
            of_parts.append(self._norms.take())
        total = sum(of_parts, Counter[str]())
        is_padded = any(values[layer] * each != total[layer] * copies for layer in values + total)
        return Comparison(
            norm,
            self.norm(),
            losses=abs(loss - sum(losses)) / (sum(map(abs, losses)) or 1),
            buffers=_buffers_apart(together, apart),
            ties_batch_norm=is_padded or any(own.keys() != values.keys() for own in of_parts),
        )

    def signature(self, groups: list[Group], plan: Plan) -> Tensor:
        """The loss of one pass in the plan's precision, and then the norm of each parameter's gradient."""
        with self.going(Way(precision=plan.precision)):
            value = self._backward(groups, 1.0, unoptimised=plan.unoptimised)
        return torch.stack([value.float(), *(gradient.norm() for gradient in self.strategy.gradients())]).cpu()

    def rounding_noise(self, groups: list[Group]) -> float:
        """The norm by which the gradient of each example alone moves when its inputs change in their last bit."""

        def nudged(model: nn.Module, batch: Any) -> Any:
            return self._loss(model, map_tensors(_nudge, batch))

        self.strategy.clear_gradients()
        for group in self.smallest_parts(groups):
            self._backward([group], 1.0, unoptimised=True)
            with contextlib.ExitStack() as stack:  # tokens have no last bit, but their embeddings do
                for module in (module for module in self._drawers.names if isinstance(module, nn.Embedding)):
                    stack.enter_context(module.register_forward_hook(lambda _, __, output: _nudge(output)))
                self._backward([group], -1.0, unoptimised=True, of=nudged)
        return self.norm()

    def output_difference(self, groups: list[Group], copies: int = 1) -> float:
        """The same for a model that only evaluates or predicts. Relative."""
        alone = zip(*(self.outputs([group], True) for group in self.smallest_parts(groups)), strict=True)
        wanted = (torch.stack(parts).sum(dim=0) * copies for parts in alone)
        pairs = zip(self.outputs(groups * copies), wanted, strict=True)
        return max(float((got - want).nan_to_num().norm() / want.nan_to_num(0, 0, 0).norm()) for got, want in pairs)

    def outputs(self, groups: list[Group], unoptimised: bool = False) -> list[Tensor]:
        return self._pass(groups, unoptimised, self.task.raw_outputs, self.strategy.infer)

    def add_gradient(self, groups: list[Group], weight: float) -> None:
        self._backward(groups, weight, unoptimised=False)

    def smallest_parts(self, groups: list[Group]) -> list[Group]:
        return [[row] for group in groups for row in group] if self.task.has_plain_path else groups

    def sums(self, *groups: Group, unoptimised: bool = False) -> dict[str, float]:
        """The loss function's sums, computed without a graph unless it needs one."""
        found: dict[str, float] = {}

        def noted(model: nn.Module, batch: Any) -> Any:
            sums = named_sums(self._loss(model, batch))
            found.update({name: float(total.detach()) for name, total in sums.items()})
            return sums

        self._watch(list(groups), noted, unoptimised)
        return found

    def loss(self, *groups: Group) -> float:
        return self.sums(*groups)["loss"]

    def join_outputs(self, groups: list[Group]) -> None:
        def part(micro: list[Group]) -> Part:
            outputs = self._pass(micro, False, self.task.outputs, self.strategy.infer)
            return Part.of(outputs, np.arange(sum(map(len, micro))), len(micro[0]))

        joined([part(groups), part(groups[:1])], self.mesh.device)

    def elements(self, group: Group) -> int:
        sizes: list[int] = []
        map_tensors(lambda tensor: sizes.append(tensor.numel()), self._collated([group], unoptimised=True)[0].batch)
        return sum(sizes)

    def check_model(self, row: Row) -> None:
        with in_eval_mode(self.strategy.model), self.going(Way(muted=True)), self.attempting("the task's own check"):
            self._pass([[row]], True, self.task.check_model, self.strategy.infer, watched=True)

    def try_plain(self, group: Group) -> None:
        if self.trained:
            self._backward([group], 1.0, unoptimised=True)
            self._note_reached()
        else:
            self.outputs([group], True)

    def mark_reached(self, groups: list[Group], unoptimised: bool, of: Loss | None = None) -> None:
        """NaN reaches every parameter that the loss depends on, even by a factor of 0, as in a new LoRA adapter."""
        with torch.autograd.set_detect_anomaly(False):
            self._backward(groups, math.nan, unoptimised=unoptimised, of=of)
        self._note_reached()

    def _note_reached(self) -> None:
        gradients = {name: local(p.grad) for name, p in self.trained.items() if p.grad is not None}
        found = torch.stack([gradient.any() for gradient in gradients.values()]).tolist() if gradients else []
        own = {name for name, nonzero in zip(gradients, found, strict=True) if nonzero}
        self.reached = self.reached.union(*self._gather(own))

    def _backward(
        self, groups: list[Group], weight: float, *, unoptimised: bool, of: Loss | None = None, **more: Any
    ) -> Tensor:
        losses = []

        def loss(model: nn.Module, batch: Any) -> Tensor:
            sums = named_sums((of or self._loss)(model, batch))
            self.names |= sums.keys()
            if not sums["loss"].requires_grad:
                raise Refusal("The loss depends on no parameter that trains. Is it detached, or under no_grad?")
            losses.append(sums["loss"])
            return losses[0]

        # Under DDP, no pass is the last, and so nothing is exchanged.
        run = partial(self.strategy.backward, weight=weight, last=self.strategy.lockstep)
        self._pass(groups, unoptimised, loss, run, **more)
        return losses[0].detach()

    def _collated(self, groups: list[Group], unoptimised: bool, watched: bool = False) -> tuple[Pass, Draws]:
        numbers, places, examples = zip(*(row for group in groups for row in group), strict=True)
        micro = Pass(
            np.array(numbers),
            np.array(places),
            seed=self.source.seed,
            step=self.step,
            group=len(groups[0]),
            traits=self.traits,
            packed=self.way.packed and not unoptimised,
            tiled=self._stepper.plan.tiles,
            slice=self.way.slice,
            unoptimised=unoptimised and self.task.has_plain_path,
            watched=watched,
            muted=self.way.muted,
        )
        return self._collator.with_draws(micro, list(examples), self.way.share)

    def _pass(
        self,
        groups: list[Group],
        unoptimised: bool,
        method: Callable[[Any, Any], Any],
        run: Callable[[Any], T],
        buffers: Buffers | None = None,
        fraction: float = 1.0,
        watched: bool = False,
    ) -> T:
        self.mesh.activity.mark("the checks before step 1")
        micro, of_collate = self._collated(groups, unoptimised, watched)
        buffers = buffers or self._buffers(self.traits)
        self.draws = [of_collate, Draws(micro, self._drawers, self.mesh.device)]

        def forward(model: nn.Module) -> Any:
            with (
                autocast(self.mesh.device, self.way.precision)
                if self.way.precision in MIXED
                else contextlib.nullcontext()
            ):
                result = method(model, batch)
            buffers.count(fraction)
            return result

        try:
            with under_way(self.draws[1]), contextlib.ExitStack() as stack:
                if not self.way.compiled:  # whose graphs are to be those of a step
                    stack.enter_context(torch.compiler.set_stance("force_eager"))
                    stack.enter_context(self._norms)
                batch = to_device(micro.batch, self.mesh.device)
                return run(forward)
        except Exception as error:
            if not is_out_of_memory(error):
                self.strategy.recover()
            if not isinstance(error, Ending):
                name_the_pass(error, self.source, micro)
            raise
        finally:
            buffers.restore()

    def _buffers(self, traits: Traits, are_moving: bool = False) -> Buffers:
        """The step's buffers but for those of batch norm, whose statistics are fixed here."""
        norms = set(batch_norms(self.strategy.model))
        return Buffers([slot for slot in self._stepper.all_slots(traits) if slot.module not in norms], are_moving)

    def _gather(self, part: T) -> list[T]:
        """Unsharded ranks do not talk here, so one of them can run out of memory without the others."""
        return self.mesh.gather(part) if self.strategy.lockstep else [part]

    def norm(self) -> float:
        """Of the gradient so far."""
        return math.sqrt(sum(self._gather(float(self.strategy.squared_norm()))))


def find_generators(task: Task, stepper: Stepper) -> None:
    """Those that the model or the task hold are seeded for each pass, like the global ones."""
    stepper.drawers = replace(stepper.drawers, held=held_by(*stepper.drawers.names, task))


def _buffers_apart(together: Buffers, apart: Buffers) -> float:
    """How far two changes of the buffers differ, beyond rounding and relative to their size."""
    worst = 0.0
    for start, first, second in zip(together.starts, together.means, apart.means, strict=False):
        excess = ((first - second).abs() - _ROUNDING * first.abs()).nan_to_num(0).clamp(min=0).norm()
        change = max((each - start).nan_to_num(0).norm() for each in (first, second))
        worst = max(worst, float(excess / change) if change else 0.0)
    return worst
