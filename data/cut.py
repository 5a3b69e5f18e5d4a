"""Cutting one step into shares and micro-batches, so that the slowest rank is done soonest.

Where micro-batches are padded, the step is sorted by length and cut into runs of like length, weighing padding against
the fixed cost of one more pass. The runs are then dealt out, each piece to the rank with the least work.
The cut is a pure function of its arguments, so every rank computes the same one.
"""

import heapq
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from samestep.data.packed_cut import packed_cut
from samestep.data.passes import Traits
from samestep.data.sources.examples import Examples, Ints

Piece = tuple[int, int]  # start and end in the sorted step

_EDGES = 96  # places at which a run may end; more would save under 2% of padding
_ROUNDS = 6
_REFILLS = 8  # rows for each slot. A pass ends with slots that are empty, so it should be long
_FILLER: Ints = np.zeros(0, dtype=np.int64)


@dataclass(frozen=True)
class Limits:
    budget: int  # most padded tokens in a micro-batch; a single group may exceed it
    groups: int  # most groups in a micro-batch
    overhead: float  # the fixed cost of a micro-batch, in tokens
    lockstep: bool = False  # all ranks must make equally many passes
    apart: bool = False  # even the rows of a group go alone
    packs: bool = False  # a micro-batch's rows are laid end to end, so the budget counts no padding
    reuses_prefixes: bool = False  # and the tokens that they begin alike with are laid once
    unoptimised: bool = False  # passes take no shortcuts
    traits: Traits = Traits()
    speeds: tuple[float, ...] = ()  # of each rank, if they differ. A slower one gets less
    tiled: bool = False
    refills: bool = False  # the budget is for the rows that generate at a time, and more wait for their slots
    context_parallel: int = 1  # ranks over which a pass of long groups is split
    longest_whole: int = 0  # tokens of a group that is not split, if any are

    @property
    def cut_changes_nothing(self) -> bool:
        """Only then may anything but the rows and the memory decide the cut."""
        traits = self.traits
        is_alone = self.groups == 1 and traits.batch_norm != "step"
        return is_alone or (traits.is_cut_free and not traits.by_pass and not traits.batch_norm)

    @property
    def may_follow_speeds(self) -> bool:
        return self.cut_changes_nothing or bool(self.traits.together)

    def splits(self, examples: Examples) -> Any:
        """For each group, whether it has to be split."""
        return (examples.shapes.sum(axis=1) > self.longest_whole) & (self.context_parallel > 1)

    def speeds_of(self, ranks: int) -> Sequence[float]:
        return self.speeds if len(self.speeds) == ranks and self.may_follow_speeds else [1.0] * ranks


def cut(examples: Examples, ranks: int, limits: Limits) -> list[list[Ints]]:
    """Each rank's micro-batches, as the positions of their groups.

    Every rank gets at least one. An empty one stands for filler: a pass that must not count.
    """
    if not limits.traits.is_cut_free:
        shares = _fixed_cut(examples, ranks, limits)
        passes = max(*map(len, shares), 1) if limits.lockstep else 1
        return [share + [_FILLER] * (passes - len(share)) for share in shares]
    if limits.packs and len(examples.rows):
        shares = packed_cut(examples, limits.speeds_of(ranks), limits.budget, limits.groups, limits.reuses_prefixes)
    else:
        budget = limits.budget * (_REFILLS if limits.refills else 1)
        shares = _sorted_cut(examples.shapes, ranks, replace(limits, budget=budget))
    passes = max(map(len, shares)) if limits.lockstep else 1
    return [_at_least(share, passes) for share in shares]


