"""Rows that are made longer, to plan memory for lengths that no row at hand has."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from samestep.configs.schema import Data
from samestep.data.readers import arrow
from samestep.data.readers.row import Row, plain_name
from samestep.data.sources.encoded import Encode, encoded_or_bad
from samestep.data.sources.examples import Size

_OF_A_MESSAGE = ("content", "text", "value")


def stretched(rows: list[Row], data: Data, encode: Encode, words: int) -> tuple[list[Row], list[Size]] | None:
    """The rows with long inputs and, if the task takes them, long targets. And their sizes."""
    for columns in [*data.inputs, data.target or ""], data.inputs:
        with arrow.unpacking_for_now():
            long = [_stretched(row, columns, words) for row in rows]
            sizes = [each[0].size for each in encoded_or_bad(long, encode) if isinstance(each, list) and each]
        if len(sizes) == len(rows):
            return long, sizes
    return None


def _stretched(row: Row, columns: list[str], words: int) -> Row:
    """The row with each text or list of words in `columns` repeated until it has so many words."""
    names = {plain_name(name) for column in columns for name in (column, *column.split("."))}

    def longer(value: Any) -> Any:
        if isinstance(value, str):
            return " ".join([value] * (words // max(len(value.split()), 1) + 1))
        if isinstance(value, Mapping):
            inner = names.union(_OF_A_MESSAGE)
            return {key: longer(item) if plain_name(key) in inner else item for key, item in value.items()}
        if isinstance(value, list) and value:
            return list(map(longer, value)) if isinstance(value[0], Mapping) else value * (words // len(value) + 1)
        return value

    changed = {key: longer(row.cells[key]) for key in row.cells if plain_name(key) in names}
    return replace(row, cells=ChainMap(changed, row.cells))  # type: ignore[arg-type]
