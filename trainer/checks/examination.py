"""Trying a model on a few rows: whether the cut or a shortcut changes its result, and what it does in training."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from samestep.configs import Ending, Refusal
from samestep.data.passes import Traits
from samestep.data.sources.examples import Examples, evenly_spaced
from samestep.data.sources.source import Source
from samestep.trainer.checks import diagnosis
from samestep.trainer.checks.diagnosis import FOLD, MEAN, TOLERANCE, agree, is_rounding
from samestep.trainer.checks.probe import Comparison, Group, Probe, Way
from samestep.trainer.step.module_state import in_eval_mode
from samestep.trainer.step.out_of_memory import is_out_of_memory
from samestep.trainer.step.parallel.blocks import blocks_with_a_cache, without_caches
from samestep.trainer.step.plan import Depth

_OUTPUT_TOLERANCE = 2e-5
_PRECAUTIONS = ("unoptimised", "alone", "unkeyed", "ties_batch_norm")
_SHORTCUTS = ("packs", "reuses_prefixes")
_STEPS = 8  # whose draws are tried, until there is a gradient
_CANDIDATES = 32  # groups, among which some with a finite loss are looked for


@dataclass(frozen=True)
class CheckResult:
    traits: Traits = Traits()
    difference: float | None = None  # relative. None if nothing was compared
    unoptimised: str | None = None  # why the task has to go without its shortcuts
    alone: str | None = None  # why each group has to have a pass to itself
    unkeyed: bool = False  # it has to, because of what the model draws
    fault: str | None = None  # what makes the step depend on the cut
    ties_batch_norm: bool = False  # padding reaches batch norm, or some rows skip a layer of it
    unchecked: str | None = None  # why no gradients were compared
    unreached: list[str] = field(default_factory=list)  # parameters that get no gradient
    means: list[str] = field(default_factory=list)  # named sums, besides the loss, that are means
    packs: bool = False  # whether rows may be laid end to end
    reuses_prefixes: bool = False  # and their common prefixes once

    def after(self, earlier: "CheckResult") -> "CheckResult":
        """The same result with every precaution that an earlier one has called for."""
        either = {name: getattr(earlier, name) or getattr(self, name) for name in _PRECAUTIONS}
        return replace(self, **either, **{name: getattr(earlier, name) and getattr(self, name) for name in _SHORTCUTS})

    @staticmethod
    def of(stored: dict[str, Any]) -> "CheckResult":
        return replace(CheckResult(**stored), traits=Traits(**stored["traits"]))


def choose_groups(source: Source, count: int) -> Examples:
    """Short ones, which cost little, of different lengths, so that some are padded.

    A model that pools positions in pairs may leak only from odd lengths, so both kinds are among them.
    """
    known = source.known
    useful = np.flatnonzero(known.terms) if known.terms.any() else np.arange(len(known.terms))
    widths = known.shapes[useful].sum(axis=1)
    if widths.min() == widths.max():
        return known.take(useful[evenly_spaced(len(useful), count - 1)])
    ordered = useful[np.argsort(widths, kind="stable")]
    is_odd = known.shapes[ordered, 0] // source.group % 2
    shortest = np.unique([is_odd.argmax(), is_odd.argmin()])
    wanted = (np.sort(widths)[shortest[-1]] + 2) * 1.25 ** np.arange(1, count - 1)
    longer = np.searchsorted(np.sort(widths), wanted).clip(max=len(ordered) - 1)
    chosen = ordered[np.unique([*shortest, *longer])]
    # Rows that differ in kind, as those with and without an image do, differ in having a second length.
    two_sided = ordered[known.shapes[ordered, 1] > 0][:1]
    return known.take(chosen if known.shapes[chosen, 1].any() else np.concatenate([two_sided, chosen]))


def few_at_a_time(examples: Examples, count: int = 3) -> Iterator[Examples]:
    """The last are filled up with the first."""
    groups = len(examples.terms)
    for start in range(0, groups, count):
        yield examples.take(np.arange(start, start + min(count, groups)) % groups)


def examine(probe: Probe, chosen: Examples) -> CheckResult:
    result = _examine(probe, chosen)
    if probe.source.training and blocks_with_a_cache(probe.strategy.model):
        _refuse_if_it_reads_its_cache(probe, probe.smallest_parts(probe.loaded(chosen.take([0])))[0])
    return result


def _examine(probe: Probe, chosen: Examples) -> CheckResult:
    task, source = probe.task, probe.source
    if not source.training and (task.one_at_a_time or not task.has_plain_path):
        return CheckResult(probe.traits)
    groups = probe.loaded(chosen)
    with probe.steady():
        if task.capabilities.has_check_model:
            probe.check_model(groups[0][0])
        if probe.depth == Depth.NOTHING:
            return replace(_without_comparing(probe, groups), traits=probe.traits)
        if not source.training:
            return replace(_of_packing(probe, groups) or _of_outputs(probe, groups), traits=probe.traits)
        result = _of_training(probe, groups)
        if result is None:  # a row with a NaN shows nothing. It is named when its step comes
            groups = _finite_groups(probe, max(len(groups), 3))
            result = _of_training(probe, groups) if groups else None
        result = result or CheckResult(alone="No rows were found whose gradient is finite, so nothing was compared.")
        if result.unoptimised and not task.capabilities.is_self_contained:  # which would hide a wrong loss
            with probe.going(Way(muted=True)):
                result = replace(result, fault=diagnosis.cause_among_copies(probe, groups[0]))
        is_alone, means, unreached = bool(result.unoptimised) or task.one_at_a_time, [], []
        if groups and (probe.reached or task.one_at_a_time) and probe.depth == Depth.GRADIENTS:
            unreached = _unreached(probe, groups, is_alone)
        if groups and len(probe.names) > 1 and not is_alone:
            with probe.going(Way(muted=True)):
                means = [name for name in diagnosis.means(probe, groups) if name != "loss"]
    return replace(result, traits=probe.traits, unreached=unreached, means=means)


def _refuse_if_it_reads_its_cache(probe: Probe, group: Group) -> None:
    with probe.steady(), probe.going(Way(muted=True)), probe.attempting("a single group"):
        given = probe.sums(group, unoptimised=True)["loss"]
        with without_caches(blocks_with_a_cache(probe.strategy.model)):
            withheld = probe.sums(group, unoptimised=True)["loss"]
        if abs(given - withheld) > _OUTPUT_TOLERANCE * abs(given) + 1e-7:
            raise Refusal(
                "This model's blocks pass keys and values to each other through its cache, so recomputing them "
                "would change the step. Set memory.recompute=false."
            )


def _without_comparing(probe: Probe, groups: list[Group]) -> CheckResult:
    """Passes that every machine makes alike need no comparison."""
    reason = "There is not enough memory to compare a few rows in fp32."
    if probe.source.training:
        probe.survey(groups[:1], alone=probe.task.has_plain_path)
    if probe.task.has_plain_path:
        return CheckResult(unoptimised=reason)
    with probe.going(Way(muted=True)):
        is_mean = "loss" in diagnosis.means(probe, groups[:1])
    return CheckResult(alone=reason, fault=MEAN if is_mean else None)


def _finite_groups(probe: Probe, count: int) -> list[Group]:
    known, found = probe.source.known, list[Group]()
    some = evenly_spaced(len(known.terms), _CANDIDATES)
    for group in probe.loaded(known.take(some)):
        with probe.attempting("a single group"):
            if len(found) < count and math.isfinite(probe.compare([group], 2, 2).norm):
                found.append(group)
    return found


def _of_training(probe: Probe, groups: list[Group]) -> CheckResult | None:
    """The result for training rows, or None if their gradient is not finite."""
    if probe.task.one_at_a_time:
        probe.survey(groups, alone=True)
        return CheckResult(unchecked="each row goes alone through this model, so there is only one cut.")
    try:
        probe.survey(groups)
        if probe.traits.together:
            return _of_fixed_passes(probe, groups)
        return _of_packing(probe, groups) or _of_gradients(probe, groups)
    except Exception as error:
        return _after_failure(probe, groups, error)


def _of_fixed_passes(probe: Probe, groups: list[Group]) -> CheckResult:
    """Under `batch.together`, rows may do to each other what they like. Only a mean, or a shortcut, would be wrong."""
    with probe.going(Way(muted=True)):
        if probe.task.has_plain_path and not is_rounding(probe, one := [groups[-1][:1]], found := probe.compare(one)):
            return CheckResult(unoptimised=f"A shortcut changes this model's gradient, by {_relative(found):.1e}.")
        size = max((probe.traits.together or 1) // len(groups[0]), 1)
        rows = (groups * size)[: min(size, len(groups))]
        probe.mark_reached(rows, unoptimised=False)
        if "loss" in diagnosis.means(probe, rows):
            return CheckResult(fault=MEAN)
    return CheckResult(unchecked="batch.together gives every machine the same passes.")


def _of_packing(probe: Probe, groups: list[Group]) -> CheckResult | None:
    """The result if packed rows give what each does alone, or else None.

    Many families let one row leak into the next.
    """
    task, traits = probe.task, probe.traits
    if not task.capabilities.pack or not probe.source.may_pack or (len(groups) < 2 and not probe.has_to_pack):
        return None
    if traits.batch_norm or not traits.is_keyable or probe.depth < Depth.GRADIENTS:
        return None
    counts_tokens = task.capabilities.balances_experts()  # each row's, whether they are shared or not
    # Rows that shared their first tokens would share their dropout too.
    for reuses_prefixes in (False,) if counts_tokens or traits.is_random_by_row else (True, False):
        # To try sharing, each row comes twice, and shares its first half.
        with probe.going(Way(packed=True, share=reuses_prefixes / 2)):
            difference = _difference_if_exact(probe, groups, reuses_prefixes)
        if difference is not None:
            return CheckResult(difference=difference, packs=True, reuses_prefixes=reuses_prefixes)
        probe.traits = traits
    return None


def _difference_if_exact(probe: Probe, groups: list[Group], reuses_prefixes: bool) -> float | None:
    with probe.attempting("packing"):
        if not probe.source.training:
            difference = probe.output_difference(groups, 1 + reuses_prefixes)
            return difference if difference <= _OUTPUT_TOLERANCE else None
        if probe.traits.axes:
            probe.survey(groups)
        found = probe.traits.is_keyable and probe.compare(groups, 1 + reuses_prefixes)
        if found and 0 < found.norm < math.inf and agree(found):
            return found.difference / found.norm
    return None


def _of_gradients(probe: Probe, groups: list[Group]) -> CheckResult | None:
    """Compared with each row alone: without the task's shortcuts, if it can drop them."""
    task, found = probe.task, None
    if len(groups) < 2 and not task.has_plain_path and len(probe.source.known.terms) < 2:
        return CheckResult(unchecked="that takes at least two groups of training rows.")
    if probe.traits.is_keyable:
        if not math.isfinite((found := _compared(probe, groups)).norm):
            return None
        if not found.norm and agree(found):
            return CheckResult(unchecked="the gradient of the rows that were tried is 0.")
        if is_rounding(probe, groups, found) and not diagnosis.draws_faintly_apart(probe, groups, found):
            return CheckResult(difference=_relative(found), ties_batch_norm=found.ties_batch_norm)
    with probe.going(Way(muted=True)):
        if found is None or probe.traits.is_random:
            if not math.isfinite((found := _compared(probe, groups)).norm):
                return None
            unkeyable = CheckResult(unkeyed=True)
            if is_rounding(probe, groups, found):
                if probe.traits.is_keyable and (keyed := _with_other_masks(probe, groups)):
                    return keyed
                return replace(unkeyable, difference=_relative(found), ties_batch_norm=found.ties_batch_norm)
            if diagnosis.has_unkeyed_draws(probe) and not task.has_plain_path:
                reason = diagnosis.cause_despite_draws(probe, groups)
                return CheckResult(fault=reason) if reason else unkeyable
        if task.has_plain_path and diagnosis.moves_buffers_apart(found):
            return CheckResult(unoptimised="This model's buffers change with the other rows of a pass.")
        if task.has_plain_path:
            by = _relative(found)
            return CheckResult(unoptimised=f"Padding or a shortcut changes this model's gradient, by {by:.1e}.")
        return _faulty(probe, groups, found)


