"""Which examples make up each step, and what is known about them without loading them.

Nothing here depends on the ranks or on the hardware.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from torch.utils.data import DistributedSampler, Subset

from samestep.configs import Refusal, Split
from samestep.data.seeds import Stream, keeping_streams, reseed
from samestep.wording import listed

Ints = NDArray[np.int64]
Cursor = dict[str, int]  # a position in the order of the examples. Checkpoints store it as JSON


class Size(NamedTuple):
    """One example's size."""

    length: int = 1  # tokens or frames; a micro-batch is padded to the longest
    terms: int = 1  # how many terms it adds to the loss
    target_length: int = 0  # a second length that is padded by itself, such as a decoder's


class Dataset(Protocol):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class GlobalBatch(NamedTuple):
    epoch: int
    groups: Ints


@dataclass(frozen=True)
class Notes:
    """What was found while a split's files were read."""

    fingerprint: str | None = None  # of all rows
    gaps: list[int] = field(default_factory=list)  # for each skipped row, how many examples came before it
    faults: list[str] = field(default_factory=list)  # of the first few skipped rows
    encodings: dict[str, str] = field(default_factory=dict)  # of the files that are not UTF-8
    counts: Counter[str] = field(default_factory=Counter)  # the sum of each example's `Encoded.counts`
    truncated: int = 0
    classes: Counter[str] = field(default_factory=Counter)  # rows by class
    input_hashes: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))


@dataclass(frozen=True)
class Source:
    """A map-style dataset, taken `batch_size` rows at a time."""

    dataset: Dataset
    split: Split
    batch_size: int
    group: int = 1
    size: Callable[[Any], Size] | None = None  # None if every example has the default Size
    length_unit: str = "tokens"
    shuffle: bool = True
    seed: int = 0

    def next(self, cursor: Cursor) -> tuple[GlobalBatch, Cursor]:
        """The global batch at `cursor`, and the cursor after it."""
        epoch, start = cursor["epoch"], cursor["group"]
        order, end = self._order(epoch), start + self.batch_size // self.group
        after = {"epoch": epoch, "group": end} if end < len(order) else {"epoch": epoch + 1, "group": 0}
        return GlobalBatch(epoch, order[start:end]), after

    def cursor_after(self, steps: int) -> Cursor:
        epoch, taken = divmod(steps, self.steps_per_epoch)
        return {"epoch": epoch, "group": taken * self.batch_size // self.group}

    def _order(self, epoch: int) -> Ints:
        if not self.training:  # the order is free: like lengths pad least, and what will not fit shows at once
            return self.longest
        if epoch not in self._orders:
            groups: Any = range(len(self) // self.group)
            sampler = DistributedSampler[int](groups, num_replicas=1, rank=0, shuffle=self.shuffle, seed=self.seed)
            sampler.set_epoch(epoch)
            self._orders.clear()
            self._orders[epoch] = np.fromiter(sampler, dtype=np.int64)
        return self._orders[epoch]

    @cached_property
    def _orders(self) -> dict[int, Ints]:
        return {}

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def training(self) -> bool:
        return self.split == "train"

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self) / self.batch_size)

    def load(self, row: int, epoch: int = 0) -> Any:
        # Seeded by group, not by rank: a random augmentation is the same under every cut,
        # and the rows of a group draw the same numbers.
        reseed(self.seed, Stream.EXAMPLE, epoch, row // self.group)
        try:
            return self.dataset[row]
        except Exception as error:
            error.add_note(f"While loading row {row} of the dataset.")
            raise

    @cached_property
    def sizes(self) -> Ints:
        """Rows x 3, in the order of Size's fields."""
        if self.size is None:
            return np.tile(np.array(Size(), dtype=np.int64), (len(self), 1))
        with keeping_streams():
            reseed(self.seed, Stream.SETUP)
            return np.array([self.size(self.dataset[row]) for row in range(len(self))], dtype=np.int64)

    @cached_property
    def unit(self) -> str:
        """What lengths and budgets count."""
        return "rows" if self.length_unit == "tokens" and self.lengths.max() <= 1 else self.length_unit

    @property
    def terms(self) -> Ints:
        return self.sizes[:, 1]

    @cached_property
    def lengths(self) -> Ints:
        """Rows x 2: both lengths of each row."""
        return self.sizes[:, [0, 2]]

    @cached_property
    def shapes(self) -> Ints:
        """Groups x 2: the padded tokens of each group, on the input side and on the target side."""
        longest: Ints = self.lengths.reshape(-1, self.group, 2).max(axis=1)
        return longest * self.group

    @cached_property
    def longest(self) -> Ints:
        """The groups, from the one that needs most memory."""
        return np.lexsort([-self.terms.reshape(-1, self.group).sum(axis=1), -self.shapes.sum(axis=1)])

    def longest_within(self, budget: int, most: int) -> Ints:
        """The worst micro-batch of at most `most` groups and `budget` padded tokens. It has at least one group."""
        groups = self.longest[:most]
        widths = np.maximum.accumulate(self.shapes[groups], axis=0).sum(axis=1)
        return groups[: max(int((widths * np.arange(1, len(groups) + 1) <= budget).sum()), 1)]

    def rows(self, groups: Ints) -> Ints:
        return (groups[:, None] * self.group + np.arange(self.group)).reshape(-1)

    def names(self, rows: Ints, most: int = 8) -> str:
        return listed(list(dict.fromkeys(self.where(int(row)) for row in sorted(rows))), most)

    def where(self, row: int) -> str:
        """A row as the user knows it."""
        return f"row {row}"

    @property
    def starts_row(self) -> Any:
        """For each example, whether it is the first of its row. One row of a table may be a whole video."""
        return np.ones(len(self), dtype=bool)

    @property
    def notes(self) -> Notes:
        return Notes()

    def take(self, rows: Ints) -> Self:
        return replace(self, dataset=Subset(self.dataset, rows.tolist()))  # type: ignore[arg-type]

    def first(self, most: int | None) -> Self:
        count = int((np.cumsum(self.starts_row) <= most).sum()) if most else len(self)
        return self.take(np.arange(count)) if count < len(self) else self

    def hold_out(self, amount: float) -> tuple[Self, Self]:
        """The rest, and a seeded share or, from 1 on, number of rows. Whole groups go, and whole videos."""
        count, rows = len(self), np.arange(len(self))
        units = np.cumsum((rows % self.group == 0) & self.starts_row) - 1
        order = np.random.RandomState(self.seed).permutation(units[-1] + 1)  # numpy never changes this generator
        wanted = amount if amount >= 1 else max(round(amount * count), 1)
        taken = int(np.searchsorted(np.cumsum(np.bincount(units)[order]), wanted)) + 1
        if taken >= len(order):
            raise Refusal(f"data.holdout is {amount:g}, which leaves none of the {count} rows to train on. Lower it.")
        held = np.isin(units, order[:taken])
        return self.take(rows[~held]), self.take(rows[held])
