"""Rows from all over a stream's files, for what a task has to know in advance, such as its labels."""

import os
from collections.abc import Iterator

import numpy as np

from samestep.configs.schema import Data
from samestep.data import readers
from samestep.data.readers import pieces
from samestep.data.readers.pieces import Pieces
from samestep.data.readers.row import Row
from samestep.wording import IMPORTANT

_ROWS, _BYTES, _FILES = 200_000, 2**28, 1024  # at most, of each source
_WHOLE_BYTES = 2**29  # as stored. So much of what cannot seek is read to its end
_ROUNDS = 8  # it opens as many pieces as so many rounds of training do


def survey(data: Data, most_files: int = _FILES) -> Iterator[Row]:
    for entry in data.mixed():
        files = pieces.of_training(entry, 1)
        files = [files[at] for at in _spaced(len(files), most_files)]
        whole = [file for file in files if _is_whole(file)]
        if sum(os.path.getsize(file.table.path) for file in whole if os.path.isfile(file.table.path)) <= _WHOLE_BYTES:
            files = [file for file in files if not _is_whole(file)]
            for file in whole:
                with readers.reading(file.table):
                    yield from (file.parse(item) for _, item in file.items(0))
        yield from _starts(_chosen(files)) if files else ()
        if whole and any(map(_is_whole, files)):
            IMPORTANT.warning(
                f"Labels come only from the first rows of files that cannot seek, such as {whole[0].table.path}. "
                "If those are sorted by label, list all labels in options.labels, or shuffle or unpack the files."
            )


def _is_whole(file: Pieces) -> bool:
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
            counts.append(1 if file.is_whole else file.count)
    share = _ROUNDS * min(file.lanes for file in files) / max(sum(counts), 1)
    pairs = zip(files, counts, strict=True)
    return [(file, piece) for file, count in pairs for piece in _spaced(count, max(round(count * share), 1))]


def _spaced(count: int, most: int) -> list[int]:
    return list(np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist())
