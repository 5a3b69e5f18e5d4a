"""Where the lines and the ticks of a chart go. page.html draws them."""

import math
from statistics import fmean
from typing import Any

from samestep.wording import show_bytes

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555"]  # safe for the colour-blind

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 386, 10, 176
_POINTS = 300  # on a line, so that the page stays small however long the run


def chart(key: str, runs: list[tuple[str, dict[int, float], list[int]]]) -> dict[str, Any]:
    """`runs` has each one's colour, its values by step, and the steps at which it restarted."""
    thinned = [_thinned(sorted(values.items())) for _, values, _ in runs]
    values = [value for points in thinned for _, value in points]
    last = max(1, *(max([*values, *restarts], default=0) for _, values, restarts in runs))
    unit = 1024 ** int(math.log(max(*values, 1), 1024)) if key.endswith("bytes") else 1
    from_zero = key.endswith(("bytes", "per_s", "lr"))
    ticks = [tick * unit for tick in _ticks(0 if from_zero else min(values) / unit, max(values) / unit)]

    def x(step: float) -> float:
        return round(_LEFT + step / last * (_RIGHT - _LEFT), 1)

    def y(value: float) -> float:
        return round(_BOTTOM - (value - ticks[0]) / (ticks[-1] - ticks[0]) * (_BOTTOM - _TOP), 1)

    lines = [
        {"colour": colour, "points": [(x(step), y(value)) for step, value in points], "restarts": [*map(x, restarts)]}
        for (colour, _, restarts), points in zip(runs, thinned, strict=True)
    ]
    steps = [(x(step), f"{step:,.0f}") for step in _ticks(0, last) if step <= last and step % 1 == 0]
    levels = [(y(tick), show_bytes(tick) if unit > 1 else f"{tick:.5g}") for tick in ticks]
    return {"title": key, "lines": lines, "x_ticks": steps, "y_ticks": levels}


def _thinned(points: list[tuple[int, float]]) -> list[tuple[float, float]]:
    size = math.ceil(len(points) / _POINTS) or 1
    parts = (points[at : at + size] for at in range(0, len(points), size))
    return [(part[-1][0], fmean(value for _, value in part)) for part in parts]


def _ticks(low: float, high: float) -> list[float]:
    """Round values that enclose the range."""
    if high - low <= 1e-6 * abs(high):
        low, high = low - (margin := abs(high) / 10 or 1), high + margin
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= (high - low) / 5)
    return [at * gap for at in range(math.floor(low / gap), math.ceil(high / gap) + 1)]
