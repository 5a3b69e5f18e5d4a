"""Passes over a few real examples, in fp32 and without dropout, whose results can be compared."""

import contextlib
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from samestep.data.batches import map_tensors, to_device
from samestep.data.seeds import Stream, reseed
from samestep.trainer import devices
from samestep.trainer.cpu_kernels import fast_cpu_kernels
from samestep.trainer.model import leaving_no_trace
from samestep.trainer.optim import local
from samestep.trainer.parallel import Strategy, T
from samestep.trainer.task import Task, summed_loss
from samestep.trainer.world import World

Group = list[Any]


class Probe:
    """All ranks make the same passes, because sharded weights need them all."""

    def __init__(self, task: Task, strategy: Strategy, world: World) -> None:
        self.task, self.strategy, self.world, self._passes = task, strategy, world, 0
        self.trained = {name: p for name, p in strategy.model.named_parameters() if p.requires_grad}
        self.reached: set[str] = set()  # the parameters that have had a gradient
        modules = strategy.model.named_modules()
        self._training = {module for module in strategy.model.modules() if module.training}
        #: Batch norm stays as it is in training, since it mixes rows there.
        self.norms = {n: m for n, m in modules if isinstance(m, nn.modules.batchnorm._BatchNorm) and m.training}

    @contextlib.contextmanager
    def steady(self) -> Iterator[None]:
        with devices.exact_arithmetic(), leaving_no_trace(self.task, self.strategy.model):
            self._clear()
            self.set_mode(training=False)
            try:
                yield
            finally:
                self._clear()

    def set_mode(self, training: bool) -> None:
        for module in self.strategy.model.train(training).modules():
            module.training = module in (self._training if training else self.norms.values())

    def gradient_difference(self, groups: list[Group]) -> tuple[float, float]:
        """The norms of the gradient as a run takes it, and of its difference from that of each example alone.

        The second is subtracted in place, so this takes no more memory than a step.
        """
        self._clear()
        self._backward(groups, 1.0, plain=False)
        self._note_reached()
        norm = self._norm()
        for group in self.smallest_parts(groups):
            self._backward([group], -1.0, plain=True)
        return norm, self._norm()

    def output_difference(self, groups: list[Group]) -> float:
        """The same for a model that only scores or predicts. Relative."""

        def outputs(micro: list[Group], plain: bool) -> list[Tensor]:
            return self._pass(micro, plain, self.task._outputs, self.strategy.infer)

        alone = zip(*(outputs([group], True) for group in self.smallest_parts(groups)), strict=True)
        pairs = zip(outputs(groups, False), (torch.stack(parts).sum(dim=0) for parts in alone), strict=True)
        return max(float((got - want).nan_to_num().norm() / want.nan_to_num(0, 0, 0).norm()) for got, want in pairs)

    def smallest_parts(self, groups: list[Group]) -> list[Group]:
        return [[row] for group in groups for row in group] if self.task._has_plain_path else groups

    def loss(self, *groups: Group) -> float:
        return float(self._backward(list(groups), 0.0, plain=False))  # a loss may need gradients to be on

    def elements(self, group: Group) -> int:
        sizes: list[int] = []
        map_tensors(lambda tensor: sizes.append(tensor.numel()), self.task.collate(group))
        return sum(sizes)

    def try_plain(self, group: Group) -> None:
        if self.trained:
            self._backward([group], 1.0, plain=True)
            self._note_reached()
        else:
            self._pass([group], True, self.task._outputs, self.strategy.infer)

    def mark_reached(self, groups: list[Group]) -> None:
        """NaN reaches every parameter that the loss depends on, even by a factor of 0, as in a new LoRA adapter."""
        with torch.autograd.set_detect_anomaly(False):
            self._backward(self.smallest_parts(groups)[:1], math.nan, plain=self.task._plain)
        self._note_reached()

    def _note_reached(self) -> None:
        found = torch.stack([gradient.any() for gradient in self._gradients()]).tolist()
        by_rank = zip(*self._gather(found), strict=True)
        self.reached |= {name for name, nonzero in zip(self.trained, by_rank, strict=True) if any(nonzero)}

    def _backward(self, groups: list[Group], weight: float, *, plain: bool) -> Tensor:
        # DDP then exchanges nothing.
        last = self.strategy.lockstep
        return self._pass(
            groups, plain, partial(summed_loss, self.task), lambda loss: self.strategy.backward(loss, weight, last)
        )

    def _pass(self, groups: list[Group], plain: bool, method: Callable[[Any, Any], Any], run: Callable[[Any], T]) -> T:
        self._passes += 1
        self.world.status.mark("the checks before step 1", patient=True)
        device, before = self.world.device, self.task._plain
        self.task._plain = plain and self.task._has_plain_path
        own_kernels = device.type == "cpu" and not plain
        try:
            with devices.seeded(device, reseed(0, Stream.PASS, self._passes)), torch.compiler.set_stance("force_eager"):
                batch = to_device(self.task.collate([row for group in groups for row in group]), device)
                with fast_cpu_kernels() if own_kernels else contextlib.nullcontext():
                    return run(lambda model: method(model, batch))
        except Exception:
            self.strategy.recover()
            raise
        finally:
            self.task._plain = before

    def _gather(self, part: T) -> list[T]:
        """Unsharded ranks do not talk here, so one of them can run out of memory without the others."""
        return self.world.gather(part) if self.strategy.lockstep else [part]

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self.trained.values() if parameter.grad is not None]

    def _norm(self) -> float:
        own = float(torch.nn.utils.get_total_norm([gradient for gradient in self._gradients() if gradient.numel()]))
        return math.hypot(*self._gather(own))

    def _clear(self) -> None:
        for parameter in self.trained.values():
            parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.zero_()
