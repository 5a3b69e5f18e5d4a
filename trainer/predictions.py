"""predictions.jsonl: one object per test row, in the file's order."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from PIL import Image

from samestep.trainer.disk import replace_text, writing


def write_predictions(results: Iterable[tuple[int, Any]], folder: Path) -> Path:
    path = folder / "predictions.jsonl"
    lines = {}
    for row, prediction in results:
        plain = storable(prediction, folder, f"predictions/{row:06}.png")
        lines[row] = json.dumps({"prediction": plain}, ensure_ascii=False, default=lambda value: value.tolist())
    with writing(path):
        replace_text(path, "".join(f"{lines[row]}\n" for row in sorted(lines)))
    return path


def storable(value: Any, folder: Path, name: str) -> Any:
    """An image is saved under `name` and stands as that name. Anything else stands for itself."""
    if not isinstance(value, Image.Image):
        return value
    with writing(folder / name):
        (folder / name).parent.mkdir(exist_ok=True)
        value.save(folder / name)
    return name
