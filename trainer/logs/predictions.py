"""predictions.jsonl, which has a line for each test row."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from samestep.configs import Config, Refusal, did_you_mean
from samestep.configs.typed import dotted
from samestep.data import readers
from samestep.data.cache import sha256_of
from samestep.data.privacy import origins_of
from samestep.data.readers.row import Row
from samestep.data.sources.fingerprint import fingerprint
from samestep.data.sources.prepared import TableSource
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint.disk import keep_as_users, replace_text, writing
from samestep.trainer.logs.records import storable

log = logging.getLogger(__name__)

Cells = dict[str, Any]

_CHECKSUM, _ROWS = "logs/predictions.sha256", "logs/predictions.json"  # of the latest predictions


def write_predictions_file(results: Iterable[tuple[int, Any]], path: Path, source: Source, config: Config) -> None:
    """A line per test row, in the file's order. Bad rows that were skipped get null."""
    folder, origins = path.parent, origins_of(config)
    rows = {"title": title_of(source, config), "sha256": fingerprint(source, config)["sha256"]}
    of_examples, of_gaps = _kept_cells(source, config)
    with writing(path):
        _make_way(path, rows)
    lines = [
        (gap - 0.5, _as_json({"prediction": None} | cells))
        for gap, cells in zip(source.notes.gaps, of_gaps, strict=False)
    ]
    for row, prediction in results:
        record = {"prediction": storable(prediction, folder, f"predictions/{row:06}.png", origins)}
        if file := source.own_file(row):
            record["file"] = file
        lines.append((row, _as_json(record | of_examples[row])))
    with writing(path):
        replace_text(path, "".join(f"{line}\n" for _, line in sorted(lines, key=lambda pair: pair[0])), origins)
        replace_text(folder / _CHECKSUM, sha256_of(path))
        replace_text(folder / _ROWS, json.dumps(rows))
    log.info("Wrote %s", path)


def _as_json(record: dict[str, Any]) -> str:
    return json.dumps(record, ensure_ascii=False, default=lambda it: it.tolist() if hasattr(it, "tolist") else str(it))


def _kept_cells(source: Source, config: Config) -> tuple[list[Cells], list[Cells]]:
    """The cells that `data.keep` names: of each example's row, and of each bad row that was skipped."""
    if not (names := config.data.keep):
        return [{}] * (source.count or 0), [{}] * len(source.notes.gaps)
    if not isinstance(source, TableSource):
        rows, numbers = [source.dataset[at] for at in range(source.count or 0)], range(source.count or 0)
    else:
        rows, numbers = map(_cells_of, readers.rows(config.data, "test")), source.row_numbers  # type: ignore[assignment]
    found, kept = set[str](), list[Cells]()
    for row in rows:
        cells = dict(dotted(row)) | dict(row) if isinstance(row, Mapping) else {}
        found |= cells.keys()
        kept.append({name: cells.get(name) for name in names})
    for name in (name for name in names if name not in found):
        raise Refusal(f"data.keep has {name!r}, but the test rows have no such column.{did_you_mean(name, found)}")
    good = set(numbers)
    return [kept[number] for number in numbers], [cells for number, cells in enumerate(kept) if number not in good]


def _cells_of(row: Row) -> Cells:
    return {} if row.fault else row.as_mapping()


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
