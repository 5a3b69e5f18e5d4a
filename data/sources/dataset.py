"""The source of a map-style dataset. It is read whole, in the order of torch's DistributedSampler."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch.utils.data import DistributedSampler, Subset

from samestep.configs import Refusal
from samestep.data.seeds import Stream, keeping_streams, reseed
from samestep.data.sources.examples import Examples, Ints, Size
from samestep.data.sources.source import Cursor, Source


class DatasetSource(Source):
    def next(self, cursor: Cursor) -> tuple[Examples, Cursor]:
        epoch, start = cursor.get("epoch", 0), cursor.get("group", 0)
        if "steps" in cursor:  # all that release 0.1 stored
            epoch, taken = divmod(cursor["steps"], self.steps_per_epoch)
            start = taken * self.batch_size // self.group
        order, end = self._order(epoch), start + self.batch_size // self.group
        after = {"epoch": epoch, "group": end} if end < len(order) else {"epoch": epoch + 1, "group": 0}
        return replace(self.known.take(order[start:end]), epoch=epoch), after

    def _order(self, epoch: int) -> Ints:
        if not self.training:  # the order is free: like lengths pad least, and what will not fit shows at once
            return np.arange(len(self) // self.group) if self.is_coupled else self.known.by_memory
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
    def known(self) -> Examples:
        return Examples(np.arange(len(self)), self._sizes(), self.group)

    def _sizes(self) -> Ints:
        if self.size is None:
            return np.tile(np.array(Size(), dtype=np.int64), (len(self), 1))
        with keeping_streams():
            reseed(self.seed, Stream.SETUP)
            return np.array([self.size(self.dataset[row]) for row in range(len(self))], dtype=np.int64)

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
