"""A run's files of one JSON object a line, such as metrics.jsonl and predictions.jsonl."""

import hashlib
import itertools
import json
import logging
import math
import os
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from samestep.configs import Config
from samestep.configs.load import dump
from samestep.configs.script import settings_of
from samestep.data.cache import sha256_of
from samestep.data.privacy import origins_of, restrict
from samestep.data.sources.fingerprint import fingerprint
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint import migration
from samestep.trainer.checkpoint.disk import keep_as_users, replace_text, writing
from samestep.trainer.logs.data_report import as_text
from samestep.trainer.logs.terminal import harmless

log = logging.getLogger(__name__)

_CHECKSUM, _ROWS = "logs/predictions.sha256", "logs/predictions.json"  # of the latest predictions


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
            {name: _storable(value, folder, f"samples/{at}-{name}.png", origins) for name, value in sample.items()}
            for at, sample in enumerate(samples)
        ]
        with writing(folder / "samples.json"):
            replace_text(folder / "samples.json", json.dumps({"step": step, "rows": rows}, ensure_ascii=False), origins)


def write_predictions_file(results: Iterable[tuple[int, Any]], path: Path, source: Source, config: Config) -> None:
    """A line per test row, in the file's order. Bad rows that were skipped get null."""
    folder, origins = path.parent, origins_of(config)
    rows = {"title": title_of(source, config), "sha256": fingerprint(source, config)["sha256"]}
    with writing(path):
        _make_way(path, rows)
    lines = [(gap - 0.5, '{"prediction": null}') for gap in source.notes.gaps]
    for row, prediction in results:
        record = {"prediction": _storable(prediction, folder, f"predictions/{row:06}.png", origins)}
        if file := source.own_file(row):
            record["file"] = file
        lines.append((row, json.dumps(record, ensure_ascii=False, default=lambda value: value.tolist())))
    with writing(path):
        replace_text(path, "".join(f"{line}\n" for _, line in sorted(lines)), origins)
        replace_text(folder / _CHECKSUM, sha256_of(path))
        replace_text(folder / _ROWS, json.dumps(rows))
    log.info("Wrote %s", path)


def _make_way(path: Path, rows: dict[str, str]) -> None:
    """Predictions that were edited, or that are for other `rows`, stay under another name."""
    folder, checksum = path.parent, path.parent / _CHECKSUM
    if not path.exists():
        return
    if checksum.exists() and checksum.read_text() != sha256_of(path):
        keep_as_users(path)
        return
    earlier = json.loads((folder / _ROWS).read_bytes()) if (folder / _ROWS).exists() else {"title": "earlier"}
    if earlier.get("sha256") == rows["sha256"]:
        return
    first = f"predictions-{earlier['title']}"
    names = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
    name = next(name for name in names if not any((folder / each).exists() for each in (name, f"{name}.jsonl")))
    text = path.read_text("utf-8").replace('{"prediction": "predictions/', f'{{"prediction": "{name}/')
    replace_text(folder / f"{name}.jsonl", text, [path])
    if f'"{name}/' in text and (folder / "predictions").is_dir():
        (folder / "predictions").rename(folder / name)
    path.unlink()
    log.info("The predictions for other rows are kept as %s.jsonl.", folder / name)


def title_of(source: Source, config: Config) -> str:
    """A word for a split's rows, from the name of their file."""
    name = Path(next(iter(config.data.paths(source.split)), source.split)).name
    return re.sub(r"[^\w-]+", "_", name.partition(".")[0])[:40].strip("_") or source.split


def _storable(value: Any, folder: Path, name: str, origins: Sequence[Path]) -> Any:
    """An image is saved under `name` and stands as that name. Anything else stands for itself."""
    if not isinstance(value, Image.Image):
        return value
    with writing(folder / name):
        (folder / name).parent.mkdir(exist_ok=True)
        restrict(folder / name, origins)
        value.save(folder / name)
    return name


log = logging.getLogger(__name__)


def record_start(config: Config, step: int, facts: dict[str, Any]) -> None:
    run, text = config.run.folder, dump(config, settings_of(config))
    starts, saved = read_records(run / "starts.jsonl"), run / "config.yaml"
    origins = origins_of(config)
    checksum = hashlib.sha256(text.replace("\n", os.linesep).encode()).hexdigest()
    start = {"step": step, "time": time.strftime("%Y-%m-%d %H:%M:%S %Z"), **facts, "config_sha256": checksum}
    with writing(run):
        if not saved.exists() or [sha256_of(saved)] == migration.config_checksums(saved, starts)[-1:]:
            replace_text(saved, text)
        else:
            log.info("%s was written by hand, and stays. Each checkpoint's manifest has the resolved config.", saved)
        replace_text(run / "starts.jsonl", as_lines([*starts, start]), origins)
        if facts["preview"]:
            replace_text(run / "logs" / "preview.txt", f"{harmless(as_text(facts['preview']))}\n", origins)