def with_split(examples: Examples, ranks: int, limits: Limits) -> list[tuple[list[Ints], list[Ints]]]:
    """Each rank's own micro-batches, and those that it shares with the other ranks of its group.

    Ranks that have less to share get more of their own.
    """
    is_long, width = limits.splits(examples), limits.context_parallel
    if not is_long.any():
        return [(own, []) for own in cut(examples, ranks, limits)]
    long, short, tokens = np.flatnonzero(is_long), np.flatnonzero(~is_long), examples.shapes.sum(axis=1)
    of_groups = cut(examples.take(long), ranks // width, replace(limits, budget=limits.budget * width, speeds=()))
    shared = [[long[piece] for piece in of_groups[rank // width]] for rank in range(ranks)]
    if not len(short):
        return [([], pieces) for pieces in shared]
    if not limits.lockstep:
        shared = [[piece for piece in pieces if len(piece)] for pieces in shared]
        loads = np.array([sum(tokens[piece].sum() for piece in pieces) / width for pieces in shared])
        shares = tokens.sum() * np.divide(speeds := limits.speeds_of(ranks), sum(speeds))
        limits = replace(limits, speeds=tuple(np.maximum(shares - loads, 1).tolist()))
    own = [[short[piece] for piece in pieces] for pieces in cut(examples.take(short), ranks, limits)]
    return list(zip(own, shared, strict=True))


def _fixed_cut(examples: Examples, ranks: int, limits: Limits) -> list[list[Ints]]:
    """Passes of consecutive rows or, for batch norm over the whole step, one pass for each rank."""
    widths = examples.shapes.sum(axis=1)
    if together := limits.traits.together:
        runs = examples.placed[:: examples.group] // max(together, examples.group)
        pieces = np.split(np.arange(len(widths)), np.flatnonzero(np.diff(runs)) + 1)
    else:
        pieces = np.array_split(np.argsort(-widths, kind="stable"), ranks)
    costs = [(len(piece) * int(widths[piece].max()) + limits.overhead, piece) for piece in pieces if len(piece)]
    loads, shares = [(0.0, rank) for rank in range(ranks)], [list[Ints]() for _ in range(ranks)]
    for cost, piece in sorted(costs, key=lambda pair: -pair[0]):
        load, rank = loads[0]
        shares[rank].append(piece)
        heapq.heapreplace(loads, (load + cost / limits.speeds_of(ranks)[rank], rank))
    return shares


def _sorted_cut(shapes: Ints, ranks: int, limits: Limits) -> list[list[Ints]]:
    order = np.argsort(-shapes.sum(axis=1), kind="stable")
    ordered = shapes[order]
    shares = _balance(ordered, _runs(ordered, limits), ranks, limits)
    return [[order[start:end] for start, end in share] for share in shares]


def _runs(ordered: Ints, limits: Limits) -> list[Piece]:
    """The cheapest cut for a single rank, by dynamic programming over where a run ends."""
    totals = ordered.sum(axis=1)
    edges = np.arange(len(ordered) + 1)
    if len(ordered) > _EDGES:
        levels = np.geomspace(max(totals[0], 1), max(totals[-1], 1), _EDGES)
        edges = np.unique([0, *np.searchsorted(-totals, -levels), len(ordered)])
    tops = np.maximum.reduceat(ordered, edges[:-1], axis=0)
    best, previous = np.zeros(len(edges)), [0] * len(edges)
    for end in range(1, len(edges)):
        widths = np.maximum.accumulate(tops[end - 1 :: -1], axis=0)[::-1].sum(axis=1)
        counts = edges[end] - edges[:end]
        room = np.clip(limits.budget // np.maximum(widths, 1), 1, limits.groups)
        costs = best[:end] + counts * widths + np.ceil(counts / room) * limits.overhead
        previous[end] = int(costs.argmin())
        best[end] = costs[previous[end]]
    cuts = [len(edges) - 1]
    while cuts[-1]:
        cuts.append(previous[cuts[-1]])
    return list(itertools.pairwise(edges[cuts[::-1]].tolist()))


def _balance(ordered: Ints, runs: list[Piece], ranks: int, limits: Limits) -> list[list[Piece]]:
    """Search for the lowest level to which the ranks can be filled."""
    # A piece is no wider than what is left of its run.
    widths: list[int] = []
    for start, end in runs:
        widths += np.maximum.accumulate(ordered[start:end][::-1], axis=0)[::-1].sum(axis=1).tolist()
    high, best = _deal(widths, runs, ranks, limits, float("inf"))
    capacity = sum(limits.speeds_of(ranks))
    low = float(ordered.sum()) / capacity
    for attempt in range(_ROUNDS if ranks > 1 else 0):
        if high < 1.01 * low:
            break
        # The mean of the first deal is a far better guess than its slowest rank.
        mean = sum(limits.overhead + (end - start) * widths[start] for share in best for start, end in share)
        level = (low + high) / 2 if attempt else mean / capacity + limits.overhead
        slowest, shares = _deal(widths, runs, ranks, limits, level)
        if slowest < high:
            high, best = slowest, shares
        if slowest > level:
            low = level
    return best


def _deal(
    widths: list[int], runs: list[Piece], ranks: int, limits: Limits, level: float
) -> tuple[float, list[list[Piece]]]:
    """Hand out the runs, longest groups first, filling no rank past the time `level` if that can be helped."""
    loads, speeds = [(0.0, rank) for rank in range(ranks)], limits.speeds_of(ranks)
    shares: list[list[Piece]] = [[] for _ in range(ranks)]
    for start, end in runs:
        while start < end:
            load, rank = loads[0]
            width = widths[start] or 1
            load += limits.overhead / speeds[rank]
            room = min(end - start, limits.groups, limits.budget // width, (level - load) * speeds[rank] / width)
            count = int(room) if room > 1 else 1
            shares[rank].append((start, start + count))
            heapq.heapreplace(loads, (load + count * width / speeds[rank], rank))
            start += count
    return max(loads)[0], shares


def _at_least(share: list[Ints], passes: int) -> list[Ints]:
    """Halve the fullest micro-batch until there are enough, and add filler when none can be halved."""
    while len(share) < passes:
        at = max(range(len(share)), key=lambda at: len(share[at]), default=None)
        if at is None or len(share[at]) < 2:
            return share + [_FILLER] * (passes - len(share))
        share = [*share[:at], *np.split(share[at], [len(share[at]) // 2]), *share[at + 1 :]]
    return share
