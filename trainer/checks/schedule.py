"""When the model is examined: before step 1, and again whenever a step does something unforeseen."""

import dataclasses
import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version
from typing import Any

import numpy as np
from torch import nn

from samestep.compat.attributes import replaced
from samestep.configs import Refusal
from samestep.configs.schema import PASS, settings_with
from samestep.data import cache
from samestep.data.passes import Traits
from samestep.data.sources.examples import Examples
from samestep.data.sources.source import Source
from samestep.trainer.checks import diagnosis
from samestep.trainer.checks.diagnosis import MEAN
from samestep.trainer.checks.examination import CheckResult, choose_groups, examine, few_at_a_time, of_a_full_pass
from samestep.trainer.checks.probe import Probe, Way, find_generators
from samestep.trainer.checks.remedies import check_adapters, cut_refusal, named_mean, notes_on, remedied
from samestep.trainer.checks.splitting import check_split
from samestep.trainer.models.families import with_layerdrop
from samestep.trainer.step.buffers import Buffers
from samestep.trainer.step.mesh import T
from samestep.trainer.step.module_state import checksums, in_eval_mode
from samestep.trainer.step.out_of_memory import OutOfMemory, is_out_of_memory
from samestep.trainer.step.plan import Depth, Plan
from samestep.trainer.step.precision import autocast
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task
from samestep.wording import IMPORTANT, listed

log = logging.getLogger(__name__)

_FIRST_SPOT, _SPOT_EVERY = 8, 500  # steps. Between them, every power of two has a spot check too
_SPOT_TOLERANCE = {"fp32": 1e-4, "tf32": 3e-3, "fp16": 3e-3, "bf16": 2e-2}  # relative
_FULL = 8  # groups. A pass of more may fill a capacity that the examination's did not


