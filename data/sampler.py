"""Which groups make up each step. The answer depends on neither the ranks nor the hardware."""

import math
from typing import Any, Protocol

import numpy as np
from torch.utils.data import DistributedSampler

from samestep.data.sizes import Examples, Ints


class Order(Protocol):
    def batch(self, index: int) -> tuple[int, Ints]:
        """The epoch and the groups of a global batch, counted from 0."""
        ...


class StepSampler(DistributedSampler[int]):
    """DistributedSampler's order over the groups, as a world of one sees it: whole and with no repeats.

    The ranks divide each step among themselves afterwards.
    """

    def __init__(self, groups: int, per_step: int, seed: int, shuffle: bool) -> None:
        indices: Any = range(groups)
        super().__init__(indices, num_replicas=1, rank=0, shuffle=shuffle, seed=seed)
        self.per_step = per_step
        self.steps_per_epoch = math.ceil(groups / per_step)
        self._order: Ints | None = None

    def batch(self, index: int) -> tuple[int, Ints]:
        epoch, position = divmod(index, self.steps_per_epoch)
        if self._order is None or epoch != self.epoch:
            self.set_epoch(epoch)
            self._order = np.fromiter(self, dtype=np.int64)
        return epoch, self._order[position * self.per_step : (position + 1) * self.per_step]


class LongestFirst:
    """One pass for eval and test, where order is free: like lengths pad least, and what will not fit
    shows at once."""

    def __init__(self, examples: Examples, per_batch: int) -> None:
        self._order, self._per_batch = examples.longest, per_batch

    def batch(self, index: int) -> tuple[int, Ints]:
        return 0, self._order[index * self._per_batch : (index + 1) * self._per_batch]
