"""Preparing a split without its recordings. The cache holds each row's cells, and loading encodes them again."""

import json
import os
from dataclasses import replace

import numpy as np

from samestep.configs.schema import Data, Split
from samestep.data import readers
from samestep.data.readers import arrow
from samestep.data.readers.row import Row
from samestep.data.sources.encoded import Encode, Encoded
from samestep.data.sources.prepared import Example, Stored

_ROW = "row to encode"


def is_by_reference(data: Data, split: Split) -> bool:
    """Beside a stream. Arrow tables may embed their recordings, which then have no file to refer to."""
    if not data.stream or split == "train":
        return False
    return not {arrow.parquet_rows, arrow.dataset_rows} & set(map(readers.reader, readers.tables(data, split)))


def without_arrays(encode: Encode, rows: list[Row]) -> list[list[Encoded]]:
    def light(row: Row, nth: int, example: Encoded) -> Encoded:
        plain = {name: value for name, value in example.fields.items() if not isinstance(value, np.ndarray)}
        origin = [os.path.abspath(row.file), row.line, row.read | row.read_if_there, nth]
        return replace(example, fields=plain | {_ROW: json.dumps(origin, default=str)})

    encoded = zip(rows, encode(rows), strict=True)
    return [[light(row, nth, example) for nth, example in enumerate(examples)] for row, examples in encoded]


def with_arrays(encode: Encode, data: Data, stored: Stored, index: int) -> Example:
    example = dict(stored(index))
    file, line, cells, nth = json.loads(example.pop(_ROW))
    (encoded,) = encode([Row(file, line, cells, media_folder=data.media_folder or "")])
    return {**example, **encoded[nth].fields}