def _with_other_masks(probe: Probe, groups: list[Group]) -> CheckResult | None:
    """Rounding may tip a ReLU over under one step's masks. Masks that depend on the cut differ at every step."""
    with probe.going(Way()):
        for _ in range(2):
            probe.step += 1
            if agree(found := _compared(probe, groups)) and not diagnosis.draws_faintly_apart(probe, groups, found):
                return CheckResult(difference=_relative(found), ties_batch_norm=found.ties_batch_norm)
    return None


def _compared(probe: Probe, groups: list[Group]) -> Comparison:
    """A step's draws may happen to leave no gradient, as when no token is masked. Then a later step is tried."""
    for _ in range(_STEPS if probe.traits.is_random else 1):
        if (found := _compared_once(probe, groups)).norm:
            break
        probe.step += 1
    return found


def _compared_once(probe: Probe, groups: list[Group]) -> Comparison:
    """A user's rows come twice, since two copies of a row compete for the same expert or code, and others may not."""
    if probe.task.has_plain_path:
        return probe.compare(groups)
    try:
        return probe.compare(groups, 2)
    except (IndexError, RuntimeError, ValueError) as error:
        if is_out_of_memory(error):
            raise
        return probe.compare(groups, 2, 2)  # a loss that squeezes its outputs fails on a single row


