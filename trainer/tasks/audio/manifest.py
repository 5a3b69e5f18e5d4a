"""The clip that a row names: a whole file, or a segment of one, as in NeMo's manifests."""

import math
from pathlib import Path
from typing import Any

from samestep.tasks import BadRow, Row, read_audio

_SLACK = 0.5  # seconds by which a duration may be rounded
_OTHER_TIMES = ("start", "end", "start_time", "end_time", "begin_time")


def clip_of(row: Row, path: Path, rate: int) -> tuple[Any, dict[str, int]]:
    """Its samples, and counts for the data report."""
    offset, duration = _seconds(row, "offset"), _seconds(row, "duration")
    if offset is None:
        audio, counts = read_audio(path, rate), ignored_times(row, _OTHER_TIMES)
        if duration and duration < len(audio) / rate - _SLACK:  # most tables only note each file's length there
            return audio[: round(duration * rate)], counts | {
                "warning: the clip is cut to its duration, which is shorter than its file.": 1
            }
        return audio, counts
    audio = read_audio(path, rate, offset, duration or None)
    if duration and len(audio) / rate < duration - _SLACK:
        raise BadRow(
            f"has a segment that ends at {offset + duration:g} s, but {path} ends at "
            f"{offset + len(audio) / rate:.1f} s. Both offset and duration are in seconds."
        )
    return audio, {}


def ignored_times(row: Row, columns: tuple[str, ...]) -> dict[str, int]:
    """Such times may be those in a longer recording, from which the file was cut already."""
    found = [column for column in columns if row.optional(column) is not None]
    advice = "Only speech is cut, by the columns offset and duration."
    return {f"warning: the whole file is used, whatever {' and '.join(found)} say. {advice}": 1} if found else {}


def _seconds(row: Row, column: str) -> float | None:
    if (cell := row.optional(column)) is None:
        return None
    try:
        seconds = float(str(cell).replace(",", "."))
    except ValueError:
        seconds = math.nan
    if 0 <= seconds < math.inf:
        return seconds
    if column == "duration" and row.optional("offset") is None:  # such as 00:03, which is only a note
        return None
    raise BadRow(f"has {str(cell)[:40]!r} in column {column!r}, which takes seconds.")
