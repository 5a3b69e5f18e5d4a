"""The learning rate of each step."""

import math

from samestep.configs.schema import Optim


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
