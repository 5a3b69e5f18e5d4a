"""predictions.jsonl: one object per test row, in the file's order."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samestep.trainer.disk import replace_text, writing


def write_predictions(results: Iterable[tuple[int, Any]], folder: Path) -> Path:
    lines = {row: json.dumps({"prediction": prediction}, ensure_ascii=False) for row, prediction in results}
    path = folder / "predictions.jsonl"
    with writing(path):
        replace_text(path, "".join(f"{lines[row]}\n" for row in sorted(lines)))
    return path
