"""metrics.jsonl: one JSON object a line."""

import json
import math
from pathlib import Path
from typing import Any

from samestep.trainer.checkpoint.disk import replace_text, writing
from samestep.trainer.run.logs.predictions_file import storable
from samestep.trainer.run.logs.records import as_lines, read_records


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
            {name: storable(value, folder, f"samples/{at}-{name}.png") for name, value in sample.items()}
            for at, sample in enumerate(samples)
        ]
        with writing(folder / "samples.json"):
            replace_text(folder / "samples.json", json.dumps({"step": step, "rows": rows}, ensure_ascii=False))
