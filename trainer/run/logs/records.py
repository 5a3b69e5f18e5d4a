"""A run's files of one JSON object a line, such as metrics.jsonl and predictions.jsonl."""

import json
import logging
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from samestep.data.cache import sha256_of
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint.disk import keep_as_users, replace_text, writing


def read_records(path: Path) -> list[dict[str, Any]]:
    """The whole records. A kill may have cut the last line short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and "step" in record:
            records.append(record)
    return records


def as_lines(records: list[dict[str, Any]]) -> str:
    return "".join(json.dumps(record) + "\n" for record in records)


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path

    def rewind(self, step: int) -> None:
        """Drop the records of steps that a resume will take again."""
        kept = [record for record in read_records(self.path) if record["step"] <= step]
        with writing(self.path):
            replace_text(self.path, as_lines(kept))

    def write(self, record: dict[str, Any]) -> None:
        # JSON has no NaN.
        plain = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(as_lines([plain]))

    def show(self, step: int, samples: list[dict[str, Any]]) -> None:
        """samples.json, beside the metrics, holds those of the latest evaluation."""
        folder = self.path.parent
        rows = [
            {name: _storable(value, folder, f"samples/{at}-{name}.png") for name, value in sample.items()}
            for at, sample in enumerate(samples)
        ]
        with writing(folder / "samples.json"):
            replace_text(folder / "samples.json", json.dumps({"step": step, "rows": rows}, ensure_ascii=False))


def write_predictions_file(results: Iterable[tuple[int, Any]], path: Path, source: Source) -> None:
    """A line per test row, in the file's order. Bad rows that were skipped get null."""
    folder = path.parent
    lines = [(gap - 0.5, '{"prediction": null}') for gap in source.notes.gaps]
    for row, prediction in results:
        record = {"prediction": _storable(prediction, folder, f"predictions/{row:06}.png")}
        if file := source.own_file(row):
            record["file"] = file
        lines.append((row, json.dumps(record, ensure_ascii=False, default=lambda value: value.tolist())))
    checksum = folder / "logs" / "predictions.sha256"
    with writing(path):
        if path.exists() and checksum.exists() and checksum.read_text() != sha256_of(path):
            keep_as_users(path)
        replace_text(path, "".join(f"{line}\n" for _, line in sorted(lines)))
        replace_text(checksum, sha256_of(path))
    logging.getLogger(__name__).info("Wrote %s", path)


def _storable(value: Any, folder: Path, name: str) -> Any:
    """An image is saved under `name` and stands as that name. Anything else stands for itself."""
    if not isinstance(value, Image.Image):
        return value
    with writing(folder / name):
        (folder / name).parent.mkdir(exist_ok=True)
        value.save(folder / name)
    return name
