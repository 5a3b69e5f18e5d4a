"""The worst micro-batches, run for real before step 1, so that what is going to fail does so at once."""

import contextlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from samestep.data import cache
from samestep.data.loader import Loader
from samestep.data.passes import Pass
from samestep.data.sources.examples import evenly_spaced
from samestep.trainer.checks.best_metric import try_evaluating
from samestep.trainer.checks.probe import leaving_no_trace
from samestep.trainer.step.module_state import in_eval_mode
from samestep.trainer.step.out_of_memory import OutOfMemory
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import objective_of

_PROBES = 8


def try_worst(
    task: Task, stepper: Stepper, loaders: dict[str, Loader], layout: Any, limit: int, is_roomy: bool
) -> None:
    """Leaves no trace: gradients and buffers are put back, and each real pass seeds its own generators.

    `layout` is all that the plan depends on, and `limit` the memory of a rank. On a CPU a full pass takes as long as
    a step. If it `is_roomy`, step 1 is the trial, and only a user's code and generation get the two longest groups.
    """
    mark, plan, train = _mark(task, stepper, loaders, layout, limit), stepper.plan, loaders["train"]
    if all(stepper.mesh.gather(mark is not None and mark.exists())):
        return
    with leaving_no_trace(task, stepper.strategy):
        _until_it_fits(task, stepper, train, is_roomy)
        if stepper.strategy.lockstep and not task.model_key() and plan.traits.is_cut_free:
            # A user's model may skip blocks for some rows, which the sharded modes have to refuse.
            for group in evenly_spaced(len(train.source.known.shapes), _PROBES):
                one = train.source.known.take([group])
                _try(task, stepper, train, train.load(one, plan.limits(train.source, stepper.mesh))[0])
        for loader in (loader for loader in loaders.values() if loader.source.split == "eval"):
            with in_eval_mode(stepper.model):
                _until_it_fits(task, stepper, loader, is_roomy)
    if mark and stepper.plan == plan:
        with contextlib.suppress(OSError):
            mark.touch()


def _mark(task: Task, stepper: Stepper, loaders: dict[str, Loader], layout: Any, limit: int) -> Path | None:
    """A file that says that this very trial has passed. On CPU it takes as long as a step, so it is not repeated."""
    if stepper.mesh.on_gpu or not task.model_key():
        return None
    worst = [loader.source.worst.longest(64).sizes.tolist() for loader in loaders.values()]
    room = limit // 2**30 if limit > 2**32 else limit
    key = cache.key_of(layout, task.config.optim, task.config.run.compile, worst, room, stepper.plan)
    return cache.root() / f"{key}.tried"


def _until_it_fits(task: Task, stepper: Stepper, loader: Loader, is_roomy: bool) -> None:
    source, budget = loader.source, stepper.plan.budget_for(loader.source)
    limits = replace(stepper.plan, reuses_prefixes=False).limits(source, stepper.mesh)
    if (is_split := limits.splits(source.worst)).any():
        longest = source.worst.take(np.flatnonzero(is_split)).longest(limits.groups, budget * limits.context_parallel)
        _try(task, stepper, loader, loader.load(longest, limits, is_split=True)[0])
        if is_split.all():
            return
    if stepper.strategy.lockstep:
        # A sharded pass that runs out of memory costs a restart at half its size. From small to large,
        # that half is known to fit, so one restart is enough.
        halvings = [worst_micro(stepper, loader, budget)]
        while len(halvings[-1].rows) > source.group and halvings[0].traits.is_cut_free:
            halvings.append(worst_micro(stepper, loader, halvings[-1].tokens // 2))
        for micro in reversed(halvings):
            if source.training and stepper.strategy.copies > 1 and micro is halvings[0]:  # whose gradients wait
                stepper.backward_pass(source, micro, objective_of(task), weight=0.0, last=False)
            _try(task, stepper, loader, micro)
        return
    is_brief = is_roomy and not stepper.mesh.on_gpu and limits.traits.is_cut_free
    if is_brief and task.capabilities.is_self_contained and task.has_plain_path and not source.generates:
        return
    while True:
        try:
            _try(task, stepper, loader, worst_micro(stepper, loader, budget, is_brief))
            break
        except OutOfMemory as error:
            if error.finer is None or not error.in_place:
                raise
            budget = error.finer.budget_for(source)
    stepper.lower_budget(source, min(stepper.mesh.gather(budget)))


def _try(task: Task, stepper: Stepper, loader: Loader, micro: Pass) -> None:
    if loader.source.training:
        stepper.trial_pass(loader.source, micro, objective_of(task))
    else:
        stepper.infer_pass(loader.source, micro, partial(try_evaluating, task))


def worst_micro(stepper: Stepper, loader: Loader, budget: int, is_brief: bool = False) -> Pass:
    limits = replace(stepper.plan.with_budget(loader.source, budget), reuses_prefixes=False).limits(
        loader.source, stepper.mesh
    )
    worst = loader.source.worst
    if (is_split := stepper.plan.limits(loader.source, stepper.mesh).splits(worst)).any():
        worst = worst.take(np.flatnonzero(~is_split))
    return loader.load(worst.longest(min(limits.groups, 2) if is_brief else limits.groups, limits.budget), limits)[0]
