"""Whether a difference between two cuts is rounding, and if it is not, what causes it."""

import itertools
import math
import statistics

from samestep.trainer.checks.probe import Comparison, Group, Probe, Row, Way

MEAN = "The loss is a mean, but has to be a sum: an example twice gives the same loss as once. Use reduction='sum'."
FOLD = "If the model needs consecutive rows together, set batch.group (or the task's `group`) to their number."
TOGETHER = "set batch.together=N: each pass then holds the same N rows on any machine."
PADDING = "A row's loss changes when it is padded, as under group norm or without a mask."
MIXING = (
    f"The model or the loss mixes examples, as in-batch negatives, mixup or experts with a capacity do. {FOLD} "
    "A loss over all rows of a step belongs in `step_loss`, or in a Loop needs `outputs=`. "
    "A mean over the batch's tokens or classes has to be a sum. If the loss adds a penalty, multiply that by the "
    "batch's number of loss terms. "
    f"If rows are meant to influence each other, {TOGETHER}"
)
_UNREPEATABLE = (
    "The same rows give another loss each time, although all generators are seeded. Draw from torch's, numpy's or "
    "`random`'s own generator, not from a new one, and keep state that the loss changes in a buffer of the model."
)
BUFFERS = (
    "A buffer changes by more than a mean over the rows, as a moving codebook or a queue does, so rows influence each "
    f"other through it. To train so, {TOGETHER}"
)
TOLERANCE = 1e-4  # relative. fp32 noise in a deep pretrained model mostly stays below this
_FAINT = 1e-5  # relative
_MOST_NOISE = 3e-3  # relative. A gradient that moves further has met a leak or a threshold
_NOISE_MARGIN = 3  # since a batch rounds differently in every layer, and not only in the inputs
_FLOOR = 2e-5  # absolute. Where the loss is near 0, rounding is a larger share of the gradient
_LOSS_TOLERANCE, _BUFFER_TOLERANCE = 2e-6, 1e-3  # relative


def agree(found: Comparison) -> bool:
    is_near = found.difference <= max(TOLERANCE * found.norm, min(_FLOOR, found.norm / 100))
    return is_near and not moves_buffers_apart(found) and (found.norm > 0 or found.losses <= TOLERANCE)


def moves_buffers_apart(found: Comparison) -> bool:
    return found.buffers > _BUFFER_TOLERANCE


def is_rounding(probe: Probe, groups: list[Group], found: Comparison) -> bool:
    """Some models amplify rounding past the tolerance, such as wav2vec2-base-960h to 4e-4."""
    if agree(found):
        return True
    most = _MOST_NOISE * found.norm
    if not 0 < found.difference <= most or moves_buffers_apart(found):
        return False
    # Rounding may tip a ReLU over, which moves the gradient and not the loss. With no fallback, doubt would refuse.
    if not probe.task.has_plain_path and found.losses <= _LOSS_TOLERANCE:
        return True
    with probe.attempting("changing the inputs"):
        is_repeatable = _same(probe.loss(*groups), probe.loss(*groups))
        return is_repeatable and found.difference / _NOISE_MARGIN <= probe.rounding_noise(groups) <= most
    return False


def draws_faintly_apart(probe: Probe, groups: list[Group], found: Comparison) -> bool:
    """Whether a difference that is small enough for rounding vanishes without dropout, and so is not rounding."""
    if not probe.traits.is_random_by_row or not _FAINT * found.norm < found.difference <= TOLERANCE * found.norm:
        return False
    with probe.going(Way(muted=True)), probe.attempting("muting the draws"):
        muted = probe.compare(groups)
        return muted.difference < _FAINT / 10 * muted.norm
    return False


def means(probe: Probe, groups: list[Group]) -> list[str]:
    """The names of the sums that are no sums: the rows twice over give about the same value as once."""
    with probe.attempting("doubling the rows"):
        once = probe.sums(*groups)
        if has_unkeyed_draws(probe):  # the copies draw other numbers, so it takes many to tell
            apart = [probe.sums(*_placed(groups, at)) for at in range(8)]
            whole = probe.sums(*groups * 8)
            return [name for name in whole if _is_nearer_their_mean(whole[name], [each[name] for each in apart])]
        twice, near = probe.sums(*groups * 2), 0.25 if probe.traits.together else 1e-3  # rows that mix move it too
        return [name for name, value in once.items() if value and math.isclose(value, twice[name], rel_tol=near)]
    return []


def _is_nearer_their_mean(whole: float, parts: list[float]) -> bool:
    """Whether `whole` is nearer the parts' mean than their sum, by more than chance explains."""
    off_sum, spread = abs(whole - sum(parts)), statistics.stdev(parts) * (2 * len(parts)) ** 0.5
    return off_sum > 3 * max(spread, abs(whole - statistics.fmean(parts)))


def has_unkeyed_draws(probe: Probe) -> bool:
    """Whether the last pass, which was muted, has drawn for its rows all the same."""
    unkeyed = (call for each in probe.draws for calls in each.calls.values() for call in calls if not call.by_element)
    is_left = any(unkeyed) or any(each.torch_left or each.rng_state for each in probe.draws)
    return is_left and not probe.traits.is_keyable


def cause(probe: Probe, groups: list[Group], found: Comparison) -> str:
    """Why the cut changes the step, judged by muted passes that leave nothing to chance."""
    first, *rest = sorted(groups, key=probe.elements, reverse=True)
    if not _same(probe.loss(*groups), probe.loss(*groups)):
        return _UNREPEATABLE
    if "loss" in means(probe, [first]) or "loss" in means(probe, groups[:3]):
        return MEAN
    if moves_buffers_apart(found) and agree(found._replace(buffers=0.0)):
        return BUFFERS
    # Padding to one width leaves the rows independent, so their losses still add up.
    alone = probe.loss(first)
    added = sum(probe.loss(first, group) - alone for group in rest)
    is_padded = bool(rest) and probe.elements(first) > probe.elements(rest[-1])
    if is_padded and _same(probe.loss(first, first), 2 * alone) and _same(probe.loss(first, *rest), alone + added):
        return PADDING
    return MIXING


def cause_among_copies(probe: Probe, group: Group) -> str | None:
    """Why two copies of a group do not have twice its loss. Neither padding nor a shortcut can explain that."""
    if "loss" in means(probe, [group]):
        return MEAN
    with probe.attempting("doubling the rows"):
        is_apart = not math.isclose(probe.loss(group, group), 2 * probe.loss(group), rel_tol=1e-3)
        return MIXING if is_apart and not has_unkeyed_draws(probe) and not probe.traits.batch_norm else None
    return None


def cause_despite_draws(probe: Probe, groups: list[Group]) -> str | None:
    """Why the cut changes the step, where draws cannot be muted.

    With them held fixed, each place of a pass has to add a loss of its own.
    """
    if "loss" in means(probe, groups):
        return MEAN
    first, second, *_ = sorted(groups, key=probe.elements, reverse=True)
    for trial in range(4):  # a permutation may happen to leave these places alone
        losses, states = [], set()
        for pair in itertools.product((first, second), repeat=2):
            losses.append(probe.loss(*_placed([first, *pair], trial)))
            states.add(tuple((each.torch_left, each.rng_state) for each in probe.draws))
        if len(states) == 1 and not _same(losses[0] + losses[3], losses[1] + losses[2]):
            return MIXING
    return None


def _placed(groups: list[Group], trial: int) -> list[Group]:
    """The groups at new places, so that they draw other numbers."""
    places = itertools.count(trial * 2**10)
    return [[Row(row.number, next(places), row.example) for row in group] for group in groups]


def _same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-7)
