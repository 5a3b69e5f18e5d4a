"""What the tasks share whose rows are clips: whole files, or segments of them, as in NeMo's manifests."""

import contextlib
import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from samestep.tasks import BadRow, Encoded, HuggingFaceTask, Row, Size, TableTask, read_audio

_CUT = "the clip is cut to its duration, which is shorter than its file."
_SLACK = 0.5  # seconds by which a duration may be rounded
_COLUMN = r"((seg(ment)?|clip|utt(erance)?|audio|time|t)\W?)?({})(\W?(time|ts|m?s|sec(ond)?s?|samples?))*"
_STARTS, _ENDS = (re.compile(_COLUMN.format(words)) for words in ("offset|start|begin|onset", "end|stop"))


class Listening(HuggingFaceTask):
    length_unit = "frames"
    rows_at_once = 16

    @cached_property
    def extractor(self) -> Any:
        files = self.files.holding("preprocessor_config.json", "processor_config.json")
        return files.load(transformers.AutoFeatureExtractor)

    @cached_property
    def skeleton(self) -> nn.Module:
        """The model without its weights, which can say how many frames it makes of a clip."""
        with torch.device("meta"):
            return self.without_weights()

    def clip_of(self, row: Row, column: str) -> Encoded:
        """An example with the row's samples as "audio", and with what the data report says of them."""
        path, rate = row.path(row.text(column)), self.extractor.sampling_rate
        offset, duration = _seconds(row, "offset"), _seconds(row, "duration")
        if offset is None:
            audio = read_audio(path, rate)
            counts = unused_times(self, row, len(audio) / rate, rate)
            if duration and duration < len(audio) / rate - _SLACK:  # most tables only note each file's length there
                return Encoded({"audio": audio[: round(duration * rate)]}, Size(), counts, warnings=[_CUT])
            return Encoded({"audio": audio}, Size(), counts)
        audio = read_audio(path, rate, offset, duration or None)
        if duration and len(audio) / rate < duration - _SLACK:
            raise BadRow(
                f"has a segment that ends at {offset + duration:g} s, but {path} ends at "
                f"{offset + len(audio) / rate:.1f} s. Both offset and duration are in seconds."
            )
        return Encoded({"audio": audio}, Size())

    def cache_key(self) -> Any:
        return [super().cache_key(), self.extractor.to_dict(), self.config_values()]

    def features(self, audio: Any, **settings: Any) -> Any:
        """The features of one clip alone, so that its normalisation never sees padding."""
        return self.extractor(audio, sampling_rate=self.extractor.sampling_rate, **{"return_tensors": "pt"} | settings)

    def duration(self, audio: Any) -> str:
        return f"{len(audio) / self.extractor.sampling_rate:.2f} s"

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self.extractor.save_pretrained(folder)


def unused_times(task: TableTask, row: Row, seconds: float, rate: int) -> dict[str, int]:
    """Refuse or count a row that has times, although its file of this length is used whole.

    Its times may be those in a recording that it was cut from.
    """
    names = {name: name.lower().replace("_", " ").strip() for name in row.cells}
    start, end = (
        next((name for name, plain in names.items() if kind.fullmatch(plain) and row.peek(name) is not None), None)
        for kind in (_STARTS, _ENDS)
    )
    cells = {name: row.optional(name) for name in (start, end) if name}
    with contextlib.suppress(ValueError):
        first, last = (_time(cells[name]) if name else 0 for name in (start, end))
        if any(abs((last - first) / unit - seconds) <= _SLACK for unit in (1, 1000, rate)) or first == last == 0:
            return {}
    return task.leave_out(
        "times",
        f"has times in {' and '.join(map(repr, cells))}, but all {seconds:.1f} s of its file would be used. Only "
        "speech is cut, by the columns offset and duration, in seconds.",
    )


def _time(cell: Any) -> float:
    """A number, or hours, minutes and seconds."""
    parts = str(cell).replace(",", ".").split(":")
    return sum(float(part) * 60.0**at for at, part in enumerate(reversed(parts)))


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
