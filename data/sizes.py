"""What the splitter and the step know about examples without loading them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]


class Size(NamedTuple):
    """One example's size."""

    length: int = 1  # tokens or frames; a micro-batch is padded to the longest
    terms: int = 1  # how many terms it adds to the loss
    target_length: int = 0  # a second length that is padded by itself, such as a decoder's


class Indexed(Protocol):
    """A map-style data set."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Examples:
    """A split's data set, with a `Size` for each row."""

    dataset: Indexed
    sizes: Ints  # rows x 3, in the order of Size's fields
    group: int
    where: Callable[[int], str] = "row {}".format  # a row as the user knows it: by file and line where there is one

    def __len__(self) -> int:
        return len(self.sizes)

    def load(self, row: int) -> Any:
        try:
            return self.dataset[row]
        except Exception as error:
            error.add_note(f"While loading row {row} of the data set.")
            raise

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

    def rows(self, groups: Ints) -> Ints:
        return (groups[:, None] * self.group + np.arange(self.group)).reshape(-1)

    def name(self, rows: Ints, most: int = 8) -> str:
        names = list(dict.fromkeys(self.where(int(row)) for row in sorted(rows)))
        return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
