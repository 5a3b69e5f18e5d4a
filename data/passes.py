"""A pass: one micro-batch, with all that decides how it goes through the model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from samestep.data.packing import Slice
from samestep.data.sources.examples import Ints

#: What a call site draws for. A number is the dimension that holds the rows. "step" is a draw without rows, which all
#: passes of a step make alike. "pass" cannot be keyed by example.
Axis = int | Literal["step", "pass"]
Scope = Literal["step", "pass"] | None
WHOLE_STEP = 2**40  # rows together


@dataclass(frozen=True)
class Traits:
    """What a model's passes do besides computing each row by itself. The checks find it out."""

    axes: Mapping[str, Axis] = field(default_factory=dict, hash=False)  # of each call site that draws through torch
    generators: Scope = None  # what the generators' seeds follow, if anything else draws from them
    batch_norm: Scope = None  # over what batch norm takes its statistics, if it trains
    moves_buffers: bool = False
    moving_parameters: Sequence[str] = field(default=(), hash=False)  # frozen ones that passes change
    together: int | None = None  # each pass holds so many consecutive rows of the step, on any machine
    by_pass: bool = False  # draws that have rows are left to torch

    def with_together(self, rows: int) -> "Traits":
        """Batch norm then takes the statistics of those rows."""
        return replace(self, together=rows, batch_norm=self.batch_norm and "pass")

    def in_fixed_passes(self, group: int) -> "Traits":
        """The traits for a model of which nothing is known.

        Each group goes alone, unless batch norm needs the whole step.
        """
        together = self.together or (WHOLE_STEP if self.batch_norm == "step" else group)
        return replace(self.with_together(together), generators="pass", moves_buffers=True)

    def left_to_torch(self) -> "Traits":
        """The traits under `run.randomness=by_pass`.

        Ranks still have to skip the same layers, or sharded ones would wait for each other.
        """
        return replace(self, axes={site: axis for site, axis in self.axes.items() if axis == "step"}, by_pass=True)

    @property
    def is_random(self) -> bool:
        return bool(self.axes or self.generators)

    @property
    def is_random_by_row(self) -> bool:
        return self.generators == "pass" or any(axis != "step" for axis in self.axes.values())

    @property
    def is_keyable(self) -> bool:
        return self.generators != "pass" and "pass" not in self.axes.values()

    @property
    def draws_for_step(self) -> bool:
        return self.generators == "step" or "step" in self.axes.values()

    @property
    def needs_whole_step(self) -> bool:
        """Whether batch norm has to see all rows of a step at once, on one rank or on all."""
        return self.batch_norm == "step" or self.together == WHOLE_STEP

    @property
    def is_cut_free(self) -> bool:
        """Whether any cut gives the same step, and any micro-batch can be halved."""
        return not self.together and self.batch_norm != "step"


@dataclass(frozen=True)
class Pass:
    rows: Ints  # the numbers by which the source knows its examples
    places: Ints  # of each row in its step
    seed: int = 0
    step: int = 0  # counted from 1. It is 0 in evaluation, which draws the same numbers every time
    group: int = 1
    traits: Traits = Traits()
    packed: bool = False  # its rows are laid end to end
    tiled: bool = False  # its token-wise layers, and attention that has a mask, take some tokens at a time
    slice: Slice | None = None  # of those tokens, if the pass is split over several ranks
    slots: int | None = None  # of its rows, so many generate at a time
    unoptimised: bool = False  # it goes through the model's own forward pass, without a task's shortcuts
    filler: bool = False  # real examples that only keep this rank in step with the others
    watched: bool = False  # its draws are intercepted, even if its traits know of none
    muted: bool = False  # a check wants no dropout, and the same number from every other draw
    batch: Any = None
    tokens: int = 0  # that it takes of the budget
    terms: int = 0  # of the loss, counted on the examples as they were loaded
    unforeseen: bool = False  # `collate` has drawn something that the traits do not cover
    rng_state: int = 0  # a checksum of the generators besides torch's own, if `collate` has drawn from them

    @property
    def reports(self) -> bool:
        """Whether its results count. The ranks of a split pass all get the same ones."""
        return not self.filler and not (self.slice and self.slice.rank)

    @property
    def identities(self) -> Ints:
        """What its examples' random numbers follow. A row may come twice in a step, but only once in an evaluation."""
        return self.places if self.step else self.rows
