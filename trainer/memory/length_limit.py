"""For a job that fits no plan: the limit on its rows' length under which it would."""

import bisect
import copy
import itertools
from dataclasses import replace
from functools import partial
from typing import cast

from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.source import Source
from samestep.data.sources.stretch import stretched
from samestep.trainer.memory.planner import Planner
from samestep.trainer.tasks.table import TableTask

_ROUND = sorted(start * 2**power for start in (16, 24) for power in range(20))
_TRIED_ROWS = 8


def fitting_limits(planner: Planner, room: int) -> str | None:
    """The settings, with the largest round number of tokens for which a plan fits. None if cutting does not help."""
    task = cast(TableTask, planner.task)
    sources = [source for source in (planner.train, planner.evaluated) if source]
    if not task.capabilities.reads_tables or sources[0].unit != "tokens":
        return None
    inputs, targets = (max(int(source.worst.lengths[:, side].max()) for source in sources) for side in (0, 1))

    def is_too_long(length: int) -> bool:
        cut = {source.name: _cut_to(task, source, length, min(length, targets or length)) for source in sources}
        if not (found := {split: source for split, source in cut.items() if source}):
            return False  # a limit that leaves nothing to learn. It is named only if no larger one fits
        other = planner.for_sources(found)
        return min(map(other.least, other.candidates())) > room

    lengths = [length for length in _ROUND if length < max(inputs, targets)]
    if not (count := bisect.bisect(lengths, False, key=is_too_long)):
        return None
    length = lengths[count - 1]
    if not _cut_to(task, sources[0], length, length):
        return None
    settings = [f"data.max_length={length}"]
    if targets > length and hasattr(task, "target_length"):
        settings.append(f"data.max_target_length={length}")
    if getattr(task, "splits_long", False):
        return f"{settings[0]} options.split_long=true, which fits and trains all of the text in pieces"
    return f"{' '.join(settings)}, which fits but cuts the longer rows"


def _cut_to(task: TableTask, source: Source, length: int, target_length: int) -> Source | None:
    """One row that fills these limits."""
    split, data = source.split, replace(task.config.data, max_length=length, max_target_length=max(target_length, 2))
    limited = copy.copy(task)
    limited.config = replace(task.config, data=data)
    vars(limited).pop("max_length", None)
    encode = partial(limited.encode, split=split)
    rows = itertools.islice(task.rows(split if data.paths(split) else "train"), _TRIED_ROWS)
    if not (grown := next(filter(None, (stretched([row], data, encode, length) for row in rows)), None)):
        return None
    encoded = encode(grown[0])[0][0]
    example = task.load_example(lambda _: encoded.fields, 0, split)
    return DatasetSource([example], split, 1, size=lambda _: encoded.size, is_coupled=source.is_coupled)
