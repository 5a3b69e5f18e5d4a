"""The source of a map-style dataset. It is read whole, in the order of torch's DistributedSampler."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import Subset

from samestep.configs import Refusal
from samestep.data.generators import Generator, Purpose, held_by, keeping, keeping_rng_state, reseed
from samestep.data.sources.examples import Examples, Ints, Size
from samestep.data.sources.source import Cursor, Source

_MOST_KNOWN, _SAMPLE = 1_000_000, 10_000  # rows. Those of a larger dataset are measured when their step is near


class DatasetSource(Source):
    @property
    def count(self) -> int:
        return len(self.dataset)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def _groups(self) -> int:
        return len(self) // self.group

    @property
    def _epoch_groups(self) -> int:
        return self._groups

    @property
    def is_sampled(self) -> bool:
        return len(self.known.rows) != len(self)

    def read(self, cursor: Cursor, groups: int) -> tuple[Examples, Cursor]:
        epoch, start = self._position(cursor)
        end = min(start + groups, self._epoch_groups)
        chosen = np.arange(start, end) if (order := self._order(epoch)) is None else order[start:end]
        examples = self._measured(chosen) if self.is_sampled else self.known.take(chosen)
        after = {"epoch": epoch, "group": end} if end < self._epoch_groups else {"epoch": epoch + 1, "group": 0}
        return examples.in_epoch(epoch), after

    def epochs_at(self, cursor: Cursor) -> float:
        epoch, start = self._position(cursor)
        return epoch + start / self._epoch_groups

    def steps_in(self, epochs: int) -> int | None:
        if self.tokens is None or self.is_sampled:
            return super().steps_in(epochs)
        counts, costs = self._step_counts, self.costs(self.known)
        while len(counts) < epochs:
            order, taken, steps = self._order(len(counts)), 0, 0
            spent = np.cumsum(np.append(0, costs if order is None else costs[order]))
            while taken < self._epoch_groups:
                taken = max(int(spent.searchsorted(spent[taken] + self.tokens, side="right")) - 1, taken + 1)
                steps += 1
            counts.append(steps)
        return sum(counts[:epochs])

    @cached_property
    def _step_counts(self) -> list[int]:
        """The number of steps in each of the first epochs."""
        return []

    def _position(self, cursor: Cursor) -> tuple[int, int]:
        """The epoch, and how many of its groups have been taken."""
        return cursor.get("epoch", 0), cursor.get("group", 0)

    def _order(self, epoch: int) -> Ints | None:
        """The order of an epoch's groups. None is the dataset's own."""
        if not self.training:  # the order is free: like lengths pad least, and what will not fit shows at once
            return None if self.is_coupled or self.is_sampled else self.known.by_memory
        if self.shuffle and epoch not in self._orders:
            self._orders.clear()
            generator = torch.Generator().manual_seed(self.seed + epoch)
            self._orders[epoch] = torch.randperm(self._groups, generator=generator).numpy()
        return self._orders.get(epoch)

    @cached_property
    def _orders(self) -> dict[int, Ints]:
        return {}

    def load_all(self, examples: Examples) -> list[Any]:
        return [self.load(row, epoch) for row, epoch in examples.with_epochs()]

    def load(self, row: int, epoch: int = 0) -> Any:
        # Seeded by group, not by rank: a random augmentation is the same under every cut,
        # and the rows of a group draw the same numbers.
        with keeping(self.generators):
            reseed(self.seed, Purpose.EXAMPLE, epoch, row // self.group, held=self.generators)
            return self._item(row)

    @cached_property
    def generators(self) -> list[Generator]:
        with keeping_rng_state(held_by(self.dataset)):
            self._item(0)  # a dataset may make its generator when it first needs it
        return held_by(self.dataset)

    def _item(self, row: int) -> Any:
        try:
            return self.dataset[row]
        except Exception as error:
            error.add_note(f"While loading row {row} of the dataset.")
            raise

    @cached_property
    def known(self) -> Examples:
        count = self._groups if len(self) <= _MOST_KNOWN else max(_SAMPLE // self.group, 1)
        return self._measured(np.linspace(0, self._groups - 1, count).round().astype(np.int64))

    def _measured(self, groups: Ints) -> Examples:
        rows = (groups[:, None] * self.group + np.arange(self.group)).reshape(-1)
        if self.size is None:
            return Examples(rows, np.tile(Size(), (len(rows), 1)), self.group)
        with keeping_rng_state(self.generators):
            reseed(self.seed, Purpose.SETUP, int(rows[0]), held=self.generators)
            sizes = [self.size(self.dataset[row]) for row in rows.tolist()]
        return Examples(rows, np.array(sizes, dtype=np.int64), self.group)

    @property
    def starts_row(self) -> Any:
        """For each example, whether it is the first of its row. One row of a table may be a whole video."""
        return np.ones(len(self), dtype=bool)

    def take(self, rows: Ints) -> Self:
        return replace(self, dataset=Subset(self.dataset, rows.tolist()))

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