class Checks:
    """What the checks have found out about one model. All ranks call the same methods together."""

    def __init__(self, task: Task, stepper: Stepper) -> None:
        self._task, self._stepper = task, stepper
        self.result = CheckResult()
        self.learnt: dict[str, Any] | None = None  # in mid-run. A resume needs it to draw the same numbers
        self._unreached: set[str] | None = None
        self._said: set[str] = set()

    def first(self, source: Source, count: int | None = None, learnt: dict[str, Any] | None = None) -> Plan:
        """Try the model, unless it has been tried with these very weights. `count` is the number of groups to try."""
        task, stepper, mesh = self._task, self._stepper, self._stepper.mesh
        groups = self._chosen = choose_groups(source, count or (3 if task.has_plain_path else 4))
        self._refuse_max_norm(source)
        find_generators(task, stepper)
        earlier, key = CheckResult.of(learnt) if learnt else None, None if learnt else self._key(source, groups)
        if known := mesh.broadcast(key and cache.recall(key)):
            return self._accept(CheckResult.of(known), source)
        traits = replace(earlier.traits if earlier else Traits(), together=task.config.batch.together)
        result = self._examined(source, traits, 1, groups)
        result, self.learnt = result.after(earlier) if earlier else result, learnt
        if mesh.leads and key and stepper.plan.depth == Depth.GRADIENTS:
            cache.remember(key, lambda: dataclasses.asdict(result))
        limits = remedied(stepper.plan, result, task, source, mesh)[0].limits(source, mesh)
        is_open = source.training and self._may_mix(limits.apart) and not result.unkeyed and limits.traits.is_cut_free
        if is_open and len((full := source.worst.longest(limits.groups, limits.budget)).terms) > _FULL:
            probe = Probe(task, stepper, source, result.traits)
            own = if_it_fits(stepper, Depth.GRADIENTS, lambda: of_a_full_pass(probe, full))
            for found in filter(None, mesh.gather(own)):
                result = replace(result, fault=found.fault, alone=found.alone)
        return self._accept(result, source)

    def _may_mix(self, rows_alone: bool) -> bool:
        """Whether the loss may come to mix rows in a way that a few rows before step 1 do not show."""
        return not (rows_alone or (self._task.has_plain_path and self._task.capabilities.is_self_contained))

    def another(self, source: Source, step: int) -> Plan:
        """The plan that a further loss function allows too."""
        return self._examine_again(Probe(self._task, self._stepper, source, self.result.traits, step), self._chosen)

    def warn_of_unreached(self) -> None:
        """Name the parameters that no loss has reached, once."""
        if unreached := sorted(self._unreached or ()):
            IMPORTANT.warning(
                f"{len(unreached)} parameters are set to train, but got no gradient from the rows that were "
                f"tried: {listed(unreached)}. If no row needs them, freeze them with model.train_only."
            )
        self._unreached = set()

    def again(self, source: Source, examples: Examples, step: int) -> Plan | None:
        """A new plan, after a step has done something unforeseen. None if no few of its rows show what."""
        task, stepper, mesh = self._task, self._stepper, self._stepper.mesh
        find_generators(task, stepper)
        probe, is_alone = Probe(task, stepper, source, self.result.traits, step), stepper.plan.rows_alone
        with probe.steady(), probe.going(Way(packed=self.result.packs)):
            parts = few_at_a_time(examples, 1 if is_alone else 3)
            telling = (few for few in parts if mesh.broadcast(probe.survey(probe.loaded(few), alone=is_alone)))
            found = next(telling, None)
        if found is None:
            return None
        log.info("Step %d does something that the checks have not seen, so they run again.", step)
        return self._examine_again(probe, found)

    def spot(self, source: Source, step: int) -> Plan | None:
        """Check before some steps that the losses of two rows still add up. A plan only if there is a new one.

        A loss may mix rows on the toss of a coin, as mixup often does, or only from some epoch on.
        """
        task, stepper, traits = self._task, self._stepper, self._stepper.plan.traits
        drawers = {site.partition(": ")[0] for site, axis in traits.axes.items() if axis == "step"}
        tosses = traits.generators == "step" or bool(drawers and drawers - with_layerdrop(stepper.model))
        is_due = tosses or step % _SPOT_EVERY == 0 or (step >= _FIRST_SPOT and step.bit_count() == 1)
        is_settled = traits.together or self.result.unkeyed or self.result.fault
        if is_settled or not is_due or not self._may_mix(stepper.plan.rows_alone):
            return None
        probe, chosen = Probe(task, stepper, source, self.result.traits, step), self._chosen
        buffers = Buffers(stepper.all_slots(traits))

        def differs() -> bool:
            with autocast(stepper.mesh.device, stepper.plan.precision), probe.attempting("a spot check"):
                first, second = probe.loaded(chosen.take([0, -1]))
                both, apart = probe.loss(first, second), [probe.loss(each, each) / 2 for each in (first, second)]
                return abs(both - sum(apart)) > _SPOT_TOLERANCE[stepper.plan.precision] * sum(map(abs, apart))
            return False

        is_apart = if_it_fits(stepper, Depth.LOSSES, differs)
        buffers.restore()
        return self._examine_again(probe, chosen) if stepper.mesh.broadcast(is_apart) else None

    def _examined(self, source: Source, traits: Traits, step: int, examples: Examples) -> CheckResult:
        """Rank 0's result."""
        stepper = self._stepper
        result = within_memory(stepper, lambda: examine(Probe(self._task, stepper, source, traits, step), examples))
        result, depth = stepper.mesh.broadcast((result, stepper.plan.depth))
        stepper.plan = replace(stepper.plan, depth=depth)
        if depth == Depth.LOSSES and self._task.capabilities.pack:
            log.info("There is not enough memory to compare gradients in fp32, so rows are not packed.")
        return result

    def _examine_again(self, probe: Probe, examples: Examples) -> Plan:
        mesh = self._stepper.mesh
        result = self._examined(probe.source, mesh.broadcast(probe.traits), probe.step, examples)
        self._unreached = (self._unreached or set()) & {*result.unreached}
        result = replace(result.after(self.result), unreached=[])
        plan, self.learnt = self._accept(result, probe.source), dataclasses.asdict(result)
        return plan

    def _accept(self, result: CheckResult, source: Source) -> Plan:
        plan, note = remedied(self._stepper.plan, result, self._task, source, self._stepper.mesh)
        if self._task.config.model.lora.rank and not self._task.restored_from:
            check_adapters(self._stepper.model, result.unreached, self._stepper.strategy.trained)
        check_split(self._task, self._stepper, plan, source, self._chosen)
        self.result = result
        if self._unreached is None:
            self._unreached = set(result.unreached)
        for text in [*notes_on(result), note]:
            if text and text not in self._said:
                self._said.add(text)
                log.info(text)
        return plan

    def _refuse_max_norm(self, source: Source) -> None:
        for module, name in self._stepper.drawers.names.items():
            has_max_norm = isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None
            if has_max_norm and source.training and (self._stepper.mesh.ranks > 1 or self._stepper.strategy.lockstep):
                raise cut_refusal(
                    f"The embedding {name!r} has a max_norm, so each rank would rescale only the rows that it looks "
                    "up. Remove that, and rescale the weight after each update, as with `weight.renorm_(2, 0, limit)`."
                )

    def _key(self, source: Source, groups: Examples) -> list[Any] | None:
        task, mesh, config = self._task, self._stepper.mesh, self._task.config
        if not task.model_key():
            return None
        own = list(checksums({name: p.detach() for name, p in self._stepper.model.named_parameters()}).values())
        weights = mesh.gather(own)[: self._stepper.plan.shards(mesh)]
        # Rows of one length show nothing about padding, and even ones nothing about odd ones.
        shapes = groups.shapes // source.group
        padded = {(int(side), int(shapes[row, side] % 2)) for row, side in np.argwhere(shapes < shapes.max(axis=0))}
        ways = self._stepper.plan.recompute, self._stepper.plan.tiles, self._stepper.plan.context_parallel > 1
        settings = settings_with(PASS, config), source.split, source.group, len(shapes), ways
        libraries = [version(name) for name in ("samestep", "torch", "transformers")]
        questions = [field.name for kind in (CheckResult, Traits) for field in dataclasses.fields(kind)]
        return [task.model_key(), weights, settings, mesh.device_type, libraries, questions, sorted(padded)]


