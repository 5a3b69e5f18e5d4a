"""What a model's draws are for, learnt from a pass over some rows and one over the same rows twice.

A size may equal the number of rows by chance. But the two passes are padded alike, so only the rows' dimension doubles.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from samestep.data.passes import Axis, Scope, Traits
from samestep.trainer.step.randomness.draws import Call, Draws


def needs_doubling(known: Traits, draws: Sequence[Draws]) -> bool:
    """Whether a second pass could show anything new. `draws` are those of one pass and of its `collate`."""
    return any(each.unforeseen or each.rng_state or each.calls.keys() - known.axes.keys() for each in draws)


def surveyed(known: Traits, once: Sequence[Draws], twice: Sequence[Draws] | None) -> Traits:
    """The traits with what these passes show. A model that takes only one row at a time has no second one."""
    axes, scopes = dict(known.axes), {known.generators}
    for small, large in itertools.zip_longest(once, twice or ()):
        for site in small.calls.keys() | (large.calls.keys() if large else ()):
            calls = small.calls.get(site, [])
            if large is None:
                axis: Axis = "pass" if any(call.shape for call in calls) else "step"
            else:
                axis = _axis(calls, large.calls.get(site, []))
            axes[site] = axis if axes.get(site, axis) == axis else "pass"
        scopes.add(_scope(small, large))
    return replace(known, axes=axes, generators="pass" if "pass" in scopes else "step" if "step" in scopes else None)


def _axis(small: list[Call], large: list[Call]) -> Axis:
    if len(small) != len(large):  # as in a loop over the rows
        return "pass"
    found = {_axis_of_call(*pair) for pair in zip(small, large, strict=True)}
    return found.pop() if len(found) == 1 else "pass"


def _axis_of_call(small: Call, large: Call) -> Axis:
    if small.shape == large.shape:
        return "step"
    if not small.by_element or len(small.shape) != len(large.shape):
        return "pass"
    axis, *others = (at for at, sizes in enumerate(zip(small.shape, large.shape, strict=True)) if len(set(sizes)) > 1)
    return axis if not others and large.shape[axis] == 2 * small.shape[axis] else "pass"


def _scope(small: Draws, large: Draws | None) -> Scope:
    """Both passes seed the generators alike. If they leave them alike too, what they drew had no rows."""
    if small.torch_left or (large and large.torch_left):
        return "pass"
    if small.rng_state != (large.rng_state if large else 0):
        return "pass"
    return "step" if small.rng_state else None
