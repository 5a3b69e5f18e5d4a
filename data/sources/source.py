"""Which examples make up each step. Nothing here depends on the ranks or on the hardware."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from samestep.configs import Refusal, Split
from samestep.configs.schema import Run
from samestep.data.generators import Generator, held_by
from samestep.data.sources.encoded import CLASS, TokenCounts
from samestep.data.sources.examples import Examples, Ints, Size, evenly_spaced
from samestep.wording import listed

Cursor = dict[str, Any]  # a position in the order of the examples. Checkpoints store it as JSON
_SPECIMEN = 16  # groups


class Halt(Refusal):
    """A source cannot go on. All ranks raise it at the same step, so they can save first."""


@dataclass(frozen=True)
class Notes:
    """What was found while a split's files were read."""

    fingerprint: str | None = None  # of all rows
    optional_cells: str | None = None  # a second fingerprint, of the cells that rows need not have
    gaps: list[int] = field(default_factory=list)  # for each skipped row, how many examples came before it
    faults: list[str] = field(default_factory=list)  # of the first few skipped rows
    encodings: dict[str, str] = field(default_factory=dict)  # of the files that are not UTF-8
    counts: Counter[str] = field(default_factory=Counter)  # the sum of each example's `Encoded.counts`
    truncated: int = 0
    unknown_share: float = 0.0  # of the tokens
    classes: Counter[str] = field(default_factory=Counter)  # rows by class
    input_hashes: Ints = field(default_factory=lambda: np.zeros(0, dtype=np.int64))

    @staticmethod
    def of_counts(counts: Mapping[str, int], **more: Any) -> "Notes":
        """The notes that the summed tallies of examples give."""
        classes = Counter({key.removeprefix(CLASS): count for key, count in counts.items() if key.startswith(CLASS)})
        others = Counter(
            {key: counts[key] for key in counts if not key.startswith(CLASS) and key not in TokenCounts._fields}
        )
        tokens = TokenCounts.among(counts)
        return replace(
            Notes(counts=others, classes=classes, truncated=tokens.truncated, unknown_share=tokens.unknown_share),
            **more,
        )

    @staticmethod
    def of_parts(parts: "list[Notes]", fingerprint: str | None = None) -> "Notes":
        """What adds up over the streams of a mixture."""
        return Notes(
            fingerprint=fingerprint,
            encodings={file: name for each in parts for file, name in each.encodings.items()},
            counts=sum((each.counts for each in parts), Counter[str]()),
            truncated=sum(each.truncated for each in parts),
            unknown_share=max(each.unknown_share for each in parts),
            classes=sum((each.classes for each in parts), Counter[str]()),
        )


