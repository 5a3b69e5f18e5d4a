"""Several sources, interleaved so that each has its share of any stretch of rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import cached_property
from pathlib import PurePath
from typing import Any, ClassVar

import numpy as np

from samestep.configs import Refusal
from samestep.configs.schema import Data
from samestep.data import cache
from samestep.data.sources.examples import Examples, Ints, joined
from samestep.data.sources.prepared import TableSource
from samestep.data.sources.source import Cursor, Notes, Source
from samestep.data.sources.stream import FileStream


def interleave(weights: Sequence[int], taken: Sequence[int], count: int) -> list[int]:
    """Whose turn it is, `count` times, after each has had `taken` turns.

    This is Balinski and Young's quota method: of those that are not ahead of their share, the one that would fall a
    whole turn behind soonest. So each one's turns are always its exact share, rounded up or down.
    """
    taken, total, common, turns = list(taken), sum(weights), math.lcm(*weights), []
    for turn in range(sum(taken) + 1, sum(taken) + count + 1):
        due = [at for at, weight in enumerate(weights) if taken[at] * total < turn * weight]
        turns.append(min(due, key=lambda at: (taken[at] + 1) * (common // weights[at])))
        taken[turns[-1]] += 1
    return turns


@dataclass(frozen=True)
class Mixture(Source):
    """Each part goes through its own epochs. One of the mixture is over when all parts have had one."""

    parts: dict[str, Source] = field(default_factory=dict)
    weights: Sequence[float] = ()
    found: Notes = field(default_factory=Notes)
    ends_step_with_epoch: ClassVar[bool] = False

    @cached_property
    def _parts(self) -> list[Source]:
        return list(self.parts.values())

    @cached_property
    def _whole_weights(self) -> list[int]:
        exact = [Fraction(str(weight)) for weight in self.weights]
        return [int(weight * math.lcm(*(each.denominator for each in exact))) for weight in exact]

    def _state(self, cursor: Cursor) -> tuple[list[int], list[Cursor]]:
        """The groups that have been taken from each part, and its own cursor."""
        return list(cursor.get("taken", [0] * len(self.parts))), list(cursor.get("parts", [{}] * len(self.parts)))

    def read(self, cursor: Cursor, groups: int) -> tuple[Examples, Cursor]:
        (taken, cursors), runs = self._state(cursor), []
        turns = np.array(interleave(self._whole_weights, taken, groups))
        for at, part in enumerate(self._parts):
            wanted = int((turns == at).sum())
            taken[at] += wanted
            while wanted:
                examples, cursors[at] = part.read(cursors[at], wanted)
                runs.append(self._numbered(examples, at))
                wanted -= len(examples.terms)
        return joined(runs).take(turns.argsort(kind="stable").argsort()), {"taken": taken, "parts": cursors}

    def _numbered(self, examples: Examples, part: int) -> Examples:
        return replace(examples, rows=examples.rows * len(self.parts) + part)

    def part_of(self, rows: Ints) -> Ints:
        return rows % len(self.parts)

    def load_all(self, examples: Examples) -> list[Any]:
        own, parts = replace(examples, rows=examples.rows // len(self.parts)), self.part_of(examples.rows)
        runs = itertools.groupby(range(len(own.terms)), lambda group: parts[group * own.group])
        return [each for part, groups in runs for each in self._parts[part].load_all(own.take(list(groups)))]

    def epochs_at(self, cursor: Cursor) -> float:
        return min(part.epochs_at(own) for part, own in zip(self._parts, self._state(cursor)[1], strict=True))

    def figures(self, cursor: Cursor) -> dict[str, float]:
        figures: dict[str, float] = {}
        for (name, part), taken, own in zip(self.parts.items(), *self._state(cursor), strict=True):
            of_part = {"rows": taken * self.group, "epochs": part.epochs_at(own), **part.figures(own)}
            figures |= {f"{name}/{key}": value for key, value in of_part.items()}
        return figures

    @property
    def count(self) -> int | None:
        weights, groups = self._whole_weights, [(part.count or 0) // self.group for part in self._parts]
        if not all(groups):
            return None
        return max(-(-each * sum(weights) // weight) for each, weight in zip(groups, weights, strict=True)) * self.group

    @cached_property
    def known(self) -> Examples:
        return joined([self._numbered(part.known, at) for at, part in enumerate(self._parts)])

    @cached_property
    def worst(self) -> Examples:
        return joined([self._numbered(part.worst, at) for at, part in enumerate(self._parts)])

    @property
    def specimen(self) -> Examples:
        return joined([self._numbered(part.specimen, at) for at, part in enumerate(self._parts)])

    def first_rows(self, count: int) -> Examples:
        each = -(-count // len(self.parts))
        return joined([self._numbered(part.first_rows(each), at) for at, part in enumerate(self._parts)]).first(count)

    @cached_property
    def usual_cost(self) -> float:
        return float(np.average([part.usual_cost for part in self._parts], weights=self.weights))

    @property
    def is_sampled(self) -> bool:
        return any(part.is_sampled for part in self._parts)

    @property
    def notes(self) -> Notes:
        return self.found

    def notes_until(self, cursor: Cursor) -> Notes | None:
        found = [part.notes_until(own) for part, own in zip(self._parts, self._state(cursor)[1], strict=True)]
        return Notes.of_parts(streams) if (streams := list(filter(None, found))) else None

    def start(self, in_background: bool) -> None:
        for part in self._parts:
            part.start(in_background)

    def stop(self) -> None:
        for part in self._parts:
            part.stop()

    def where(self, row: int) -> str:
        return self._parts[row % len(self.parts)].where(row // len(self.parts))

    @property
    def part_names(self) -> list[str]:
        return list(self.parts)


def mixture_of(whole: Source, data: Data) -> Mixture:
    """Each entry of `data.train` as a source by itself, with a seed of its own."""
    entries = data.paths("train")
    seeds = np.random.SeedSequence(whole.seed).generate_state(len(entries)).tolist()
    parts: list[Source]
    if isinstance(whole, TableSource):
        parts = [replace(whole.of_entry(at), seed=seed) for at, seed in enumerate(seeds)]
        notes = replace(whole.notes, fingerprint=cache.key_of(whole.notes.fingerprint, [part.count for part in parts]))
    elif isinstance(whole, FileStream):
        datasets = [replace(whole.dataset, data=each) for each in data.mixed()]
        parts = [replace(whole, dataset=dataset, seed=seed) for dataset, seed in zip(datasets, seeds, strict=True)]
        notes = Notes.of_parts([part.notes for part in parts], cache.key_of([part.notes.fingerprint for part in parts]))
    else:
        raise Refusal("data.weights mixes files that samestep reads, but this task has a `dataset` of its own.")
    for entry, part in zip(entries, parts, strict=True):
        if part.count == 0:
            raise Refusal(f"{entry} has no rows to train on. Remove it from data.train, with its weight.")
        if part.count and part.count % part.group:
            raise Refusal(f"{entry} has {part.count} rows, which would cut a group of {part.group} (batch.group).")
    common = {field.name: getattr(whole, field.name) for field in fields(Source)}
    return Mixture(**common, parts=dict(zip(_names(entries), parts, strict=True)), weights=data.weights, found=notes)


def _names(entries: list[str]) -> list[str]:
    """The sources' names for the log, of the shortest kind that tells them apart."""
    kinds = [[PurePath(entry).name for entry in entries], entries]
    numbered = [f"{at}:{entry}" for at, entry in enumerate(entries, 1)]
    return next((names for names in kinds if len(set(names)) == len(names)), numbered)