def within_memory(stepper: Stepper, check: Callable[[], T]) -> T:
    """`check()`, at the greatest depth that fits. It may talk to other ranks only if they are in lockstep.

    Those cannot go on after one has failed, since it has left out collectives. They start again.
    """
    while True:
        try:
            return check()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        plan, cause = stepper.plan, f"Rank {stepper.mesh.rank} ran out of memory in the checks."
        shallower = replace(plan, depth=Depth(plan.depth - 1)) if plan.depth else None
        if not shallower or stepper.strategy.lockstep:
            raise OutOfMemory(cause, shallower, in_place=False)
        stepper.plan = shallower


def if_it_fits(stepper: Stepper, least: Depth, check: Callable[[], T]) -> T | None:
    """The same for a check that has no shallower form. None where memory allows less than the depth `least`."""
    with replaced(stepper, "plan", stepper.plan):
        return within_memory(stepper, lambda: check() if stepper.plan.depth >= least else None)


def for_evaluating(
    task: Task, stepper: Stepper, source: Source, examples: Examples, function: Callable[[Any, Any], Any]
) -> Plan:
    """The plan after a batch of eval or test rows has drawn random numbers.

    Draws that training has not proved go one by one.
    """
    plan, mesh = stepper.plan, stepper.mesh
    probe = Probe(task, stepper, source, plan.eval_traits)
    with probe.going(Way(packed=plan.packs and source.may_pack)), probe.attempting("a survey"):
        probe.survey(probe.loaded(next(few_at_a_time(examples))), function, alone=plan.rows_alone)
    traits = mesh.broadcast(probe.traits)
    is_proved = all(axis == "step" or plan.traits.axes.get(site) == axis for site, axis in traits.axes.items())
    if task.config.run.randomness == "by_pass":
        traits = traits.left_to_torch()
    elif traits == plan.eval_traits or not traits.is_keyable or not is_proved or plan.traits.together:
        log.info("The model draws random numbers for %s rows, so each has a pass to itself.", source.split)
        traits = traits.in_fixed_passes(source.group)
    return replace(plan, eval_traits=traits)


def check_eval_sums(task: Task, source: Source, stepper: Stepper) -> None:
    """Refuse a loss that only evaluates, if it returns a mean."""
    probe = Probe(task, stepper, source, Traits(together=task.config.batch.together))
    with in_eval_mode(stepper.model), probe.going(Way(muted=True)):
        means = stepper.mesh.broadcast(diagnosis.means(probe, probe.loaded(choose_groups(source, 4))))
    if "loss" in means:
        raise Refusal(MEAN)
    if means:
        raise named_mean(means[0])
