"""Passes over a few real examples, in fp32 and without dropout, whose results can be compared."""

import contextlib
import copy
import logging
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.configs import Ending
from samestep.data.batches import map_tensors, to_device
from samestep.trainer.step import devices
from samestep.trainer.step.loss import Loss, named_sums
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.step.module_state import Snapshot, in_eval_mode
from samestep.trainer.step.parallel import Strategy, local
from samestep.trainer.step.passes import is_out_of_memory, seeded_pass
from samestep.trainer.tasks import Task, overrides
from samestep.trainer.tasks.model import batch_norm_mode, batch_norms
from samestep.trainer.tasks.objective import objective_of

log = logging.getLogger(__name__)

Group = list[Any]


@contextlib.contextmanager
def leaving_no_trace(task: Task, strategy: Strategy) -> Iterator[None]:
    """For passes that do not count. A user's loss may update frozen parameters too, such as an EMA copy."""
    model = strategy.model
    frozen = [local(p.detach()) for p in model.parameters() if not p.requires_grad and not task.has_plain_path]
    # Those of a large teacher would not fit in host memory for each rank.
    snapshot = Snapshot([*model.buffers(), *(frozen if sum(p.nbytes for p in frozen) < 2**31 else ())], devices.CPU)
    task_state = copy.deepcopy(task.state_dict())
    strategy.clear_gradients()
    yield
    if overrides(task, "state_dict"):
        task.load_state_dict(task_state)
    snapshot.restore()
    strategy.clear_gradients()


def _nudge(tensor: Tensor) -> Tensor:
    """Whole numbers stay, since they may be masks or labels."""
    if tensor.dtype != torch.float32:
        return tensor
    return torch.where(tensor == tensor.round(), tensor, tensor.nextafter(torch.zeros_like(tensor)))


