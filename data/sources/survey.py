"""Rows from all over a stream's files, for what a task has to know in advance, such as its labels."""

from collections.abc import Iterator

import numpy as np

from samestep.configs.schema import Data
from samestep.data import readers
from samestep.data.readers import pieces
from samestep.data.readers.pieces import Pieces
from samestep.data.readers.row import Row

_ROWS, _BYTES, _FILES = 200_000, 2**28, 1024  # at most, of each source
_ROUNDS = 8  # it opens as many pieces as so many rounds of training do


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
