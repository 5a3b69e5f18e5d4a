"""`samestep report`: runs as one HTML page that needs no script, no network and no other file."""

import base64
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from samestep.configs import Refusal
from samestep.data.privacy import among, restrict
from samestep.launch.report.charts import COLOURS, chart
from samestep.trainer.logs.records import read_records

_WITH_ROWS = ("starts.jsonl", "samples.json", "samples")
_FIRST = ["train/loss", "eval/loss"]
_LAST = [
    "train/rows_per_s",
    "train/tokens_per_s",
    "memory/peak_bytes",
    "train/lr",
    "train/grad_norm",
    "train/loss_scale",
]
_HIDDEN = [
    "step",
    "train/epoch",
    "train/skipped",
    "train/seconds_per_step",
    "train/data_wait",
    "train/rank_wait",
]


@dataclass(frozen=True)
class Shown:
    name: str
    colour: str
    records: list[dict[str, Any]]
    starts: list[dict[str, Any]]
    samples: dict[str, Any]

    def series(self, key: str) -> dict[int, float]:
        return {r["step"]: r[key] for r in self.records if isinstance(r.get(key), int | float)}

    @property
    def restarts(self) -> list[int]:
        return [start["step"] for start in self.starts[1:]]


def default_path(run: Path) -> Path:
    path = run / "report.html"
    if path.is_file() and b" - samestep</title>" not in path.read_bytes():
        raise Refusal(f"{path} was not written by samestep. Name another file with --to.")
    return path


def report(folders: Sequence[Path], path: Path) -> None:
    distinct = len({folder.resolve().name for folder in folders}) == len(folders)
    runs = [
        _read(folder, folder.resolve().name if distinct else str(folder), COLOURS[at % len(COLOURS)])
        for at, folder in enumerate(folders)
    ]
    keys = {key: None for run in runs for record in run.records for key in record}
    metrics = sorted(key for key in keys if key not in (*_FIRST, *_LAST, *_HIDDEN) and not _is_count(key))
    charts = [
        chart(key, [(run.colour, run.series(key), run.restarts) for run in runs])
        for key in [*_FIRST, *metrics, *_LAST]
        if any(run.series(key) for run in runs)
    ]
    page = jinja2.Template(Path(__file__).with_name("page.html").read_text(), autoescape=True, trim_blocks=True)
    text = page.render(runs=runs, charts=charts, columns=[key for key in _FIRST + metrics if key in keys])
    try:
        restrict(path, among(str(folder / name) for folder in folders for name in _WITH_ROWS))
        path.write_text(text, encoding="utf-8", errors="xmlcharrefreplace")
    except OSError as error:
        raise Refusal(f"{path} cannot be written: {error.strerror}. Name another file with --to.") from None


def _is_count(key: str) -> bool:
    return key.startswith("eval/") and key.endswith("/count")


def _read(folder: Path, name: str, colour: str) -> Shown:
    if not (folder / "metrics.jsonl").is_file():
        raise Refusal(f"{folder} has no metrics.jsonl. Name a run's folder, such as runs/classification.")
    try:
        samples = json.loads((folder / "samples.json").read_bytes())
        samples["rows"] = [{key: _cell(folder, value) for key, value in row.items()} for row in samples["rows"]]
    except (OSError, ValueError):
        samples = {}
    return Shown(name, colour, read_records(folder / "metrics.jsonl"), read_records(folder / "starts.jsonl"), samples)


def _cell(folder: Path, value: Any) -> dict[str, str]:
    """A sample's text, or the picture that it names."""
    pictures = {f"samples/{path.name}": path for path in folder.glob("samples/*.png")}
    if str(value) not in pictures:
        return {"text": str(value)}
    with Image.open(pictures[value]) as image:
        image.thumbnail((128, 128))
        image.save(small := io.BytesIO(), "PNG")
    return {"image": base64.b64encode(small.getvalue()).decode()}