class Probe:
    """All ranks make the same passes, because sharded weights need them all."""

    def __init__(self, task: Task, strategy: Strategy, mesh: Mesh) -> None:
        self.task, self.strategy, self.mesh, self._passes = task, strategy, mesh, 0
        self.trained, self._loss = strategy.trained, objective_of(task)
        self._collate: Callable[[Group], Any] = task.collate  # for all passes but the plain ones
        self.names: set[str] = set()  # of the sums that the loss has returned
        self.reached: set[str] = set()  # the parameters that have had a gradient
        self.lacked_memory = False  # for a shortcut, which may well work in another run
        self._training = {module for module in strategy.model.modules() if module.training}
        #: Batch norm stays as it is in training, since it mixes rows there, unless the user has accepted that.
        self.norms = batch_norms(strategy.model) if batch_norm_mode(task) == "auto" else {}

    @contextlib.contextmanager
    def steady(self) -> Iterator[None]:
        strategy = self.strategy
        with (
            devices.exact_arithmetic(),
            strategy.in_fp32(),
            leaving_no_trace(self.task, strategy),
            in_eval_mode(strategy.model),
        ):
            self.set_mode(training=False)
            yield

    @contextlib.contextmanager
    def collating(self, collate: Callable[[Group], Any]) -> Iterator[None]:
        before, self._collate = self._collate, collate
        try:
            yield
        finally:
            self._collate = before

    @contextlib.contextmanager
    def attempting(self, what: str) -> Iterator[None]:
        """For passes that a task need not allow. If one fails, the rest of the block is skipped."""
        try:
            yield
        except Ending:
            raise
        except Exception as error:
            log.debug("%s fails on this model: %r", what, error)
            self.lacked_memory |= is_out_of_memory(error)

    def is_random(self, group: Group) -> bool:
        """Whether a training pass draws random numbers, as dropout does."""

        def draws(model: nn.Module, batch: Any) -> bool:
            before = devices.random_state(self.mesh.device)
            self._loss(model, batch)
            return not torch.equal(before, devices.random_state(self.mesh.device))

        self.set_mode(training=True)
        try:
            return bool(self._pass([group], False, draws, self.strategy.infer))
        finally:
            self.set_mode(training=False)

    def set_mode(self, training: bool) -> None:
        for module in self.strategy.model.train(training).modules():
            module.training = module in (self._training if training else self.norms.values())

    def gradient_difference(self, groups: list[Group], copies: int = 1) -> tuple[float, float]:
        """The norms of the gradient as a run takes it, and of its difference from that of each example alone.

        The second is subtracted in place, so this takes no more memory than a step.
        """
        self.strategy.clear_gradients()
        self._backward(groups * copies, 1 / copies, plain=False)
        self._note_reached()
        norm = self._norm()
        for group in self.smallest_parts(groups):
            self._backward([group], -1.0, plain=True)
        return norm, self._norm()

    def rounding_noise(self, groups: list[Group]) -> float:
        """The norm by which the gradient of each example alone moves when its inputs change in their last bit."""

        def nudged(model: nn.Module, batch: Any) -> Any:
            return self._loss(model, map_tensors(_nudge, batch))

        self.strategy.clear_gradients()
        for group in self.smallest_parts(groups):
            self._backward([group], 1.0, plain=True)
            self._passes -= 1  # the same seed again, since randomness is no rounding
            self._backward([group], -1.0, plain=True, of=nudged)
        return self._norm()

    def output_difference(self, groups: list[Group], copies: int = 1) -> float:
        """The same for a model that only evaluates or predicts. Relative."""

        def outputs(micro: list[Group], plain: bool) -> list[Tensor]:
            return self._pass(micro, plain, self.task.raw_outputs, self.strategy.infer)

        alone = zip(*(outputs([group], True) for group in self.smallest_parts(groups)), strict=True)
        wanted = (torch.stack(parts).sum(dim=0) * copies for parts in alone)
        pairs = zip(outputs(groups * copies, False), wanted, strict=True)
        return max(float((got - want).nan_to_num().norm() / want.nan_to_num(0, 0, 0).norm()) for got, want in pairs)

    def smallest_parts(self, groups: list[Group]) -> list[Group]:
        return [[row] for group in groups for row in group] if self.task.has_plain_path else groups

    def loss(self, *groups: Group) -> float:
        return float(self._backward(list(groups), 0.0, plain=False))  # a loss may need gradients to be on

    def means(self, groups: list[Group]) -> list[str]:
        """The names of the sums that are no sums: a batch twice over gives the same value as once."""

        def sums(micro: list[Group]) -> dict[str, float]:
            named = named_sums(self._pass(micro, False, self._loss, self.strategy.infer))
            return {name: float(total) for name, total in named.items()}

        with contextlib.suppress(Exception):  # a loss need not allow such passes
            once, twice = sums(groups), sums(groups + groups)
            return [name for name, value in once.items() if value and math.isclose(value, twice[name], rel_tol=1e-3)]
        return []

    def elements(self, group: Group) -> int:
        sizes: list[int] = []
        map_tensors(lambda tensor: sizes.append(tensor.numel()), self.task.collate(group))
        return sum(sizes)

    def try_plain(self, group: Group) -> None:
        if self.trained:
            self._backward([group], 1.0, plain=True)
            self._note_reached()
        else:
            self._pass([group], True, self.task.raw_outputs, self.strategy.infer)

    def mark_reached(self, groups: list[Group]) -> None:
        """NaN reaches every parameter that the loss depends on, even by a factor of 0, as in a new LoRA adapter."""
        with torch.autograd.set_detect_anomaly(False):
            self._backward(self.smallest_parts(groups)[:1], math.nan, plain=self.task.plain_path)
        self._note_reached()

    def mark_reached_by_step_loss(self, groups: list[Group]) -> None:
        """It may have parameters of its own, such as a temperature."""
        task = self.task
        with torch.autograd.set_detect_anomaly(False):
            self._backward(
                groups[:1] if task.plain_path or task.one_at_a_time else groups,
                math.nan,
                plain=task.plain_path,
                of=lambda model, batch: task.step_loss(model, task.outputs(model, batch)),
            )
        self._note_reached()

    def _note_reached(self) -> None:
        gradients = {name: local(p.grad) for name, p in self.trained.items() if p.grad is not None}
        found = torch.stack([gradient.any() for gradient in gradients.values()]).tolist() if gradients else []
        own = {name for name, nonzero in zip(gradients, found, strict=True) if nonzero}
        self.reached = self.reached.union(*self._gather(own))

    def _backward(self, groups: list[Group], weight: float, *, plain: bool, of: Loss | None = None) -> Tensor:
        losses = []

        def loss(model: nn.Module, batch: Any) -> Tensor:
            sums = named_sums((of or self._loss)(model, batch))
            self.names |= sums.keys()
            losses.append(sums["loss"])
            return losses[0]

        # Under DDP, no pass is the last, and so nothing is exchanged.
        self._pass(groups, plain, loss, partial(self.strategy.backward, weight=weight, last=self.strategy.lockstep))
        return losses[0].detach()

    def _pass(self, groups: list[Group], plain: bool, method: Callable[[Any, Any], Any], run: Callable[[Any], T]) -> T:
        self._passes += 1
        self.mesh.activity.mark("the checks before step 1", patient=True)
        device, collate = self.mesh.device, self.task.collate if plain else self._collate
        before = self.task.plain_path, self.strategy.packs
        self.task.plain_path, self.strategy.packs = plain and self.task.has_plain_path, collate != self.task.collate
        try:
            with seeded_pass(device, 0, self._passes), torch.compiler.set_stance("force_eager"):
                batch = to_device(collate([row for group in groups for row in group]), device)
                return run(lambda model: method(model, batch))
        except Exception:
            self.strategy.recover()
            raise
        finally:
            self.task.plain_path, self.strategy.packs = before

    def _gather(self, part: T) -> list[T]:
        """Unsharded ranks do not talk here, so one of them can run out of memory without the others."""
        return self.mesh.gather(part) if self.strategy.lockstep else [part]

    def _norm(self) -> float:
        return math.sqrt(sum(self._gather(float(self.strategy.squared_norm()))))
