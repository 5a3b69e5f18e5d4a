"""Whether the cut or a shortcut changes the result, and whether every parameter that trains gets a gradient."""

import contextlib
import dataclasses
import logging
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any

import numpy as np
from torch import nn

from samestep.configs import Ending, Refusal
from samestep.configs.script import LOOP
from samestep.data import cache
from samestep.data.sources.examples import Examples
from samestep.data.sources.source import Source
from samestep.trainer.run.checks.diagnosis import FOLD, MEAN, TOLERANCE, agree, cause, is_rounding
from samestep.trainer.run.checks.probe import Group, Probe
from samestep.trainer.step.module_state import in_eval_mode
from samestep.trainer.step.passes import is_out_of_memory
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task, is_built_in, overrides
from samestep.trainer.tasks.model import batch_norm_mode, batch_norms, is_hugging_face, pack_of
from samestep.trainer.tasks.user_code import code_checksum
from samestep.wording import IMPORTANT, listed

log = logging.getLogger(__name__)

_OUTPUT_TOLERANCE = 2e-5


@dataclass(frozen=True)
class Verdict:
    difference: float | None = None  # relative. None if nothing was compared
    plain: str | None = None  # why the task has to take the plain path
    fault: str | None = None  # why the task does not take the same step on every machine
    is_mean: bool = False  # whether that is because the loss is a mean
    unchecked: str | None = None  # why nothing was compared
    unreached: list[str] = dataclasses.field(default_factory=list)  # parameters that get no gradient
    means: list[str] = dataclasses.field(default_factory=list)  # named sums, besides the loss, that are means
    packs: bool = False  # whether rows may be laid end to end
    shares: bool = False  # and their common prefixes once
    libraries: list[Any] = dataclasses.field(default_factory=list)  # the versions with which that was found


def check_model(task: Task, source: Source, stepper: Stepper, stored: dict[str, Any] | None = None) -> Verdict:
    """Try the model unless the verdict is known, say what was found, and switch to the plain path if that is needed.

    `stored` is the verdict of a run that resumes. One that was not packed stays so, to draw the same dropout.
    """
    may_pack = stored is None or bool(stored.get("packs"))
    mesh, groups = stepper.mesh, choose_groups(source, 3 if task.has_plain_path else 4)
    libraries = [version("torch"), (task.has_plain_path or is_hugging_face(task)) and version("transformers")]
    # Rows of one length show nothing about padding, and even ones nothing about odd ones.
    shapes = groups.shapes // source.group
    padded = sorted({(int(side), int(shapes[row, side] % 2)) for row, side in np.argwhere(shapes < shapes.max(axis=0))})
    code = None if is_built_in(task) else code_checksum(type(task))
    key = [task.model_key(), code, task.config.model.batch_norm, source.split, mesh.device_type, libraries, padded]
    stored = stored if is_built_in(task) else None  # a user's loss may have been edited
    if stored and stored.get("packs") and stored["libraries"] != libraries:
        stored = None
    if known := mesh.broadcast((stored or cache.recall(key)) if task.model_key() else None):
        verdict = Verdict(**known)
    else:
        probe = Probe(task, stepper.strategy, mesh)
        verdict = mesh.broadcast(examine(probe, source, groups))
        verdict = dataclasses.replace(verdict, libraries=libraries)
        if mesh.leads and task.model_key() and not verdict.unchecked and not probe.lacked_memory:
            cache.remember(key, lambda: dataclasses.asdict(verdict))
    if source.training and stepper.plan.limits(source, mesh).groups == 1:  # only a mean within a group can matter
        is_wrong = verdict.is_mean and source.known.terms.max() > 1
        verdict = dataclasses.replace(
            verdict, fault=verdict.fault if is_wrong else None, is_mean=bool(is_wrong), unchecked=None
        )
    if not may_pack:
        verdict = dataclasses.replace(verdict, packs=False, shares=False)
    task.plain_path, stepper.strategy.packs = bool(verdict.plain), verdict.packs
    rows_alone = stepper.plan.rows_alone or task.plain_path
    stepper.plan = dataclasses.replace(stepper.plan, rows_alone=rows_alone, packs=verdict.packs, shares=verdict.shares)
    announce(verdict)
    return verdict


