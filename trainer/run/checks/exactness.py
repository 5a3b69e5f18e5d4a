"""From what the model does to a plan that takes the same step on every machine, or to a refusal."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np

from samestep.configs import Refusal
from samestep.data import cache
from samestep.data.passes import WHOLE_STEP, Traits
from samestep.data.sources.examples import Examples
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint.store import checksums
from samestep.trainer.run.checks import diagnosis
from samestep.trainer.run.checks.diagnosis import MEAN, PADDING, TOLERANCE
from samestep.trainer.run.checks.examination import Verdict, choose_groups, examine, of_a_full_pass
from samestep.trainer.run.checks.probe import Probe, Way, find_generators, loaded
from samestep.trainer.step.batch_norm import CHOICES
from samestep.trainer.step.module_state import in_eval_mode
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task
from samestep.wording import IMPORTANT, listed

log = logging.getLogger(__name__)

_FEW = 3  # groups in a pass of a survey


class Checks:
    """What the checks have found out about one model. All ranks call the same methods together."""

    def __init__(self, task: Task, stepper: Stepper) -> None:
        self._task, self._stepper = task, stepper
        self.verdict = Verdict()
        self._said: set[str] = set()

    def first(self, source: Source, count: int | None = None) -> Plan:
        """Try the model, unless it has been tried with these very weights. `count` is the number of groups to try."""
        task, stepper, mesh = self._task, self._stepper, self._stepper.mesh
        groups = choose_groups(source, count or (3 if task.has_plain_path else 4))
        find_generators(task, stepper)
        key = self._key(source, groups)
        if known := mesh.broadcast(key and cache.recall(key)):
            self.verdict = Verdict(**known | {"traits": Traits(**known["traits"])})
            return self._plan(source)
        probe = Probe(task, stepper, source, Traits(together=task.config.batch.together))
        self.verdict = mesh.broadcast(examine(probe, groups))
        if mesh.leads and key and not probe.lacked_memory:
            cache.remember(key, lambda: dataclasses.asdict(self.verdict))
        plan = self._plan(source)
        limits = plan.limits(source, mesh)
        is_tried = task.has_plain_path or self.verdict.alone or not limits.traits.is_cut_free
        if source.training and not is_tried:
            full = source.worst.longest(limits.groups, limits.budget)
            if fault := len(full.terms) > 8 and next(filter(None, mesh.gather(of_a_full_pass(probe, full))), None):
                raise _refusal(fault)
        return plan

    def again(self, source: Source, examples: Examples, step: int) -> Plan | None:
        """After a step has done something unforeseen. None if no few of its rows show what."""
        task, stepper = self._task, self._stepper
        find_generators(task, stepper)
        probe = Probe(task, stepper, source, self.verdict.traits, step)
        is_alone, found = stepper.plan.rows_alone, None
        with probe.steady(), probe.going(Way(packed=self.verdict.packs)):
            for few in _few_at_a_time(examples, 1 if is_alone else _FEW):
                if stepper.mesh.broadcast(probe.survey(loaded(source, few), alone=is_alone)):
                    found = few
                    break
        if found is None:
            return None
        log.info("Step %d does something that the checks have not seen, so they run again.", step)
        probe.traits = stepper.mesh.broadcast(probe.traits)
        earlier, verdict = self.verdict, stepper.mesh.broadcast(examine(probe, found))
        self.verdict = replace(
            verdict,
            plain=earlier.plain or verdict.plain,
            alone=earlier.alone or verdict.alone,
            pads_batch_norm=earlier.pads_batch_norm or verdict.pads_batch_norm,
            packs=earlier.packs and verdict.packs,
            shares=earlier.shares and verdict.shares,
            unreached=[],
        )
        return self._plan(source)

    def _key(self, source: Source, groups: Examples) -> list[Any] | None:
        task, mesh, config = self._task, self._stepper.mesh, self._task.config
        if not task.model_key():
            return None
        # Sums of words add up over shards, so the weights have the same checksum however they are spread.
        own = list(checksums({name: p.detach() for name, p in self._stepper.model.named_parameters()}).values())
        weights = np.sum(mesh.gather(own)[: self._stepper.plan.shards(mesh)], axis=0) % 2**32
        # Rows of one length show nothing about padding, and even ones nothing about odd ones.
        shapes = groups.shapes // source.group
        padded = {(int(side), int(shapes[row, side] % 2)) for row, side in np.argwhere(shapes < shapes.max(axis=0))}
        settings = config.model.batch_norm, config.batch.together, source.split, source.group, len(shapes)
        libraries = [version(name) for name in ("samestep", "torch", "transformers")]
        return [task.model_key(), weights.tolist(), settings, mesh.device_type, libraries, sorted(padded)]

    def _plan(self, source: Source) -> Plan:
        """The fastest way that the verdict allows, which is said once."""
        task, verdict, plan = self._task, self.verdict, self._stepper.plan
        rows_alone = task.one_at_a_time or bool(verdict.plain)
        plan = replace(
            plan, rows_alone=rows_alone, plain=bool(verdict.plain), packs=verdict.packs, shares=verdict.shares
        )
        notes: list[str] = []
        if source.training:
            self._refuse_fault(source)
            plan = replace(plan, traits=self._traits(source, rows_alone, notes))
            check_one_pass(plan, source, self._stepper.mesh.ranks)
        for note in _announcements(verdict, notes):
            if note[1] not in self._said:
                self._said.add(note[1])
                note[0](note[1])
        return plan

    def _refuse_fault(self, source: Source) -> None:
        """With one group in each pass there is no padding, and a mean over one term is its sum."""
        fault, batch = self.verdict.fault, self._task.config.batch
        is_harmless = fault == PADDING or (fault == MEAN and source.known.terms.max() <= 1)
        if self.verdict.traits.moving_parameters and self._stepper.strategy.lockstep:
            raise Refusal(
                f"The loss changes frozen parameters ({listed(self.verdict.traits.moving_parameters)}), of which a "
                "sharded rank holds only a part. Change them after the optimizer's step, in `after_step` or in the "
                "loop's body, or set memory.shard=none and memory.offload=false."
            )
        if fault and not (is_harmless and source.group in (batch.micro, batch.together)):
            raise _refusal(fault)

    def _traits(self, source: Source, rows_alone: bool, notes: list[str]) -> Traits:
        verdict, config, traits = self.verdict, self._task.config, self.verdict.traits
        by_pass, together = config.run.randomness == "by_pass", config.batch.together
        is_whole = bool(traits.batch_norm) and config.batch_norm(self._task.freezes_batch_norm) == "whole_batch"
        alone = None if by_pass and not traits.is_keyable else verdict.alone
        if rows_alone:
            if (together or 1) > 1 or (is_whole and config.model.batch_norm == "whole_batch"):
                key = "batch.together" if together else "model.batch_norm=whole_batch"
                raise Refusal(f"{key} needs several rows in a pass, but this model takes one at a time. Remove it.")
            if traits.batch_norm:
                notes.append("Each row goes alone through this model, so batch norm takes each row's own statistics.")
            together = 1
        elif is_whole and (alone or verdict.pads_batch_norm):
            cause = alone or "The statistics of batch norm depend on how far a pass is padded."
            notes.append(
                f"{cause} So the whole step is one pass on one rank: exact, but more ranks make it no faster. "
                "With batch.together=N they do, and batch norm then takes N rows."
            )
            together = WHOLE_STEP
        elif is_whole:
            notes.append("Batch norm takes its statistics from the whole global batch, so each rank makes one pass.")
            traits = replace(traits, batch_norm="step")
        elif alone and not together:
            notes.append(
                f"{alone} So each {'group' if source.group > 1 else 'row'} has a pass to itself: the step is the same "
                "on any number of ranks with one kind of device, but slower."
            )
            together = source.group
        elif traits.batch_norm and not together:
            notes.append("Batch norm takes its statistics from each micro-batch, so the step depends on the cut.")
        traits = replace(traits, together=together)
        if by_pass and traits.is_random:
            return traits.left_to_torch()
        # The survey took what other generators drew for the step's, and the comparison may have shown that it is not.
        return replace(traits, streams="pass") if verdict.alone and traits.is_keyable and traits.streams else traits


def _announcements(verdict: Verdict, notes: list[str]) -> Iterator[tuple[Any, str]]:
    if verdict.shares:
        yield log.info, "Rows are packed, without padding, and a prefix that they have in common is computed once."
    elif verdict.packs:
        yield (
            log.info,
            "Rows are packed, without padding. They share no prefix, which needs causal attention and no dropout.",
        )
    if verdict.plain:
        yield (
            log.warning,
            f"{verdict.plain} So each row goes alone through the model's own forward pass: exact, but slower.",
        )
    yield from ((log.info, note) for note in notes)
    if verdict.difference and verdict.difference > TOLERANCE and not verdict.fault:
        yield log.info, f"This model amplifies rounding: the cut changes its gradient by {verdict.difference:.1e}."
    yield from ((IMPORTANT.warning, _logged_wrongly(name)) for name in verdict.means)
    if verdict.unreached:
        yield (
            IMPORTANT.warning,
            (
                f"{len(verdict.unreached)} parameters are set to train, but got no gradient from the rows that were "
                f"tried: {listed(verdict.unreached)}. If no row needs them, freeze them with model.train_only."
            ),
        )


def _logged_wrongly(name: str) -> str:
    return f"{name!r} is logged wrongly: the loss function returns it as a mean. Return its sum over the batch."


def _refusal(fault: str) -> Refusal:
    return Refusal(f"The step would depend on how the batch is cut. {fault}")


def check_one_pass(plan: Plan, source: Source, ranks: int) -> None:
    """Refuse a `batch.micro` that leaves batch norm no way to see the whole step."""
    groups = source.most_rows // source.group
    rows = source.group * (groups if plan.traits.together == WHOLE_STEP else -(-groups // ranks))
    is_whole = plan.traits.batch_norm == "step" or plan.traits.together == WHOLE_STEP
    if is_whole and plan.micro and plan.micro < rows:
        raise Refusal(
            f"Batch norm takes its statistics from the whole global batch, which needs {rows} rows in one pass, but "
            f"batch.micro is {plan.micro}. Remove batch.micro, or set {CHOICES}."
        )


def _few_at_a_time(examples: Examples, count: int) -> Iterator[Examples]:
    """The last are filled up with the first."""
    groups = len(examples.terms)
    for start in range(0, groups, count):
        yield examples.take(np.arange(start, start + min(count, groups)) % groups)


def for_evaluating(
    task: Task, stepper: Stepper, source: Source, examples: Examples, function: Callable[[Any, Any], Any]
) -> Plan:
    """After a batch of eval or test rows has drawn random numbers. Draws that training has not proved go one by one."""
    plan, mesh = stepper.plan, stepper.mesh
    probe = Probe(task, stepper, source, plan.eval_traits)
    with probe.going(Way(packed=plan.packs)), probe.attempting("a survey"):
        probe.survey(loaded(source, next(_few_at_a_time(examples, _FEW))), function, alone=plan.rows_alone)
    traits = mesh.broadcast(probe.traits)
    is_proved = all(axis in ("step", "own") or plan.traits.axes.get(site) == axis for site, axis in traits.axes.items())
    if task.config.run.randomness == "by_pass":
        traits = traits.left_to_torch()
    elif traits == plan.eval_traits or not traits.is_keyable or not is_proved or plan.traits.together:
        log.info("The model draws random numbers for %s rows, so each has a pass to itself.", source.split)
        traits = traits.in_fixed_passes(source.group)
    return replace(plan, eval_traits=traits)


def check_eval_sums(task: Task, source: Source, stepper: Stepper) -> None:
    """For a loss that only evaluates."""
    probe = Probe(task, stepper, source, Traits(together=task.config.batch.together))
    with in_eval_mode(stepper.model), probe.going(Way(muted=True)):
        means = stepper.mesh.broadcast(diagnosis.means(probe, loaded(source, choose_groups(source, 4))))
    if "loss" in means:
        raise Refusal(MEAN)
    for name in means:
        IMPORTANT.warning(_logged_wrongly(name))