def _faulty(probe: Probe, groups: list[Group], found: Comparison) -> CheckResult:
    reason = diagnosis.MIXING
    if probe.task.capabilities.has_step_loss:
        probe.join_outputs(groups)  # which refuses those whose shape depends on the pass
    with probe.attempting("looking for the cause"):  # it takes passes of other kinds, which a task need not allow
        reason = diagnosis.cause(probe, groups, found)
    if reason == diagnosis.PADDING:
        return CheckResult(alone=reason, unkeyed=not probe.traits.is_keyable)
    return CheckResult(difference=_relative(found), fault=reason)


def of_a_full_pass(probe: Probe, examples: Examples) -> CheckResult | None:
    """What is wrong if a pass as large as the run's has another loss than its halves. Few rows fill no capacity."""
    groups = probe.loaded(examples)
    with probe.steady(), probe.going(Way(muted=True)), probe.attempting("a full pass"):
        whole = probe.loss(*groups)
        if any(each.torch_left or each.rng_state for each in probe.draws):
            return None  # the step in which these rows draw will show it
        halves = [probe.loss(*groups[start::2]) for start in range(2)]
        if abs(whole - sum(halves)) > 10 * TOLERANCE * sum(map(abs, halves)) + 1e-6:
            return _faulty(probe, groups, Comparison(1.0, 1.0))
    return None


