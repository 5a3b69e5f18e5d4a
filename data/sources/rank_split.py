"""Refusing an iterable that splits itself by rank. Only rank 0's rows are used, so the others would be lost."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from samestep.configs import Refusal
from samestep.data.sources.chunked import Peers
from samestep.data.sources.fingerprint import checksum_of, is_same, values_of

_SEARCHED = 4096  # rows


def check_not_split(sent: list[Any], rows: Callable[[], Iterable[Any]], peers: Peers, split: str) -> None:
    """Rank 0 has `sent` its first rows. Each other rank reads its own `rows`, which it has no further use for."""
    if not all(agreed := peers.gather(not peers.rank or _has_them_too(sent, iter(rows())))):
        raise Refusal(
            f"The {split} dataset gives rank {agreed.index(False)} other rows than rank 0. samestep deals out the rows "
            "itself, so do not split it by rank. If rank 0 does get all rows, add other_ranks to data.ignore."
        )


def _has_them_too(sent: list[Any], rows: Iterator[Any]) -> bool:
    """In the same order, within rounding, or else in another."""
    first = list(map(copy.deepcopy, itertools.islice(rows, len(sent))))  # a dataset may reuse an object
    if is_same(values_of(first), values_of(sent)):
        return True
    searched = itertools.chain(first, itertools.islice(rows, _SEARCHED))
    return set(map(checksum_of, sent)) <= set(map(checksum_of, searched))
