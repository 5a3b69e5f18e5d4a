"""What a task makes of rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from samestep.data.readers.row import BadRow, Row
from samestep.data.sources.examples import Size


@dataclass(frozen=True)
class Encoded:
    """One example. Its fields are plain values, or arrays of any shape."""

    fields: dict[str, Any]
    size: Size
    counts: dict[str, int] = field(default_factory=dict)  # summed over the split, for the data report
    answer: int = 0  # the tokens of its longest answer, for which generation needs room


Outcome = list[Encoded] | BadRow
Encode = Callable[[list[Row]], list[list[Encoded]]]  # for each row its examples: one, unless it is a video


def encoded_or_bad(rows: list[Row], encode: Encode) -> Iterator[Outcome]:
    """Many rows at once, which is fast, and by halves where some are bad, to name them."""
    try:
        yield from encode(rows)
    except BadRow as fault:
        if len(rows) == 1:
            yield fault.with_traceback(None)
        else:
            yield from encoded_or_bad(rows[: len(rows) // 2], encode)
            yield from encoded_or_bad(rows[len(rows) // 2 :], encode)
