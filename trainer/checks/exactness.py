"""Whether the cut or a shortcut changes the result, and whether every parameter that trains gets a gradient."""

import contextlib
import dataclasses
import logging
import math
import re
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import numpy as np

from samestep.configs.display import listed
from samestep.configs.errors import Ending, Refusal
from samestep.data import cache
from samestep.data.seeds import Stream, reseed
from samestep.data.sizes import Examples
from samestep.trainer.checks.diagnosis import FOLD, MEAN, agree, cause
from samestep.trainer.checks.probe import Group, Probe
from samestep.trainer.job import Job
from samestep.trainer.memory.recovery import is_out_of_memory
from samestep.trainer.parallel import Strategy
from samestep.trainer.world import World

log = logging.getLogger(__name__)

_OUTPUT_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Verdict:
    difference: float | None = None  # relative. None if nothing was compared
    plain: str | None = None  # why a built-in task has to take the plain path
    fault: str | None = None  # why a user's task does not take the same step on every machine
    unchecked: str | None = None  # why nothing was compared
    unreached: list[str] = dataclasses.field(default_factory=list)  # parameters that get no gradient


def check_model(job: Job, strategy: Strategy, world: World, stored: dict[str, Any] | None = None) -> Verdict:
    """Try the model unless the verdict is known, say what was found, and switch to the plain path if that is needed."""
    groups, task = choose_groups(job, 3 if job.task._has_plain_path else 4), job.task
    split, examples = next(iter(job.examples.items()))
    libraries = version("torch"), task._has_plain_path and version("transformers")
    # Rows of one length show nothing about padding, and even ones nothing about odd ones.
    shapes = examples.shapes[groups] // examples.group
    padded = sorted({(int(side), int(shapes[row, side] % 2)) for row, side in np.argwhere(shapes < shapes.max(axis=0))})
    key = [task._model_key(), split, job.layout.device, libraries, padded]
    known = world.leaders((stored or cache.recall(key)) if task._model_key() else None)
    verdict = Verdict(**known) if known else world.leaders(examine(job, strategy, world, groups))
    if world.leads and task._model_key() and not known and not verdict.unchecked:
        cache.remember(key, lambda: dataclasses.asdict(verdict))
    task._plain = bool(verdict.plain)
    announce(job, verdict)
    return verdict


def announce(job: Job, verdict: Verdict) -> None:
    if verdict.plain:
        log.warning("%s So each row goes alone through the model's own forward pass: exact, but slower.", verdict.plain)
    if verdict.fault:
        job.task._warn(f"THE STEP DEPENDS ON HOW THE BATCH IS CUT. {verdict.fault}")
    if verdict.unchecked:
        log.info("It was not checked whether the cut matters: %s", verdict.unchecked)
    if verdict.unreached:
        job.task._warn(
            f"{len(verdict.unreached)} parameters are set to train, but got no gradient from the rows that were "
            f"tried: {listed(verdict.unreached)}. If no row needs them, freeze them with model.train_only."
        )


def choose_groups(job: Job, count: int) -> list[int]:
    """Short ones, which cost little, of different lengths, so that some are padded.

    A model that pools positions in pairs may leak only from odd lengths, so both kinds are among them.
    """
    examples = next(iter(job.examples.values()))
    terms = examples.terms.reshape(-1, examples.group).sum(axis=1)
    useful = np.flatnonzero(terms) if terms.any() else np.arange(len(terms))
    widths = examples.shapes[useful].sum(axis=1)
    if widths.min() == widths.max():
        return list(map(int, useful[np.unique(np.linspace(0, len(useful) - 1, count - 1).astype(int))]))
    ordered = useful[np.argsort(widths, kind="stable")]
    is_odd = examples.shapes[ordered, 0] // examples.group % 2
    shortest = np.unique([is_odd.argmax(), is_odd.argmin()])
    wanted = (np.sort(widths)[shortest[-1]] + 2) * 1.25 ** np.arange(1, count - 1)
    longer = np.searchsorted(np.sort(widths), wanted).clip(max=len(ordered) - 1)
    return list(map(int, ordered[np.unique([*shortest, *longer])]))


