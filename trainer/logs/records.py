"""A run's files of one JSON object a line, such as metrics.jsonl and predictions.jsonl."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from samestep.data.privacy import restrict
from samestep.trainer.checkpoint.disk import replace_text, writing


def read_records(path: Path) -> list[dict[str, Any]]:
    """The whole records. A kill may have cut the last line short."""
    records = []
    if path.exists():
        for line in path.read_bytes().splitlines():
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

    def show(self, step: int, samples: list[dict[str, Any]], origins: Sequence[Path]) -> None:
        """samples.json, beside the metrics, holds those of the latest evaluation."""
        folder = self.path.parent
        rows = [
            {name: storable(value, folder, f"samples/{at}-{name}.png", origins) for name, value in sample.items()}
            for at, sample in enumerate(samples)
        ]
        with writing(folder / "samples.json"):
            replace_text(folder / "samples.json", json.dumps({"step": step, "rows": rows}, ensure_ascii=False), origins)


def storable(value: Any, folder: Path, name: str, origins: Sequence[Path]) -> Any:
    """An image is saved under `name` and stands as that name. Anything else stands for itself."""
    if not isinstance(value, Image.Image):
        return value
    with writing(folder / name):
        (folder / name).parent.mkdir(exist_ok=True)
        restrict(folder / name, origins)
        value.save(folder / name)
    return name
