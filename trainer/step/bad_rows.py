"""Rows whose loss is not finite by itself. They are bad rows, and need not cost their whole step."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from samestep.data.loader import Loader, Share
from samestep.data.sources.examples import Ints
from samestep.trainer.step.coupled import Coupled
from samestep.trainer.step.loss import Loss, flattened, named_sums
from samestep.trainer.step.passes import running
from samestep.trainer.step.stepper import Stepper

_CONTROLS = 4  # groups


def bad_groups(stepper: Stepper, loader: Loader, share: Share, loss: Loss) -> Ints:
    """Their positions in a step whose loss was not finite. There are none if the model is to blame."""
    bad, known = _not_finite(stepper, loader, share, loss), loader.source.known
    if 2 * len(bad) <= len(share.examples.terms):
        return bad
    # Weights that have diverged spoil other rows too.
    others = np.flatnonzero(~np.isin(known.rows[:: known.group], share.examples.rows))
    others = others[:: len(others) // _CONTROLS + 1]
    controls = replace(share, examples=known.take(others).as_step())
    return bad if len(others) and 2 * len(_not_finite(stepper, loader, controls, loss)) <= len(others) else bad[:0]


def _not_finite(stepper: Stepper, loader: Loader, share: Share, loss: Loss) -> Ints:
    """Each group takes a pass by itself, with the random numbers that it had."""
    source, examples = loader.source, share.examples
    limits = replace(stepper.plan, traits=stepper.plan.traits.with_together(source.group)).limits(source, stepper.mesh)
    # A loss that squeezes its outputs fails on a single row. So each comes twice, if there is room for that.
    usual = stepper.plan.limits(source, stepper.mesh)
    copies = 2 if source.group == 1 and usual.groups > 1 and 2 * examples.longest(1).padded <= usual.budget else 1
    share = replace(share, examples=examples.take(np.arange(len(examples.terms)).repeat(copies)))

    def alone(model: Any, batch: Any) -> Any:
        if not isinstance(loss, Coupled):
            return loss(model, batch)
        sums, outputs = loss.forward(model, batch, len(running().micro.rows))
        floats = [part for part in flattened(outputs)[0] if part.is_floating_point()]
        return named_sums(sums)["loss"] + sum(part.clamp(min=-1).sum() for part in floats)  # -inf may be a mask

    own: list[int] = []
    for micro in loader.filled(share, replace(limits, groups=copies)).passes:
        sums = stepper.trial_pass(source, micro, alone)
        if not micro.filler and not math.isfinite(sums["loss"]):
            own.append(int(micro.places[0]) // source.group)
    bad = [group for of_rank in stepper.mesh.gather(own) for group in of_rank]
    return np.flatnonzero(np.isin(examples.placed[:: source.group] // source.group, bad))