def examine(job: Job, strategy: Strategy, world: World, chosen: list[int], *, any_cut: bool = False) -> Verdict:
    """With `any_cut`, also the cuts that this run's batch.micro rules out."""
    probe, (split, examples) = Probe(job.task, strategy, world), next(iter(job.examples.items()))
    if split != "train" and (job.task._one_at_a_time or not job.task._has_plain_path):
        return Verdict()
    groups = [_load(examples, job.config.seed, group) for group in chosen]
    with probe.steady():
        if split != "train":
            return _of_outputs(probe, groups)
        verdict = _of_built_in(probe, groups) if job.task._has_plain_path else _of_own(probe, groups)
        job.task._plain = bool(verdict.plain)
        unreached = _unreached(probe, groups[:1]) if probe.reached or job.task._one_at_a_time else []
    if job.most_groups("train") == 1 and not any_cut:  # only a mean within a group can matter
        is_wrong = MEAN in (verdict.fault or "") and examples.terms.reshape(-1, examples.group).sum(axis=1).max() > 1
        verdict = dataclasses.replace(verdict, fault=verdict.fault if is_wrong else None, unchecked=None)
    return dataclasses.replace(verdict, unreached=unreached)


def _load(examples: Examples, seed: int, group: int) -> Group:
    rows = []
    for row in examples.rows(np.array([group])).tolist():
        reseed(seed, Stream.EXAMPLE, 0, group)
        rows.append(examples.load(row))
    return rows


def _of_built_in(probe: Probe, groups: list[Group]) -> Verdict:
    if probe.task._one_at_a_time:
        return Verdict(unchecked="each row goes alone through this model, so there is only one cut.")
    try:
        norm, difference = probe.gradient_difference(groups)
    except Exception as error:
        return _after_failure(probe, groups, error)
    if not norm or not math.isfinite(norm):
        return Verdict(unchecked=f"the gradient of the rows that were tried is {norm:g}.")
    if agree(norm, difference):
        return Verdict(difference / norm)
    return Verdict(plain=f"Padding or a shortcut changes this model's gradient, by {difference / norm:.1e}.")


def _of_outputs(probe: Probe, groups: list[Group]) -> Verdict:
    try:
        difference = probe.output_difference(groups)
    except Exception as error:
        return _after_failure(probe, groups, error)
    if difference <= _OUTPUT_TOLERANCE:
        return Verdict(difference)
    return Verdict(plain=f"Padding or a shortcut changes this model's output, by {difference:.1e}.")


def _after_failure(probe: Probe, groups: list[Group], error: Exception) -> Verdict:
    if isinstance(error, Ending):
        raise error
    if is_out_of_memory(error):
        return Verdict(unchecked="there is not enough memory for two rows in fp32.")
    try:
        probe.try_plain(groups[0][:1])
    except Exception as plain_error:
        raise Refusal(
            f"Task {probe.task.config.task} cannot use this model: its own forward pass fails on a single row, with "
            f"{_described(plain_error)}"
        ) from plain_error
    return Verdict(plain=f"Padding or a shortcut fails on this model ({_described(error)}).")


def _of_own(probe: Probe, groups: list[Group]) -> Verdict:
    if len(groups) < 2:
        return Verdict(unchecked="that takes at least two groups of training rows.")
    try:
        norm, difference = probe.gradient_difference(groups)
    except Ending:
        raise
    except Exception as error:
        if not probe.norms or not isinstance(error, ValueError):  # batch norm rejects a single row
            rows = f"{len(groups[0])} or of {sum(map(len, groups))} rows"
            hint = "" if is_out_of_memory(error) else f" {FOLD}"
            return Verdict(
                unchecked=f"in eval mode, the task fails on a micro-batch of {rows} ({_described(error)}).{hint}"
            )
        norm, difference = 1, math.inf
    if not norm or not math.isfinite(norm):
        return Verdict(unchecked=f"the gradient of the rows that were tried is {norm:g}.")
    if agree(norm, difference):
        return Verdict(difference / norm)
    amount = f" by {difference / norm:.1e} (relative)" if math.isfinite(difference) else ""
    change = f"Taken row by row, the gradient changes{amount}."
    with contextlib.suppress(Exception):  # it takes passes of other kinds, which a task need not allow
        change += f" {cause(probe, groups)}"
    return Verdict(difference / norm, fault=change)


def _unreached(probe: Probe, groups: list[Group]) -> list[str]:
    """Some parameters serve only in train mode, and train mode may skip layers at random."""
    # An expert gets no gradient from a few rows that are not routed to it.
    names = {name for name in probe.trained if not re.search(r"experts\.(expert_)?\d", name)}
    for training in False, True:
        if names - probe.reached:
            probe.set_mode(training)
            with contextlib.suppress(Exception):  # many models reject a single row
                probe.mark_reached(groups)
    return sorted(names - probe.reached)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"
