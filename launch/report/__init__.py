"""`samestep report`: runs as one HTML page that needs no script, no network and no other file."""

import base64
import contextlib
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from samestep.configs import Refusal, yaml_text
from samestep.configs.typed import dotted
from samestep.data.privacy import among, restrict
from samestep.launch import runs
from samestep.launch.report.charts import COLOURS, chart
from samestep.text_files import read_text
from samestep.trainer.logs.records import read_records
from samestep.trainer.logs.status import Status

_WITH_ROWS = ("starts.jsonl", "samples.json", "samples", "logs/.failure.txt")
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
    "time",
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
    status: Status
    settings: dict[str, Any]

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
    folders = [
        run for folder in folders for run in ([folder] if runs.is_run(folder) else [*runs.find(folder)] or [folder])
    ]
    distinct = len({folder.resolve().name for folder in folders}) == len(folders)
    shown = [
        _read(folder, folder.resolve().name if distinct else str(folder), COLOURS[at % len(COLOURS)], status)
        for at, (folder, status) in enumerate(zip(folders, runs.statuses(folders), strict=True))
    ]
    names = dict.fromkeys(key for run in shown for key in run.settings if key != "run.dir")
    differing = [key for key in names if len({repr(run.settings.get(key)) for run in shown if run.settings}) > 1]
    keys = {key: None for run in shown for record in run.records for key in record}
    metrics = sorted(key for key in keys if key not in (*_FIRST, *_LAST, *_HIDDEN) and not _is_count(key))
    charts = [
        chart(key, [(run.colour, run.series(key), run.restarts) for run in shown])
        for key in [*_FIRST, *metrics, *_LAST]
        if any(run.series(key) for run in shown)
    ]
    columns = [key for key in _FIRST + metrics if key in keys]
    page = jinja2.Template(Path(__file__).with_name("page.html").read_text(), autoescape=True, trim_blocks=True)
    text = page.render(runs=shown, charts=charts, columns=columns, differing=differing, short=runs.short_reason)
    try:
        restrict(path, among(str(folder / name) for folder in folders for name in _WITH_ROWS))
        path.write_text(text, encoding="utf-8", errors="xmlcharrefreplace")
    except OSError as error:
        raise Refusal(f"{path} cannot be written: {error.strerror}. Name another file with --to.") from None


def _is_count(key: str) -> bool:
    return key.startswith("eval/") and key.endswith("/count")


def _read(folder: Path, name: str, colour: str, status: Status) -> Shown:
    if not (folder / "metrics.jsonl").is_file() and not runs.is_run(folder):
        raise Refusal(f"{folder} has no metrics.jsonl. Name a run's folder, such as runs/classification.")
    try:
        samples = json.loads((folder / "samples.json").read_bytes())
        samples["rows"] = [{key: _cell(folder, value) for key, value in row.items()} for row in samples["rows"]]
    except (OSError, ValueError):
        samples = {}
    records, starts = (read_records(folder / name) for name in ("metrics.jsonl", "starts.jsonl"))
    return Shown(name, colour, records, starts, samples, status, _settings(folder))


def _settings(folder: Path) -> dict[str, Any]:
    """Those of the latest start. A run that never began may have the config of its sweep."""
    for file in folder / "config.yaml", folder / "logs" / "sweep.yaml":
        with contextlib.suppress(Refusal, AttributeError):
            return dict(dotted(yaml_text.parse(read_text(file), str(file))))
    return {}


def _cell(folder: Path, value: Any) -> dict[str, str]:
    """A sample's text, or the picture that it names."""
    pictures = {f"samples/{path.name}": path for path in folder.glob("samples/*.png")}
    if str(value) not in pictures:
        return {"text": str(value)}
    with Image.open(pictures[value]) as image:
        image.thumbnail((128, 128))
        image.save(small := io.BytesIO(), "PNG")
    return {"image": base64.b64encode(small.getvalue()).decode()}
