"""Refusing a stream that would train some classes at a time.

A file that cannot seek, such as a compressed one, is shuffled only within a window. If it is sorted by its target,
whole windows lack some of the classes.
"""

import contextlib
import itertools
from collections import Counter
from functools import partial

from samestep.configs import Refusal
from samestep.configs.schema import Data
from samestep.data import cache, readers
from samestep.data.readers import arrow
from samestep.data.readers.row import BadRow
from samestep.data.sources.survey import is_whole
from samestep.data.sources.windows import Group, Windows

_FIRST_ROWS, _FILES = 256, 16  # that are looked at, to see whether there is anything to check
_EXPECTED = 10  # rows of a class. A window that should have fewer may lack it by chance
_LACKING = 0.05  # of all rows: so many may be of the classes that a window lacks


def check_mixed(windows: Windows, data: Data, sketch: str) -> None:
    """`sketch` stands for the content of the files."""
    whole = [file.table for file in windows.files[:_FILES] if data.target and is_whole(file)]
    if not whole:
        return
    key = ["sorted", sketch, data, windows.seed, windows.group]
    if cache.remember(
        key, partial(_has_classes_apart, Windows(windows.files, windows.group, windows.seed, True), data)
    ):
        raise Refusal(
            f"data.train is sorted by {data.target!r}, and {whole[0].path} can only be read from its start, so a "
            "stream would train some classes at a time. Shuffle the rows, save them as uncompressed JSONL or CSV in "
            "UTF-8, or set data.stream=false. To train in this order, add order to data.ignore."
        )


def _has_classes_apart(windows: Windows, data: Data) -> bool:
    def targets(groups: list[Group]) -> Counter[str]:
        found = Counter[str]()
        with arrow.unpacking_for_now():
            for group in groups:
                with contextlib.suppress(BadRow):
                    found[str(windows.parse(group.row, group.items[0]).value(data.target or ""))] += 1
        return found

    each = windows.each(epoch=0)
    first = next(each, [])
    if 2 * len(sample := targets(first[:_FIRST_ROWS])) >= sample.total():  # texts, or nothing
        return False
    readers.announce_pass(windows.files[0].table, "to see whether it is sorted")
    counts = [targets(groups) for groups in itertools.chain([first], each)]
    whole = sum(counts, Counter[str]())
    return any(_lacking(own, whole) > _LACKING for own in counts)


def _lacking(own: Counter[str], whole: Counter[str]) -> float:
    """The share of all rows whose class has less than a tenth of its due in a window."""
    share = own.total() / max(whole.total(), 1)
    lacking = [count for name, count in whole.items() if count * share >= _EXPECTED and own[name] < count * share / 10]
    return sum(lacking) / max(whole.total(), 1)
