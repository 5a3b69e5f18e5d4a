"""Some examples of a source, and what is known about them without loading them."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Size(NamedTuple):
    """One example's size."""

    length: int = 1  # tokens or frames; a micro-batch is padded to the longest
    terms: int = 1  # how many terms it adds to the loss
    target_length: int = 0  # a second length that is padded by itself, such as a decoder's


@dataclass(frozen=True)
class Examples:
    """Whole groups, as plain data that can go to a loader's worker."""

    rows: Ints  # the numbers by which the source knows them
    sizes: Ints  # rows x 3, in the order of Size's fields
    group: int = 1
    epochs: Ints | None = None  # of each row. None is the first
    contents: NDArray[Any] | None = None  # of each row, if its source cannot find it again by its number
    openings: NDArray[Any] | None = None  # of each row, bytes that begin alike where the rows' tokens do
    places: Ints | None = None  # of each row in its step, once it has one

    def take(self, groups: Ints | list[int]) -> "Examples":
        at = (np.asarray(groups, dtype=np.int64)[:, None] * self.group + np.arange(self.group)).reshape(-1)
        columns = self.epochs, self.contents, self.openings, self.places
        further = (None if values is None else values[at] for values in columns)
        return Examples(self.rows[at], self.sizes[at], self.group, *further)

    def first(self, count: int) -> "Examples":
        """So many rows, whatever their groups."""
        return replace(self, group=1).take(np.arange(min(count, len(self.rows))))

    def as_step(self) -> "Examples":
        """The same examples as one step, in which each row has its place."""
        return replace(self, places=np.arange(len(self.rows)))

    @property
    def placed(self) -> Ints:
        """The rows' places. Examples that belong to no step count as one."""
        return np.arange(len(self.rows)) if self.places is None else self.places

    def in_epoch(self, epoch: int) -> "Examples":
        return replace(self, epochs=np.full(len(self.rows), epoch))

    def with_epochs(self) -> Iterator[tuple[int, int]]:
        """Each row's number and epoch."""
        epochs = np.zeros_like(self.rows) if self.epochs is None else self.epochs
        return zip(self.rows.tolist(), epochs.tolist(), strict=True)

    @cached_property
    def lengths(self) -> Ints:
        """Rows x 2: both lengths of each row."""
        return self.sizes[:, [0, 2]]

    @cached_property
    def terms(self) -> Ints:
        """The number of loss terms in each group."""
        return np.asarray(self.sizes[:, 1].reshape(-1, self.group).sum(axis=1))

    @cached_property
    def shapes(self) -> Ints:
        """Groups x 2: the padded tokens of each group, on the input side and on the target side."""
        return np.asarray(self.lengths.reshape(-1, self.group, 2).max(axis=1) * self.group)

    @property
    def padded(self) -> int:
        """The tokens that they take as one micro-batch."""
        return len(self.shapes) * int(self.shapes.max(axis=0, initial=0).sum())

    @cached_property
    def by_memory(self) -> Ints:
        """The groups, from the one that needs most."""
        return np.lexsort([-self.terms, -self.shapes.sum(axis=1)])

    def longest(self, most: int, budget: float = float("inf")) -> "Examples":
        """The worst micro-batch of at most `most` groups and `budget` padded tokens. It has at least one group."""
        groups = self.by_memory[:most]
        widths = np.maximum.accumulate(self.shapes[groups], axis=0).sum(axis=1)
        return self.take(groups[: max(int((widths * np.arange(1, len(groups) + 1) <= budget).sum()), 1)])


def joined(runs: list[Examples]) -> Examples:
    """They have epochs, contents and openings if all of the runs do."""

    def column(name: str) -> Any:
        parts = [getattr(run, name) for run in runs]
        return None if any(part is None for part in parts) else np.concatenate(parts)

    return Examples(column("rows"), column("sizes"), runs[0].group, *map(column, ("epochs", "contents", "openings")))


def evenly_spaced(count: int, most: int) -> Ints:
    """At most so many places among `count`, from the first to the last."""
    return np.unique(np.linspace(0, count - 1, most).astype(np.int64))


def objects(values: list[Any]) -> NDArray[Any]:
    """An array of Python objects, as `Examples.contents` and `Examples.openings` are."""
    return np.fromiter(values, dtype=object, count=len(values))
