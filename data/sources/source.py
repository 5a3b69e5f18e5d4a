"""Which examples make up each step. Nothing here depends on the ranks or on the hardware."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from samestep.configs import Split
from samestep.data.sources.examples import Examples, Ints, Size
from samestep.wording import listed

Cursor = dict[str, Any]  # a position in the order of the examples. Checkpoints store it as JSON


@dataclass(frozen=True)
class Notes:
    """What was found while a split's files were read."""

    fingerprint: str | None = None  # of all rows
    optional_cells: str | None = None  # a fingerprint of its own, since release 0.1 read no such cells
    gaps: list[int] = field(default_factory=list)  # for each skipped row, how many examples came before it
    faults: list[str] = field(default_factory=list)  # of the first few skipped rows
    encodings: dict[str, str] = field(default_factory=dict)  # of the files that are not UTF-8
    counts: Counter[str] = field(default_factory=Counter)  # the sum of each example's `Encoded.counts`
    truncated: int = 0
    classes: Counter[str] = field(default_factory=Counter)  # rows by class
    input_hashes: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))


@dataclass(frozen=True)
class Source(ABC):
    """A step takes its examples from `next` and `load` alone, so a source need not know them in advance."""

    dataset: Any  # as the task gave it
    split: Split
    batch_size: int
    group: int = 1
    size: Callable[[Any], Size] | None = None  # None if every example has the default Size
    length_unit: str = "tokens"
    shuffle: bool = True
    seed: int = 0
    is_coupled: bool = False  # an example's loss depends on the others of its batch

    @abstractmethod
    def next(self, cursor: Cursor) -> tuple[Examples, Cursor]:
        """The global batch at `cursor`, and the cursor after it. The first cursor is empty."""

    @abstractmethod
    def load(self, row: int, epoch: int = 0) -> Any:
        """One example, as `collate` takes it."""

    @property
    @abstractmethod
    def known(self) -> Examples:
        """The examples that the memory plan, the checks and the data report go by."""

    def load_all(self, examples: Examples) -> list[Any]:
        return [self.load(row, examples.epoch) for row in examples.rows.tolist()]

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def steps_per_epoch(self) -> int:
        return -(-len(self) // self.batch_size)

    @property
    def training(self) -> bool:
        return self.split == "train"

    @cached_property
    def unit(self) -> str:
        """What lengths and budgets count."""
        return "rows" if self.length_unit == "tokens" and self.known.lengths.max() <= 1 else self.length_unit

    @property
    def notes(self) -> Notes:
        return Notes()

    def where(self, row: int) -> str:
        """A row as the user knows it."""
        return f"row {row}"

    def own_file(self, row: int) -> str | None:
        """Of a row that is a file by itself."""
        return None

    def names(self, rows: Ints, most: int = 8) -> str:
        return listed(list(dict.fromkeys(self.where(int(row)) for row in sorted(rows))), most)
