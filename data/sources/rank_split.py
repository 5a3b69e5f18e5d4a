"""Refusing an iterable that splits itself by rank. Only rank 0's rows are used, so the others would be lost."""

import copy
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from samestep.configs import Refusal
from samestep.data.sources.chunked import Peers
from samestep.data.sources.fingerprint import checksum_of, is_same, values_of
from samestep.wording import IMPORTANT

_SEARCHED = 4096  # rows


def check_not_split(dataset: Any, sent: list[Any], rows: Callable[[], Iterable[Any]], peers: Peers, split: str) -> None:
    """Rank 0 has `sent` its first rows. Each other rank reads its own `rows`, which it has no further use for."""
    verdicts = peers.gather(_compared(dataset, sent, rows) if peers.rank else "same")
    if "split" in verdicts:
        raise Refusal(
            f"The {split} dataset gives rank {verdicts.index('split')} other rows than rank 0. samestep deals out the "
            "rows itself, so do not split it by rank. If rank 0 does get all rows, add other_ranks to data.ignore."
        )
    if "random" in verdicts:
        IMPORTANT.warning(f"The {split} dataset gives other rows each time. Only rank 0 reads it, so it must get all.")


def _compared(dataset: Any, sent: list[Any], rows: Callable[[], Iterable[Any]]) -> Literal["same", "split", "random"]:
    def first(of: Iterable[Any]) -> list[Any]:
        return list(map(copy.deepcopy, itertools.islice(of, len(sent))))  # a dataset may reuse an object

    own = first(remaining := iter(rows()))
    if is_same(values := values_of(own), values_of(sent)):
        return "same"
    missing = set(map(checksum_of, sent))
    for row in itertools.chain(own, itertools.islice(remaining, _SEARCHED)):
        missing.discard(checksum_of(row))
        if not missing:  # only its order differs
            return "same"
    return "split" if isinstance(dataset, Iterator) or is_same(values, values_of(first(rows()))) else "random"
