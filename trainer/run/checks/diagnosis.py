"""Why the gradient of a user's task changes with the cut."""

import math

from samestep.trainer.run.checks.probe import Group, Probe

MEAN = "The loss is a mean, but has to be a sum: an example twice gives the same loss as once. Use reduction='sum'."
FOLD = "If the model needs consecutive rows together, set batch.group (or the task's `group`) to their number."
TOLERANCE = 1e-4  # relative. fp32 noise in a deep pretrained model mostly stays below this
_MOST_NOISE = 3e-3  # relative. A gradient that moves further has met a leak or a threshold
_NOISE_MARGIN = 3  # since a batch rounds differently in every layer, and not only in the inputs
_FLOOR = 2e-5  # absolute. Where the loss is near 0, rounding is a larger share of the gradient


def agree(norm: float, difference: float) -> bool:
    return difference <= max(TOLERANCE * norm, min(_FLOOR, norm / 100))


def is_rounding(probe: Probe, groups: list[Group], norm: float, difference: float) -> bool:
    """Some models amplify rounding past the tolerance, such as wav2vec2-base-960h to 4e-4."""
    if agree(norm, difference):
        return True
    most = _MOST_NOISE * norm
    with probe.attempting("changing the inputs"):
        return difference <= most and difference / _NOISE_MARGIN <= probe.rounding_noise(groups) <= most
    return False


def cause(probe: Probe, groups: list[Group]) -> str:
    def same(a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-7)

    for norm in probe.norms.values():
        norm.eval()
    if probe.norms and is_rounding(probe, groups, *probe.gradient_difference(groups)):
        name = next(iter(probe.norms))
        return (
            f"The cause is batch norm (the module {name!r}), which mixes rows. Set model.batch_norm=frozen to use its "
            "stored statistics and take the same step everywhere, or model.batch_norm=micro_batch to accept this."
        )
    first, *rest = sorted(groups, key=probe.elements, reverse=True)
    alone = probe.loss(first)
    if not same(probe.loss(*groups), probe.loss(*groups)):
        if all(_shrinks_like_a_mean(probe, first) for _ in range(2)):
            return MEAN
        return "The loss is random even in eval mode. Draw random numbers in the dataset, where they follow the row."
    if alone and same(alone, probe.loss(first, first)):
        return MEAN
    # Padding to one width leaves the rows independent, so their losses still add up.
    added = sum(probe.loss(first, group) - alone for group in rest)
    if probe.elements(first) > probe.elements(rest[-1]) and same(probe.loss(first, *rest), alone + added):
        return (
            "Padding leaks: a row's loss changes when it is padded. Mask the padding, or set batch.micro to one group."
        )
    return (
        f"The model or the loss mixes examples, as a fold across rows or in-batch negatives do. {FOLD} "
        "A loss over all rows of a step belongs in `step_loss`, or in a Loop needs `outputs=`. "
        "If the loss adds a penalty, multiply that by the batch's number of loss terms."
    )


def _shrinks_like_a_mean(probe: Probe, group: Group) -> bool:
    """For a random loss. A sum over eight copies is near that of eight passes, and a mean near an eighth of it."""
    apart = sum(probe.loss(group) for _ in range(8))
    return bool(apart) and 0.03 < probe.loss(*[group] * 8) / apart < 0.3
