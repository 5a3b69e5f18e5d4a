"""Whether all ranks hold the same config, data and model. A node may have a stale copy of any of them."""

import operator
import socket
from collections.abc import Callable
from functools import partial

import numpy as np
from torch import nn

from samestep.configs import Config, Refusal
from samestep.configs.schema import PER_NODE, settings_with
from samestep.data.sources.fingerprint import fingerprint, is_same
from samestep.data.sources.source import Sources
from samestep.trainer.step.mesh import Mesh, T
from samestep.trainer.tasks import Task
from samestep.wording import listed

_SAMPLED = 2**18  # values of each parameter. To read all would be to read the whole model on every rank


def check_config(config: Config, mesh: Mesh) -> None:
    own = settings_with(PER_NODE, config, wanted=False)  # what such paths hold is compared instead
    first, *others = mesh.gather((own, socket.gethostname()))
    for rank, (other, host) in enumerate(others, 1):
        if keys := sorted(key for key in first[0].keys() | other.keys() if first[0].get(key) != other.get(key)):
            raise Refusal(
                f"Rank {rank} on {host} has another config than rank 0, in {listed(keys)}. Give all the same."
            )


def check_data(task: Task, sources: Sources, mesh: Mesh) -> None:
    if mesh.ranks == 1:
        return
    _check(mesh, "another set of data.train, data.eval and data.test", list(sources))
    for split, source in sources.items():
        compute = partial(fingerprint, source, task.config)
        _check(mesh, f"other rows in data.{split}", compute(), is_same, again=compute)
    _check(mesh, "another model config or tokenizer", task.model_key())


def summary(model: nn.Module) -> list[float]:
    """Random initialisation differs in its last bits between processors, so weights are compared by these figures."""
    tensors = (parameter.detach().flatten()[:_SAMPLED].float() for parameter in model.parameters() if parameter.numel())
    return [float(value) for tensor in tensors for value in (tensor.mean() * tensor.numel() ** 0.5, tensor.norm())]


def check_weights(own: list[float], mesh: Mesh, again: Callable[[], list[float]] | None) -> None:
    def is_close(a: list[float], b: list[float]) -> bool:
        return len(a) == len(b) and np.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)

    _check(mesh, "other weights in its model", own, is_close, again)


def _check(
    mesh: Mesh, what: str, own: T, same: Callable[[T, T], bool] = operator.eq, again: Callable[[], T] | None = None
) -> None:
    """`again` computes `own` a second time. If it is random, it may differ between the ranks too."""
    values = mesh.gather((own, socket.gethostname()))
    for rank, (value, host) in enumerate(values):
        if not same(values[0][0], value):
            if again and not all(mesh.gather(same(own, again()))):
                return
            advice = "Give every node the same files, and seed what is made at random."
            raise Refusal(f"Rank {rank} on {host} has {what} than rank 0. {advice}")
