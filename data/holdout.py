"""Setting a seeded part of the training data aside for evaluation."""

import numpy as np
from torch.utils.data import Subset

from samestep.configs.errors import Refusal
from samestep.data.prepared import Prepared
from samestep.data.sizes import Indexed, Ints


def hold_out(dataset: Indexed, amount: float, group: int, seed: int) -> tuple[Indexed, Indexed]:
    """The training part and the eval part. `amount` is a share or, from 1 on, a number of rows.

    Whole groups go, and with a group the rest of its video.
    """
    count, rows = len(dataset), np.arange(len(dataset))
    begins = rows % group == 0
    if isinstance(dataset, Prepared):
        begins &= dataset.starts_row
    units = np.cumsum(begins) - 1
    order = np.random.RandomState(seed).permutation(units[-1] + 1)  # numpy keeps this generator's stream for good
    wanted = amount if amount >= 1 else max(round(amount * count), 1)
    taken = int(np.searchsorted(np.cumsum(np.bincount(units)[order]), wanted)) + 1
    if taken >= len(order):
        raise Refusal(f"data.holdout is {amount:g}, which leaves none of the {count} rows to train on. Lower it.")
    held = np.isin(units, order[:taken])
    return take(dataset, rows[~held]), take(dataset, rows[held])


def take(dataset: Indexed, rows: Ints) -> Indexed:
    return dataset.take(rows) if isinstance(dataset, Prepared) else Subset(dataset, rows.tolist())  # type: ignore[arg-type]