def _relative(found: Comparison) -> float:
    return found.difference / found.norm if found.norm else found.losses


def _of_outputs(probe: Probe, groups: list[Group]) -> CheckResult:
    try:
        difference = probe.output_difference(groups)
    except Exception as error:
        return _after_failure(probe, groups, error)
    if difference <= _OUTPUT_TOLERANCE:
        return CheckResult(difference=difference)
    return CheckResult(unoptimised=f"Padding or a shortcut changes this model's output, by {difference:.1e}.")


def _after_failure(probe: Probe, groups: list[Group], error: Exception) -> CheckResult:
    if isinstance(error, Ending) or is_out_of_memory(error):
        raise error
    if not probe.task.has_plain_path:
        error.add_note("That was a pass of the check before step 1.")
        if re.search("shape|size", str(error)) and _takes_a_multiple(probe, groups[0]):
            raise Refusal(f"The loss fails on some numbers of rows ({_described(error)}). {FOLD}") from error
        raise error
    try:
        probe.try_plain(groups[0][:1])
        if probe.source.training:
            probe.survey(groups, alone=True)
    except Exception as plain_error:
        if is_out_of_memory(plain_error):
            raise
        raise Refusal(
            f"Task {probe.task.config.task} cannot use this model: its own forward pass fails on a single row, with "
            f"{_described(plain_error)}"
        ) from plain_error
    return CheckResult(unoptimised=f"Padding or a shortcut fails on this model ({_described(error)}).")


def _takes_a_multiple(probe: Probe, group: Group) -> bool:
    for copies in range(2, 17):
        with probe.attempting(f"{copies} groups"):
            probe.loss(*[group] * copies)
            return True
    return False


def _unreached(probe: Probe, groups: list[Group], is_alone: bool) -> list[str]:
    """Some parameters serve only in train mode, and train mode may skip layers at random."""
    task, few = probe.task, probe.smallest_parts(groups)[:1] if is_alone else groups
    # An expert gets no gradient from a few rows that are not routed to it.
    names = {name for name in probe.trained if not re.search(r"experts\.(expert_)?\d", name)}
    if task.capabilities.has_step_loss:  # it may have parameters of its own, such as a temperature
        with probe.attempting("so few rows"):
            probe.mark_reached(few, is_alone, lambda model, batch: task.step_loss(model, task.outputs(model, batch)))
    for mode in contextlib.nullcontext(), in_eval_mode(probe.strategy.model):
        if names - probe.reached:
            with mode, probe.attempting("a single pass"):  # a model need not have a loss in eval mode
                probe.mark_reached(few[:1] if task.has_plain_path else few, is_alone)
    for _ in range(_STEPS if probe.traits.draws_for_step and not task.has_plain_path else 0):
        probe.step += 1
        if names - probe.reached:
            with probe.attempting("a later step"):
                probe.mark_reached(few, is_alone)
    return sorted(names - probe.reached)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {''.join(str(error).strip().splitlines()[:1])}"
