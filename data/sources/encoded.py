"""What a task makes of rows, and what is reported of them. Prepared and streamed tables share all of it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from samestep.configs import Refusal
from samestep.data.readers.row import BadRow, Row
from samestep.data.sources.examples import Size

log = logging.getLogger(__name__)

#: How the keys of a tally start.
WARNING, CLASS = "warning: ", "class: "
_NAMED = 10  # bad rows


class TokenCounts(NamedTuple):
    """The entries of `Encoded.counts` that are about tokens. `tokens` and `unknown` include those of the answer."""

    truncated: int = 0
    tokens: int = 0
    unknown: int = 0
    answer_tokens: int = 0
    answer_unknown: int = 0

    @staticmethod
    def among(counts: Mapping[str, int]) -> "TokenCounts":
        return TokenCounts(*(counts.get(name, 0) for name in TokenCounts._fields))

    def as_counts(self) -> dict[str, int]:
        return self._asdict()

    @property
    def unknown_share(self) -> float:
        """The share of unknown tokens in the inputs or in the answers, whichever is worse."""
        in_inputs = (self.unknown - self.answer_unknown) / max(self.tokens - self.answer_tokens, 1)
        return max(in_inputs, self.answer_unknown / max(self.answer_tokens, 1))


@dataclass(frozen=True)
class Encoded:
    """One example. Its fields are plain values, or arrays of any shape."""

    fields: dict[str, Any]
    size: Size
    counts: dict[str, int] = field(default_factory=dict)  # summed over the split, for the data report
    answer: int = 0  # the tokens of its longest answer, for which generation needs room
    warnings: Sequence[str] = ()  # each completes "In N rows,"
    class_name: str | None = None  # for the report of the classes' sizes
    opening: bytes = b""  # a byte for each token. Rows that begin alike share a pass

    def __post_init__(self) -> None:
        """The manual also allows these two among the fields."""
        if "class" in self.fields:
            object.__setattr__(self, "class_name", str(self.fields["class"]))
        if "opening" in self.fields:
            object.__setattr__(self, "opening", self.fields["opening"])

    def tally(self) -> Counter[str]:
        """All that it adds to the data report."""
        found = Counter(self.counts | {f"{WARNING}{warning}": 1 for warning in self.warnings})
        if self.class_name is not None:
            found[f"{CLASS}{self.class_name}"] = 1
        return found


Outcome = list[Encoded] | BadRow
Encode = Callable[[list[Row]], list[list[Encoded]]]  # for each row its examples: one, unless it is a video


def encoded_or_bad(rows: list[Row], encode: Encode) -> Iterator[Outcome]:
    """Many rows at once, which is fast, and by halves where some are bad, to name them."""
    try:
        yield from encode(rows) if rows else ()
    except BadRow as fault:
        if len(rows) == 1:
            yield fault.with_traceback(None)
        else:
            yield from encoded_or_bad(rows[: len(rows) // 2], encode)
            yield from encoded_or_bad(rows[len(rows) // 2 :], encode)


def bad_rows_refusal(heading: str, faults: Sequence[str], has_good_rows: bool) -> Refusal:
    way_out = "\nFix them, or set data.skip_bad=true to go on without them." if has_good_rows else ""
    return Refusal("\n  ".join([heading, *faults]) + way_out)


def log_skipped(describe: Callable[[], str], before: int, count: int = 1) -> None:
    """Name bad rows that training goes without, unless enough have been named `before`."""
    if before < _NAMED:
        last = " From here on, bad rows are only counted in the log." if before + count >= _NAMED else ""
        log.warning("Skipping a bad row of data.train: %s%s", describe(), last)