@dataclass(frozen=True)
class Source(ABC):
    """A step takes its examples from `next` and `load_all` alone, so a source need not know them in advance."""

    dataset: Any  # as the task gave it
    split: Split
    batch_size: int  # rows in a step, unless `tokens` is set
    group: int = 1
    size: Callable[[Any], Size] | None = None  # None if every example has the default Size
    length_unit: str = "tokens"
    shuffle: bool = True
    seed: int = 0
    is_coupled: bool = False  # an example's loss depends on the others of its batch
    tokens: int | None = None  # the budget of a step
    generates: bool = False  # a pass over its rows generates tokens
    refills: bool = False  # and a row that has ended gives its slot to the next
    may_pack: bool = True  # its passes, if the model allows that
    set_name: str | None = None  # of one among several eval sets
    ends_step_with_epoch: ClassVar[bool] = True

    @abstractmethod
    def read(self, cursor: Cursor, groups: int) -> tuple[Examples, Cursor]:
        """So many groups from `cursor` on, or the rest of the epoch, and the cursor after them."""

    @abstractmethod
    def epochs_at(self, cursor: Cursor) -> float:
        """How many epochs lie before `cursor`."""

    @abstractmethod
    def load_all(self, examples: Examples) -> list[Any]:
        """The examples as `collate` takes them."""

    @property
    @abstractmethod
    def known(self) -> Examples:
        """The examples that the checks and the data report go by."""

    def next(self, cursor: Cursor) -> tuple[Examples, Cursor]:
        """The global batch at `cursor`, and the cursor after it. The first cursor is empty."""
        if self.tokens is None:
            return self.read(cursor, self.batch_size // self.group)
        asked = self.usual_groups + 1
        while True:
            spent = np.cumsum(self.costs(self.read(cursor, asked)[0]))
            if spent[-1] > self.tokens or len(spent) < asked:
                return self.read(cursor, max(int((spent <= self.tokens).sum()), 1))
            asked += asked // 4 + 1

    @cached_property
    def generators(self) -> list[Generator]:
        """Those that the dataset holds, as augmentation libraries do. They are seeded like the global ones."""
        return held_by(self.dataset)

    def costs(self, examples: Examples) -> Ints:
        """What each group takes of the budget. Padding is left out, since it depends on the cut."""
        lengths = examples.lengths if self.length_unit == "tokens" else examples.lengths[:, :1]
        return np.asarray(lengths.reshape(len(examples.rows) // self.group, -1).sum(axis=1).clip(min=1))

    @cached_property
    def usual_groups(self) -> int:
        """The number of groups in a usual step."""
        if self.tokens is None:
            return self.batch_size // self.group
        return max(int(self.tokens / self.usual_cost), 1)

    @cached_property
    def usual_cost(self) -> float:
        return float(self.costs(self.known).mean())

    @cached_property
    def most_rows(self) -> int:
        """The most rows in a step, as far as the known examples tell."""
        if self.tokens is None:
            return self.batch_size
        return max(self.tokens // int(self.costs(self.known).min()), 1) * self.group

    @cached_property
    def typical(self) -> Examples:
        """A global batch that one rank can have by itself, and at once."""
        if self.is_sampled:
            return self.known.take(np.arange(self.usual_groups) % len(self.known.terms))
        return self.next({})[0]

    @property
    def worst(self) -> Examples:
        """Among these are the examples that need most memory."""
        return self.known

    @property
    def specimen(self) -> Examples:
        """A few examples from all over, with the openings that a step's would have."""
        return self.known.take(evenly_spaced(len(self.known.terms), _SPECIMEN))

    def first_rows(self, count: int) -> Examples:
        """The examples that the preview shows."""
        return self.known.first(count)

    def start(self, in_background: bool) -> None:  # noqa: B027
        """Begin to read ahead, if that helps. A process for it has to be forked now."""

    def stop(self) -> None:  # noqa: B027
        """End what `start` began."""

    def figures(self, cursor: Cursor) -> dict[str, float]:
        """What the source adds to a training record."""
        return {}

    @property
    def part_names(self) -> list[str]:
        """The names of a mixture's sources."""
        return []

    def part_of(self, rows: Ints) -> Ints:
        return np.zeros_like(rows)

    @property
    def count(self) -> int | None:
        """The rows of an epoch. A stream may not know."""
        return None

    @property
    def is_sampled(self) -> bool:
        """Whether only some of the examples are `known`."""
        return len(self.known.rows) != self.count

    @property
    def steps_per_epoch(self) -> int | None:
        """The steps of an epoch, or None if they vary or are not known."""
        return None if self.tokens or self.count is None else -(-self.count // self.batch_size)

    def steps_in(self, epochs: int) -> int | None:
        return self.steps_per_epoch and self.steps_per_epoch * epochs

    @property
    def name(self) -> str:
        """Its split, and its set if that has a name, as in eval/news."""
        return f"{self.split}/{self.set_name}" if self.set_name else self.split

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

    def notes_until(self, cursor: Cursor) -> Notes | None:
        """The notes on the rows before `cursor`, each once. None if `notes` has been of all rows from the start."""
        return None

    def where(self, row: int) -> str:
        """A row as the user knows it."""
        return f"row {row}"

    @property
    def media(self) -> list[Path]:
        """Some of the files that its rows name, if that is known."""
        return []

    def own_file(self, row: int) -> str | None:
        """The name of a row that is a file by itself."""
        return None

    def names(self, rows: Ints, most: int = 8) -> str:
        return listed(list(dict.fromkeys(self.where(int(row)) for row in sorted(rows))), most)


Sources = dict[str, Source]  # by `Source.name`


def total_steps(source: Source, run: Run) -> int:
    if steps := run.steps or source.steps_in(run.epochs):
        return steps
    cause = "its steps are measured in tokens" if source.tokens else "its rows are not known in advance"
    raise Refusal(f"The steps in an epoch of this data cannot be counted, since {cause}. Set run.steps.")


def epochs_done(source: Source, step: int, cursor: Cursor) -> float:
    return step / source.steps_per_epoch if source.steps_per_epoch else source.epochs_at(cursor)


def ends_epoch(source: Source, step: int, cursor: Cursor) -> bool:
    is_exact = bool(source.steps_per_epoch) or source.ends_step_with_epoch
    return is_exact and epochs_done(source, step, cursor).is_integer()
