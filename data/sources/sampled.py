"""The source of a map-style dataset whose order is that of a user's sampler."""

import copy
import hashlib
import operator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from samestep.configs import Refusal
from samestep.data.generators import Purpose, keeping_rng_state, reseed
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.examples import Examples, Ints
from samestep.data.sources.source import Cursor

_REPEAT = 2**32  # times a row's earlier draws, added to its epoch. So each copy is augmented in its own way


@dataclass(frozen=True)
class SampledSource(DatasetSource):
    """Every rank iterates its own copy of the sampler, once for each epoch, as a DataLoader would.

    The global generators are seeded for each epoch. One that the sampler holds goes on from epoch to epoch, so a resume
    draws the earlier epochs again.
    """

    sampler: Any = None

    def __post_init__(self) -> None:
        if not (hasattr(self.sampler, "__iter__") and hasattr(self.sampler, "__len__") and len(self.sampler)):
            raise Refusal("A sampler needs __iter__ and a __len__ above 0, as torch's samplers have.")
        if getattr(self.sampler, "num_replicas", 1) > 1:
            raise Refusal("The sampler divides the rows among ranks, which the Loop does itself. Set num_replicas=1.")
        if self.group > 1:
            raise Refusal("A sampler draws single rows, so it cannot go with a group above 1. Make each group one row.")

    @property
    def count(self) -> int:
        return len(self.sampler)

    @property
    def _epoch_groups(self) -> int:
        return self.count

    def read(self, cursor: Cursor, groups: int) -> tuple[Examples, Cursor]:
        examples, after = super().read(cursor, groups)
        epoch, start = self._position(cursor)
        repeats = self._drawn(epoch)[1][start : start + len(examples.rows)]
        return replace(examples, epochs=epoch + _REPEAT * repeats), after

    @cached_property
    def order_checksum(self) -> str:
        return hashlib.sha256(self._order(0).tobytes()).hexdigest()

    def _order(self, epoch: int) -> Ints:
        return self._drawn(epoch)[0]

    def _drawn(self, epoch: int) -> tuple[Ints, Ints]:
        """An epoch's rows, and how often each has come before in that epoch."""
        state = self._state
        if state.get("epoch", epoch + 1) > epoch:
            state.update(epoch=-1, sampler=copy.deepcopy(self.sampler, {id(self.dataset): self.dataset}))
        while state["epoch"] < epoch:
            state["epoch"] += 1
            rows = self._draw(state["sampler"], state["epoch"])
            order, repeats = rows.argsort(kind="stable"), np.empty_like(rows)
            repeats[order] = np.arange(len(rows)) - rows[order].searchsorted(rows[order])
            state["drawn"] = rows, repeats
        return state["drawn"]  # type: ignore[no-any-return]

    @cached_property
    def _state(self) -> dict[str, Any]:
        return {}

    def _draw(self, sampler: Any, epoch: int) -> Ints:
        with keeping_rng_state():
            reseed(self.seed, Purpose.ORDER, epoch)
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
            try:
                rows = np.array(list(map(operator.index, sampler)), dtype=np.int64)
            except TypeError:
                raise Refusal(
                    "A sampler has to yield the numbers of single rows. The Loop makes the batches."
                ) from None
        if len(rows) != self.count or not 0 <= rows.min() <= rows.max() < len(self.dataset):
            raise Refusal(
                f"The sampler has to yield {self.count} rows in each epoch, as its length says, from 0 to "
                f"{len(self.dataset) - 1}. In epoch {epoch + 1} it does not."
            )
        return rows
