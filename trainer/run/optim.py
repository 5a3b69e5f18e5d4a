"""What changes the weights: the optimizer with its schedule and its clipping, and their moving average."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from samestep.compat import of_torch
from samestep.configs import Refusal
from samestep.configs.schema import Optim
from samestep.trainer.step.parallel import Strategy, local
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import matching


class Optimizer:
    def __init__(self, task: Task, strategy: Strategy) -> None:
        config, own = task.config.optim, task.create_optimizer(strategy.model)
        self._strategy, self._is_own = strategy, own is not None
        if own is None:
            self.inner = _create(config, _groups(config, strategy.trained))
            self._factors = [group.pop("factor") for group in self.inner.param_groups]
        else:
            _check_own(own, config, strategy)
            rates = [float(group["lr"]) for group in own.param_groups]
            config = replace(config, lr=next(filter(None, rates), 0.0))  # the first group's is the one that is logged
            self.inner, self._factors = own, [rate / config.lr if rate else 0.0 for rate in rates]
        if config.min_lr > config.lr:
            raise Refusal(
                f"optim.min_lr is {config.min_lr:g}, which is above the peak rate of {config.lr:g}. Lower it."
            )
        self._config = config

    def allocate(self) -> None:
        """Take the state's memory now, so that the trial before step 1 counts it."""
        self._strategy.clear_gradients()
        if not self._is_own and not self.inner.state:
            self._set_rates(0.0)
            self.inner.step()  # zeroed, the state that this leaves is a new optimizer's
            for state in self.inner.state.values():
                state |= {key: value.zero_() if isinstance(value, Tensor) else 0 for key, value in state.items()}

    def set_learning_rate(self, step: int, steps: int) -> float:
        self._set_rates(lr := learning_rate(self._config, step, steps))
        return lr

    def _set_rates(self, lr: float) -> None:
        for group, factor in zip(self.inner.param_groups, self._factors, strict=True):
            group["lr"] = lr * factor

    def step(self, grad_norm: float) -> None:
        factor = min(1.0, self._config.clip / (grad_norm + 1e-6)) if self._config.clip else 1.0
        first = next(iter(self._strategy.trained.values()))
        if not self._is_own and self._config.name == "adamw" and local(first) is first:
            divisor = torch.full((), 1 / factor, device=first.device) if factor != 1 else None
            of_torch.divide_gradients(self.inner, divisor)
        elif factor != 1:
            of_torch.foreach_mul(self._strategy.gradients(), factor)
        self.inner.step()


def learning_rate(config: Optim, step: int, steps: int) -> float:
    """The rate of step `step`, counted from 1, in a run of `steps`. No step has a rate of zero."""
    warmup = _count(config.warmup, steps)
    if step <= warmup:
        return config.lr * step / warmup
    before_decay = max(steps - _count(config.decay, steps), warmup) if config.schedule == "wsd" else warmup
    if config.schedule == "constant" or step <= before_decay:
        return config.lr
    done = (step - 1 - before_decay) / (steps - before_decay)
    left = (1 + math.cos(math.pi * done)) / 2 if config.schedule == "cosine" else 1 - done
    return config.min_lr + (config.lr - config.min_lr) * left


def _count(amount: float, steps: int) -> int:
    """Below 1, an amount is a share of all steps."""
    return math.ceil(amount * steps if amount < 1 else amount)


def _groups(config: Optim, trained: dict[str, Any]) -> list[dict[str, Any]]:
    factors: dict[str, float] = {}
    for pattern, factor in config.lr_factors.items():
        factors = dict.fromkeys(matching(trained, str(pattern), "optim.lr_factors"), factor) | factors
    groups: dict[tuple[float, float], list[Tensor]] = {}
    for name, parameter in trained.items():
        decay = config.weight_decay if parameter.ndim > 1 else 0.0
        groups.setdefault((factors.get(name, 1.0), decay), []).append(parameter)
    return [{"params": members, "factor": factor, "weight_decay": decay} for (factor, decay), members in groups.items()]


def _create(config: Optim, groups: list[dict[str, Any]]) -> torch.optim.Optimizer:
    if config.name == "adafactor":
        from transformers import Adafactor  # torch's has a relative rate, which optim.lr is not

        return Adafactor(groups, lr=0.0, scale_parameter=False, relative_step=False)  # type: ignore[no-any-return]
    if config.name == "adamw8bit":
        from samestep.trainer.run.adamw8bit import AdamW8bit  # it imports transformers

        return AdamW8bit(groups, config.betas, config.eps)
    if config.name == "sgd":
        return torch.optim.SGD(groups, lr=0.0, momentum=config.momentum)
    return torch.optim.AdamW(groups, lr=0.0, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)


def _check_own(optimizer: Any, config: Optim, strategy: Strategy) -> None:
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise Refusal(f"create_optimizer returned {type(optimizer).__name__}. Return one torch optimizer, or None.")
    if config.lr_factors:
        raise Refusal("optim.lr_factors does not apply to the task's own optimizer. Give its groups their rates there.")
    held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    if not held <= set(strategy.model.parameters()):
        raise Refusal(
            "The task's optimizer has parameters that are not those of the model that create_optimizer was given. "
            "Take them from that argument, and make all that trains a part of the model."
        )


class MovingAverage:
    """An exponential moving average of the weights that train, as in torch's AveragedModel."""

    def __init__(self, decay: float, model: nn.Module) -> None:
        self._decay, self._weights, self._updates = decay, dict(model.named_parameters()), 0
        self._average: dict[str, Tensor] = {}
        self.cover_trained()

    def cover_trained(self) -> None:
        """A weight that has not moved so far is its own average."""
        for name, weight in self._weights.items():
            if weight.requires_grad and name not in self._average:
                self._average[name] = weight.detach().clone()

    def update(self) -> None:
        """The first update copies the weights."""
        averages, weights = zip(*self._pairs(), strict=True)
        of_torch.foreach_lerp(averages, weights, 1 - self._decay if self._updates else 1.0)
        self._updates += 1

    @contextlib.contextmanager
    def in_model(self) -> Iterator[None]:
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for average, weight in self._pairs():
            held = weight.clone()
            weight.copy_(average)
            average.copy_(held)

    def _pairs(self) -> list[tuple[Tensor, Tensor]]:
        return [(local(average), local(self._weights[name].detach())) for name, average in self._average.items()]

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._average, "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._average, self._updates = state["weights"], state["updates"]