def announce(verdict: Verdict) -> None:
    if verdict.shares:
        log.info("Rows are packed, without padding, and a prefix that they have in common is computed once.")
    elif verdict.packs:
        log.info("Rows are packed, without padding. They share no prefix, which needs causal attention and no dropout.")
    if verdict.plain:
        log.warning("%s So each row goes alone through the model's own forward pass: exact, but slower.", verdict.plain)
    if verdict.fault:
        IMPORTANT.warning(f"THE STEP DEPENDS ON HOW THE BATCH IS CUT. {verdict.fault}")
    elif verdict.difference and verdict.difference > TOLERANCE:
        log.info("This model amplifies rounding: the cut changes its gradient by %.1e.", verdict.difference)
    if verdict.unchecked:
        log.info("It was not checked whether the cut matters: %s", verdict.unchecked)
    for name in verdict.means:
        IMPORTANT.warning(
            f"{name!r} is logged wrongly: the loss function returns it as a mean. Return its sum over the batch."
        )
    if verdict.unreached:
        IMPORTANT.warning(
            f"{len(verdict.unreached)} parameters are set to train, but got no gradient from the rows that were "
            f"tried: {listed(verdict.unreached)}. If no row needs them, freeze them with model.train_only."
        )


def announce_batch_norm(model: nn.Module, task: Task, verdict: Verdict) -> None:
    if batch_norm_mode(task) != "frozen" and not verdict.fault and batch_norms(model):
        log.info(
            "Batch norm takes its statistics from each micro-batch, so the result depends on the ranks and the cut. "
            "With model.batch_norm=frozen it does not."
        )


def choose_groups(source: Source, count: int) -> Examples:
    """Short ones, which cost little, of different lengths, so that some are padded.

    A model that pools positions in pairs may leak only from odd lengths, so both kinds are among them.
    """
    known = source.known
    useful = np.flatnonzero(known.terms) if known.terms.any() else np.arange(len(known.terms))
    widths = known.shapes[useful].sum(axis=1)
    if widths.min() == widths.max():
        return known.take(useful[np.unique(np.linspace(0, len(useful) - 1, count - 1).astype(int))])
    ordered = useful[np.argsort(widths, kind="stable")]
    is_odd = known.shapes[ordered, 0] // source.group % 2
    shortest = np.unique([is_odd.argmax(), is_odd.argmin()])
    wanted = (np.sort(widths)[shortest[-1]] + 2) * 1.25 ** np.arange(1, count - 1)
    longer = np.searchsorted(np.sort(widths), wanted).clip(max=len(ordered) - 1)
    chosen = ordered[np.unique([*shortest, *longer])]
    # Rows that differ in kind, as those with and without an image do, differ in having a second length.
    two_sided = ordered[known.shapes[ordered, 1] > 0][:1]
    return known.take(chosen if known.shapes[chosen, 1].any() else np.concatenate([two_sided, chosen]))


def examine(probe: Probe, source: Source, chosen: Examples) -> Verdict:
    task = probe.task
    if not source.training and (task.one_at_a_time or not task.has_plain_path):
        return Verdict()
    groups, is_users = _load(source, chosen), task.config.task == LOOP or not is_built_in(task)
    with probe.steady():
        if not source.training:
            return _of_packing(probe, groups, source) or _of_outputs(probe, groups)
        verdict = _of_packing(probe, groups, source) or _of_gradients(probe, groups)
        task.plain_path = bool(verdict.plain)
        unreached = _unreached(probe, groups) if probe.reached or task.one_at_a_time else []
        means = [name for name in probe.means(groups) if name != "loss"] if len(probe.names) > 1 and is_users else []
    return dataclasses.replace(verdict, unreached=unreached, means=means)


def check_eval_sums(task: Task, source: Source, stepper: Stepper) -> None:
    """For a loss that only evaluates."""
    probe = Probe(task, stepper.strategy, stepper.mesh)
    with in_eval_mode(stepper.model):
        means = stepper.mesh.broadcast(probe.means(_load(source, choose_groups(source, 4))))
    if "loss" in means:
        raise Refusal(MEAN)
    announce(Verdict(means=means))


def _load(source: Source, chosen: Examples) -> list[Group]:
    return [source.load_all(chosen.take([at])) for at in range(len(chosen.shapes))]


