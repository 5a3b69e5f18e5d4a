"""Rows from all over a stream's files, for what has to be known in advance, such as its labels."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from samestep.configs import Refusal
from samestep.configs.schema import Data
from samestep.data import cache, readers
from samestep.data.readers import arrow, pieces
from samestep.data.readers.pieces import Pieces
from samestep.data.readers.row import BadRow, Row
from samestep.data.sources.windows import Group, Windows

_ROWS, _BYTES, _FILES = 200_000, 2**28, 1024  # at most, of each source
_ROUNDS = 8  # it opens as many pieces as so many rounds of training do
_FIRST_ROWS, _FIRST_FILES = 256, 16  # that are looked at, to see whether there is anything to check
_EXPECTED = 10  # rows of a class. A window that should have fewer may lack it by chance
_LACKING = 0.05  # of all rows: so many may be of the classes that a window lacks


def survey(data: Data, most_files: int = _FILES) -> Iterator[Row]:
    for entry in data.mixed():
        files = pieces.of_training(entry, 1)
        files = [files[at] for at in _spaced(len(files), most_files)]
        whole = [file for file in files if is_whole(file)]
        yield from pieces.rows_of(whole, "since it cannot seek and a sample has to come from all over it")
        if seekable := [file for file in files if not is_whole(file)]:
            yield from _starts(_chosen(seekable))


def is_whole(file: Pieces) -> bool:
    with readers.reading(file.table):
        return file.is_whole


def _starts(chosen: list[tuple[Pieces, int]]) -> Iterator[Row]:
    """What a short piece does not use of its share goes to those after it."""
    rows, room = _ROWS, _BYTES
    for left, (file, piece) in zip(range(len(chosen), 0, -1), chosen, strict=True):
        rows_after, room_after = rows - rows // left, room - room // left
        with readers.reading(file.table):
            for weight, item in file.items(piece):
                yield file.parse(item)
                rows, room = rows - 1, room - weight
                if rows <= rows_after or room <= room_after:
                    break


def _chosen(files: list[Pieces]) -> list[tuple[Pieces, int]]:
    """Evenly spaced, and at least one of each file, which may have a class to itself."""
    counts = []
    for file in files:
        with readers.reading(file.table):
            counts.append(file.count)
    share = _ROUNDS * min(file.lanes for file in files) / max(sum(counts), 1)
    pairs = zip(files, counts, strict=True)
    return [(file, piece) for file, count in pairs for piece in _spaced(count, max(round(count * share), 1))]


def _spaced(count: int, most: int) -> list[int]:
    return list(np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist())


def check_mixed(windows: Windows, data: Data, sketch: str) -> None:
    """Refuse a stream that would train some classes at a time. `sketch` stands for the content of its files.

    A file that cannot seek, such as a compressed one, is shuffled only within a window. If it is sorted by its target,
    whole windows lack some of the classes.
    """
    whole = [file.table for file in windows.files[:_FIRST_FILES] if data.target and is_whole(file)]
    if not whole:
        return
    key = ["sorted", sketch, data, windows.seed, windows.group]
    shuffled = Windows(windows.files, windows.group, windows.seed, shuffle=True)
    if cache.remember(key, partial(_has_classes_apart, shuffled, data)):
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
