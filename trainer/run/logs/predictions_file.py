"""predictions.jsonl: one object per test row, in the file's order."""

import json
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from samestep.data.cache import sha256_of
from samestep.trainer.checkpoint.disk import keep_as_users, replace_text, writing


def write(results: Iterable[tuple[int, Any]], path: Path, gaps: Sequence[int]) -> None:
    """`gaps` are where bad rows were skipped. They get null, so that the lines still match the file's."""
    folder = path.parent
    lines = [(gap - 0.5, '{"prediction": null}') for gap in gaps]
    for row, prediction in results:
        plain = storable(prediction, folder, f"predictions/{row:06}.png")
        lines.append((row, json.dumps({"prediction": plain}, ensure_ascii=False, default=lambda value: value.tolist())))
    checksum = folder / "logs" / "predictions.sha256"
    with writing(path):
        if path.exists() and checksum.exists() and checksum.read_text() != sha256_of(path):
            keep_as_users(path)
        replace_text(path, "".join(f"{line}\n" for _, line in sorted(lines)))
        replace_text(checksum, sha256_of(path))
    logging.getLogger(__name__).info("Wrote %s", path)


def storable(value: Any, folder: Path, name: str) -> Any:
    """An image is saved under `name` and stands as that name. Anything else stands for itself."""
    if not isinstance(value, Image.Image):
        return value
    with writing(folder / name):
        (folder / name).parent.mkdir(exist_ok=True)
        value.save(folder / name)
    return name