def _of_packing(probe: Probe, groups: list[Group], source: Source) -> Verdict | None:
    """None unless packed rows give what each does alone. Many families let one row leak into the next."""
    task, pack = probe.task, pack_of(probe.task)
    if not pack or task.one_at_a_time or source.split == "test" or len(groups) < 2:
        return None
    counts_tokens = is_hugging_face(task) and task.balances_experts  # each row's, whether they are shared or not
    for shares in (False,) if counts_tokens else (True, False):
        # To try sharing, each row comes twice, and shares its first half.
        with probe.collating(partial(_packed, pack, shares / 2)):
            difference = _difference_if_exact(probe, groups, source.training, shares)
        if difference is not None:
            return Verdict(difference, packs=True, shares=shares)
    return None


def _packed(pack: Callable[[Group, float], Any], share: float, rows: Group) -> Any:
    return pack(rows, share)


def _difference_if_exact(probe: Probe, groups: list[Group], training: bool, shares: bool) -> float | None:
    with probe.attempting("packing"):
        if not training:
            difference = probe.output_difference(groups, 1 + shares)
            return difference if difference <= _OUTPUT_TOLERANCE else None
        if shares and probe.is_random(groups[0]):  # rows would share their dropout too
            return None
        norm, difference = probe.gradient_difference(groups, 1 + shares)
        if 0 < norm < math.inf and agree(norm, difference):
            return difference / norm
    return None


def _of_gradients(probe: Probe, groups: list[Group]) -> Verdict:
    """Compared with each row alone: on the plain path if the task has one."""
    has_plain_path = probe.task.has_plain_path
    if probe.task.one_at_a_time:
        return Verdict(unchecked="each row goes alone through this model, so there is only one cut.")
    if len(groups) < 2 and not has_plain_path:
        return Verdict(unchecked="that takes at least two groups of training rows.")
    try:
        norm, difference = probe.gradient_difference(groups)
    except Exception as error:
        if not probe.norms or not isinstance(error, ValueError) or has_plain_path:
            return _after_failure(probe, groups, error)
        norm, difference = 1, math.inf  # batch norm rejects a single row
    if not norm or not math.isfinite(norm):
        return Verdict(unchecked=f"the gradient of the rows that were tried is {norm:g}.")
    if is_rounding(probe, groups, norm, difference):
        return Verdict(difference / norm)
    if has_plain_path:
        return Verdict(plain=f"Padding or a shortcut changes this model's gradient, by {difference / norm:.1e}.")
    amount = f" by {difference / norm:.1e} (relative)" if math.isfinite(difference) else ""
    reason = ""
    with contextlib.suppress(Exception):  # it takes passes of other kinds, which a task need not allow
        reason = cause(probe, groups)
    fault = f"Taken row by row, the gradient changes{amount}. {reason}".strip()
    return Verdict(difference / norm, fault=fault, is_mean=reason is MEAN)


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
    if not probe.task.has_plain_path:
        rows = f"{len(groups[0])} or of {sum(map(len, groups))} rows"
        failure = f"in eval mode, the loss fails on a micro-batch of {rows} ({_described(error)})."
        return Verdict(unchecked=f"{failure} {FOLD}" if re.search("shape|size", str(error)) else failure)
    try:
        probe.try_plain(groups[0][:1])
    except Exception as plain_error:
        raise Refusal(
            f"Task {probe.task.config.task} cannot use this model: its own forward pass fails on a single row, with "
            f"{_described(plain_error)}"
        ) from plain_error
    return Verdict(plain=f"Padding or a shortcut fails on this model ({_described(error)}).")


def _unreached(probe: Probe, groups: list[Group]) -> list[str]:
    """Some parameters serve only in train mode, and train mode may skip layers at random."""
    # An expert gets no gradient from a few rows that are not routed to it.
    names = {name for name in probe.trained if not re.search(r"experts\.(expert_)?\d", name)}
    if overrides(probe.task, "step_loss"):
        with contextlib.suppress(Exception):  # it need not take so few rows
            probe.mark_reached_by_step_loss(groups)
    for training in False, True:
        if names - probe.reached:
            probe.set_mode(training)
            with contextlib.suppress(Exception):  # many models reject a single row
                probe.mark_reached(groups)
    return sorted(names - probe.reached)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"
