"""The order of a stream's rows. It follows from the seed and the files alone.

The pieces of all files are shuffled, and opened a round at a time. A window takes an equal part of each open piece,
and its groups are shuffled again. Cursors of checkpoints name a window, so none of this may change.
"""

import bisect
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from samestep.data import cache, readers
from samestep.data.readers.pieces import Item, Pieces
from samestep.data.readers.row import Row
from samestep.data.sources.examples import Ints
from samestep.data.sources.source import Halt

WINDOW = 2**24  # bytes
_PIECE = 2**30  # more groups than a piece has


class Place(NamedTuple):
    """Within an epoch."""

    round: int = 0
    taken: tuple[int, ...] = ()  # the rows of each open piece that earlier windows had
    start: int = 0  # the groups of this window that come before


class Group(NamedTuple):
    row: int  # the number of its first row
    items: list[Any]  # fewer than a group's rows only at the end of a file


class _Window(NamedTuple):
    groups: list[Group]
    after: Place


@dataclass
class Windows:
    """Reading on from where the last call ended is cheapest."""

    files: list[Pieces]
    group: int
    seed: int
    shuffle: bool
    _stamps: list[Any] = field(init=False)
    _order: tuple[int, Ints] | None = field(default=None, init=False)
    _window: tuple[tuple[int, Place], _Window] | None = field(default=None, init=False)
    _open: list[Iterator[Item]] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self._stamps = [self._stamp(file) for file in self.files]

    @staticmethod
    def _stamp(file: Pieces) -> list[int]:
        return (cache.stamp(file.table.path) or [])[:2]

    @cached_property
    def _firsts(self) -> list[int]:
        """The number of each file's first piece, and that of all pieces."""
        counts = []
        for file in self.files:
            with readers.reading(file.table):
                counts.append(file.count)
        return [0, *itertools.accumulate(counts)]

    @cached_property
    def _lanes(self) -> int:
        return min(file.lanes for file in self.files) if self.shuffle else 1

    def read(self, epoch: int, place: Place, count: int) -> tuple[list[Group], Place | None]:
        """So many groups, or the rest of the epoch, and the place of the next one, if there is one."""
        groups: list[Group] = []
        while place.round * self._lanes < self._firsts[-1]:
            window = self._at(epoch, place._replace(start=0))
            more = window.groups[place.start : place.start + count - len(groups)]
            groups += more
            if place.start + len(more) < len(window.groups):
                return groups, place._replace(start=place.start + len(more))
            place = window.after
        return groups, None

    def each(self, epoch: int) -> Iterator[list[Group]]:
        place = Place()
        while place.round * self._lanes < self._firsts[-1]:
            groups, place = self._at(epoch, place)
            yield groups

    def done(self, epoch: int, place: Place) -> float:
        """The share of the epoch before `place`. A piece counts only once its last window has been read."""
        if place == Place():
            return 0
        window, before = self._at(epoch, place._replace(start=0)), sum(place.taken) // self.group
        is_last = window.after.round > place.round
        within = (before + place.start) / max(before + len(window.groups), 1) if is_last else 0
        return (place.round * self._lanes + within * len(self._pieces(epoch, place.round))) / self._firsts[-1]

    def _pieces(self, epoch: int, round: int) -> list[int]:
        if not self.shuffle:
            return [round]
        if self._order is None or self._order[0] != epoch:
            self._order = epoch, self._shuffled(self._firsts[-1], epoch)
        return list(self._order[1][round * self._lanes :][: self._lanes].tolist())

    def shuffled_from(self, row: int, count: int, epoch: int) -> Ints:
        """An order for `count` examples, the first of which comes from `row`."""
        return self._shuffled(count, epoch, *divmod(row, _PIECE), 0)

    def _shuffled(self, count: int, *position: int) -> Ints:
        seed = np.random.SeedSequence([self.seed, len(position), *position]).generate_state(4)
        return np.random.RandomState(seed).permutation(count)  # numpy never changes this generator

    def _at(self, epoch: int, place: Place) -> _Window:
        if self._window and self._window[0] == (epoch, place):
            return self._window[1]
        pieces = self._pieces(epoch, place.round)
        taken = list(place.taken) or [0] * len(pieces)
        if not (place.taken and self._window and (self._window[0][0], self._window[1].after) == (epoch, place)):
            self._open = [self._items(piece, skip) for piece, skip in zip(pieces, taken, strict=True)]
        self._window, groups, has_more = None, [], False
        for lane, piece in enumerate(pieces):
            self._check_unchanged(piece)
            room = WINDOW // len(pieces)
            while room > 0 and (items := list(itertools.islice(self._open[lane], self.group))):
                groups.append(Group(piece * _PIECE * self.group + taken[lane], [item for _, item in items]))
                taken[lane] += len(items)
                room -= sum(weight for weight, _ in items)
            has_more |= room <= 0
        if self.shuffle:
            groups = [groups[at] for at in self._shuffled(len(groups), epoch, place.round, sum(place.taken)).tolist()]
        after = Place(place.round, tuple(taken)) if has_more else Place(place.round + 1)
        self._window = (epoch, place), _Window(groups, after)
        return self._window[1]

    def _items(self, piece: int, skip: int) -> Iterator[Item]:
        at, own = self._find(piece)
        with readers.reading(self.files[at].table):
            yield from self.files[at].items(own, skip)

    def _check_unchanged(self, piece: int) -> None:
        at = self._find(piece)[0]
        if self._stamp(self.files[at]) != self._stamps[at]:
            raise Halt(f"{self.files[at].table.path} has changed during the run. Put it back as it was.")

    def _find(self, piece: int) -> tuple[int, int]:
        """Its file, and its number there."""
        at = bisect.bisect_right(self._firsts, piece) - 1
        return at, piece - self._firsts[at]

    def parse(self, row: int, item: Any) -> Row:
        return self.files[self._find(row // (_PIECE * self.group))[0]].parse(item)

    def where(self, row: int, item: Any = None) -> str:
        piece, nth = divmod(row, _PIECE * self.group)
        at, own = self._find(piece)
        return self.files[at].place(own, self.parse(row, item or next(self._items(piece, nth))[1]))
