"""The worst micro-batches, run for real before step 1, so that what is going to fail does so at once."""

import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from samestep.configs.schema import Split
from samestep.data import cache
from samestep.data.loader import Loader, Micro
from samestep.data.sizes import Ints
from samestep.trainer.engine import Engine, OutOfMemory
from samestep.trainer.model import leaving_no_trace
from samestep.trainer.optim import Optimizer

_PROBES = 8


def try_worst(engine: Engine, optimizer: Optimizer) -> None:
    """Leaves no trace: gradients and statistics are put back, and each real pass seeds its own streams."""
    mark = _mark(engine)
    if all(engine.world.gather(mark is not None and mark.exists())):
        return
    plan = engine.allowance.plan
    with leaving_no_trace(engine.job.task, engine.strategy.model):
        _until_it_fits(engine, "train")
        if engine.strategy.lockstep and not engine.job.task._model_key():
            # A user's model may skip blocks for some rows, which the sharded modes have to refuse.
            loader = engine.loaders["train"]
            for group in np.unique(np.linspace(0, len(loader.examples.shapes) - 1, _PROBES).astype(np.int64)):
                engine.backward(_micro(loader, group[None]), (0, 0), 0.0, last=True)
        if "eval" in engine.job.examples:
            with engine.eval_mode():
                _until_it_fits(engine, "eval")
    optimizer.clear()
    if mark and engine.allowance.plan == plan:
        with contextlib.suppress(OSError):
            mark.touch()


def _mark(engine: Engine) -> Path | None:
    """A file that says that this very trial has passed. On CPU it takes as long as a step, so it is not repeated."""
    job, limit = engine.job, engine.allowance.limit
    if engine.world.device.type != "cpu" or not job.task._model_key():
        return None
    worst = [examples.sizes[examples.rows(examples.longest[:64])].tolist() for examples in job.examples.values()]
    room = limit // 2**30 if limit > 2**32 else limit
    key = cache.key_of(
        engine.allowance.record(), job.config.optim.name, job.config.run.compile, worst, room, job.task._plain
    )
    return cache.root() / f"{key}.tried"


def _until_it_fits(engine: Engine, split: Split) -> None:
    loader, budget = engine.loaders[split], engine.allowance.budget(split)
    if engine.strategy.lockstep:
        # A sharded pass that runs out of memory costs a restart at half its size. From small to large,
        # that half is known to fit, so one restart is enough.
        for micro in reversed(_halvings(loader, budget)):
            _try(engine, split, micro)
        return
    while isinstance(outcome := _try(engine, split, worst_micro(loader, budget)), OutOfMemory):
        budget = outcome.budget
    engine.allowance.lower(split, min(engine.world.gather(budget)))


def _try(engine: Engine, split: Split, micro: Micro) -> Any:
    if split == "train":
        return engine.backward(micro, (0, 0), 0.0, last=engine.strategy.lockstep)  # DDP then exchanges nothing
    return engine.infer(split, micro, (0, 0), engine.job.task.evaluate)


def _halvings(loader: Loader, budget: int) -> list[Micro]:
    """The worst micro-batch within `budget`, within half of its size, and so on down to one group."""
    micros = [worst_micro(loader, budget)]
    while len(micros[-1].rows) > loader.examples.group:
        micros.append(worst_micro(loader, max(micros[-1].tokens // 2, 1)))
    return micros


def worst_micro(loader: Loader, budget: int | None = None) -> Micro:
    """As many of the longest groups as the limits allow."""
    shapes, worst = loader.examples.shapes, loader.examples.longest[: loader.limits().groups]
    widths = np.maximum.accumulate(shapes[worst], axis=0).sum(axis=1)
    fitting = int((widths * np.arange(1, len(worst) + 1) <= (budget or loader.limits().budget)).sum())
    return _micro(loader, worst[: max(fitting, 1)])


def _micro(loader: Loader, groups: Ints) -> Micro:
    return loader.share(0, 0, groups, [np.arange(len(groups))], loader.limits().apart).micros[0]
