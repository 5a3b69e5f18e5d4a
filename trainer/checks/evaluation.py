"""The checks of passes that only evaluate or predict."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from samestep.configs import Refusal
from samestep.data.passes import Traits
from samestep.data.sources.examples import Examples
from samestep.data.sources.source import Source
from samestep.trainer.checks import diagnosis
from samestep.trainer.checks.diagnosis import MEAN
from samestep.trainer.checks.examination import choose_groups, few_at_a_time
from samestep.trainer.checks.probe import Probe, Way
from samestep.trainer.checks.remedies import named_mean
from samestep.trainer.step.module_state import in_eval_mode
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task

log = logging.getLogger(__name__)


def for_evaluating(
    task: Task, stepper: Stepper, source: Source, examples: Examples, function: Callable[[Any, Any], Any]
) -> Plan:
    """After a batch of eval or test rows has drawn random numbers. Draws that training has not proved go one by one."""
    plan, mesh = stepper.plan, stepper.mesh
    probe = Probe(task, stepper, source, plan.eval_traits)
    with probe.going(Way(packed=plan.packs)), probe.attempting("a survey"):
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
    """For a loss that only evaluates."""
    probe = Probe(task, stepper, source, Traits(together=task.config.batch.together))
    with in_eval_mode(stepper.model), probe.going(Way(muted=True)):
        means = stepper.mesh.broadcast(diagnosis.means(probe, probe.loaded(choose_groups(source, 4))))
    if "loss" in means:
        raise Refusal(MEAN)
    if means:
        raise named_mean(means[0])
