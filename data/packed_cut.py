"""Cutting a step whose micro-batches are packed. Nothing is padded, so a row costs its tokens, less those it shares.

Rows that begin alike stay together as a bundle, as far as that leaves the ranks even. The bundles are dealt to the
ranks, largest first, and each rank's rows are dealt in the same way to as few passes as hold them.
"""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from samestep.data.packing import LEAST_SHARED, common_length
from samestep.data.sources.examples import Examples, Ints

_SHARED_COST = 1 / 8  # of a token. Each row that shares it still attends to it, and holds a copy of its key and value
_MOST_PADDED = 8  # budgets. The last states are padded again for pooling, which takes the memory of about one block

Rows = list[int]  # places in the order of the openings, ascending


class Costs:
    """The token costs of a step's groups, which it numbers in the order of their openings."""

    def __init__(self, examples: Examples, reuses_prefixes: bool) -> None:
        count = len(examples.terms)
        alone = examples.lengths.reshape(count, -1).sum(axis=1).astype(float)
        self.order, self._alike = np.arange(count), [0] * count  # how far each begins like the one before it
        if reuses_prefixes and examples.openings is not None and examples.group == 1:
            self.order = np.argsort(examples.openings, kind="stable")
            openings = [np.frombuffer(opening, np.uint8) for opening in examples.openings[self.order]]
            self._alike = [0, *(_worth_sharing(common_length(*pair)) for pair in itertools.pairwise(openings))]
            # A row with a second length is a pair of texts, which both begin with its opening.
            twice = [_worth_sharing(len(opening)) for opening in examples.openings] * (examples.lengths[:, 1] > 0)
            alone -= twice * (1 - _SHARED_COST)
        self._alone: list[float] = alone[self.order].tolist()
        self._widths: list[int] = examples.shapes.sum(axis=1)[self.order].tolist()

    def _saved(self, before: int, row: int) -> float:
        return min(self._alike[before + 1 : row + 1]) * (1 - _SHARED_COST)

    def of(self, rows: Rows) -> float:
        """The cost of these groups in one pass."""
        return sum(self._alone[row] for row in rows) - sum(itertools.starmap(self._saved, itertools.pairwise(rows)))

    def fit(self, rows: Rows, budget: int, groups: int) -> bool:
        padded = len(rows) * max(self._widths[row] for row in rows)
        return len(rows) == 1 or (len(rows) <= groups and self.of(rows) <= budget and padded <= _MOST_PADDED * budget)

    def common(self, rows: Rows) -> float:
        """What every pass over some of them pays once."""
        return self._saved(rows[0], rows[-1]) if len(rows) > 1 else 0

    def deal(self, rows: Rows, speeds: Sequence[float], most_rows: float = math.inf) -> list[Rows]:
        """Deal the groups to heaps, whose costs go with these speeds. Some may be empty."""
        common, count = self.common(rows), len(speeds)
        bundles = self._bundles(rows, common, (self.of(rows) - common) * min(speeds) / sum(speeds), most_rows)
        loads, heaps = [(0.0, 0, at) for at in range(count)], [list[int]() for _ in range(count)]
        for cost, bundle in sorted(bundles, key=lambda bundle: -bundle[0]):
            load, _, at = heapq.heappop(loads)
            heaps[at] += bundle
            load += cost / speeds[at]
            heapq.heappush(loads, (load if len(heaps[at]) < most_rows else math.inf, len(heaps[at]), at))
        return list(map(sorted, heaps))

    def _bundles(self, rows: Rows, common: float, room: float, most_rows: float) -> Iterator[tuple[float, Rows]]:
        cost, bundle = self._alone[rows[0]] - common, rows[:1]
        for before, row in itertools.pairwise(rows):
            added = self._alone[row] - (saved := self._saved(before, row))
            # Parting them costs their prefix once more, and keeping them together costs what the heap is over.
            if saved > common and cost + added - room < min(saved - common, added / 2) and len(bundle) < most_rows:
                cost, bundle = cost + added, [*bundle, row]
            else:
                yield cost, bundle
                cost, bundle = self._alone[row] - common, [row]
        yield cost, bundle


def _worth_sharing(tokens: int) -> int:
    return tokens if tokens >= LEAST_SHARED else 0


def packed_tokens(examples: Examples, reuses_prefixes: bool) -> int:
    """What they take of the budget as one micro-batch."""
    return math.ceil(Costs(examples, reuses_prefixes).of(list(range(len(examples.terms)))))


def usual_prefix(examples: Examples) -> float:
    """The tokens that a group saves, on average, by sharing a pass with all the others."""
    costs, rows = Costs(examples, reuses_prefixes=True), list(range(len(examples.terms)))
    return (sum(costs.of([row]) for row in rows) - costs.of(rows)) / len(rows)


def packed_cut(
    examples: Examples, speeds: Sequence[float], budget: int, groups: int, reuses_prefixes: bool
) -> list[list[Ints]]:
    """Each rank's micro-batches, of at most `budget` tokens and `groups` groups. A rank may have none."""
    costs = Costs(examples, reuses_prefixes)
    by_rank = costs.deal(list(range(len(costs.order))), speeds)
    return [[costs.order[rows] for rows in _passes(costs, own, budget, groups)] for own in by_rank]


def _passes(costs: Costs, rows: Rows, budget: int, groups: int) -> list[Rows]:
    if not rows or costs.fit(rows, budget, groups):
        return [rows] if rows else []
    count = max(math.ceil(costs.of(rows) / max(budget, 1)), math.ceil(len(rows) / groups))
    while count < len(rows):
        heaps = [heap for heap in costs.deal(rows, [1.0] * count, groups) if heap]
        if all(costs.fit(heap, budget, groups) for heap in heaps):
            return sorted(heaps, key=costs.of, reverse=True)
        count += 1 + count // 16
    return [[row] for row in rows]
