"""Whether all ranks hold the same config, data and model. A node may have a stale copy of any of them."""

import dataclasses
import operator
import socket
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import nn

from samestep.configs.display import listed
from samestep.configs.errors import Refusal
from samestep.configs.schema import Config
from samestep.configs.typed import dotted
from samestep.data.fingerprint import fingerprint, is_same
from samestep.trainer.job import Job
from samestep.trainer.world import T, World

# Paths may differ between nodes. What they hold is compared.
_OWN_TO_A_NODE = (
    "data.train",
    "data.eval",
    "data.test",
    "data.workers",
    "model.name",
    "memory.limit",
    "run.dir",
    "device",
    "wandb.",
    "slurm.",
)


def check_config(config: Config, world: World) -> None:
    own = {key: value for key, value in dotted(dataclasses.asdict(config)) if not key.startswith(_OWN_TO_A_NODE)}
    first, *others = world.gather((own, socket.gethostname()))
    for rank, (other, host) in enumerate(others, 1):
        if keys := sorted(key for key in first[0].keys() | other.keys() if first[0].get(key) != other.get(key)):
            raise Refusal(
                f"Rank {rank} on {host} has another config than rank 0, in {listed(keys)}. Give all the same."
            )


def check_data(job: Job, world: World) -> None:
    if world.size == 1:
        return
    _check(world, "another set of data.train, data.eval and data.test", list(job.examples))
    for split, examples in job.examples.items():
        compute = partial(fingerprint, examples, job.config, split)
        _check(world, f"other rows in data.{split}", compute(), is_same, again=compute)
    _check(world, "another model config or tokenizer", job.task._model_key())


def summary(model: nn.Module) -> list[float]:
    """Random initialisation differs in its last bits between processors, so weights are compared by these figures."""
    tensors = (parameter.detach().float() for parameter in model.parameters() if parameter.numel())
    return [float(value) for tensor in tensors for value in (tensor.mean() * tensor.numel() ** 0.5, tensor.norm())]


def check_weights(own: list[float], world: World, again: Callable[[], list[float]] | None) -> None:
    def is_close(a: list[float], b: list[float]) -> bool:
        return len(a) == len(b) and np.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)

    _check(world, "other weights in its model", own, is_close, again)


def _check(
    world: World, what: str, own: T, same: Callable[[T, T], bool] = operator.eq, again: Callable[[], T] | None = None
) -> None:
    """`again` computes `own` a second time. If it is random, it may differ between the ranks too."""
    values = world.gather((own, socket.gethostname()))
    for rank, (value, host) in enumerate(values):
        if not same(values[0][0], value):
            if again and not all(world.gather(same(own, again()))):
                return
            raise Refusal(f"Rank {rank} on {host} has {what} than rank 0. Give every node the same files.")
