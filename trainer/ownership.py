"""Telling samestep's files in a run's folder from a user's files of the same names, which it must not overwrite."""

import contextlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.configs import yaml_text
from samestep.configs.errors import Refusal
from samestep.configs.schema import Split
from samestep.data.cache import sha256_of
from samestep.trainer import export_folder
from samestep.trainer.checkpoint import manifest
from samestep.trainer.logs.records import read_records


def overwritten(run: Path, split: Split) -> str | None:
    """Why the run cannot use this folder, if it cannot. `split` stands for the command: train, eval or predict."""
    owners: dict[str, Callable[[Path], bool]] = {"predictions.jsonl": _starts_with({"prediction"})}
    if split != "test":
        owners = {
            "metrics.jsonl": _starts_with({"train/skipped"}, {"eval/count"}),
            "samples.json": _starts_with({"rows", "step"}),
        }
    if split == "train":
        owners["starts.jsonl"] = _starts_with({"hardware", "plan"})
    if split == "train" and not manifest.saved_steps(run):
        owners["base"] = lambda folder: manifest.holds_only_its_own(folder) or _is_empty(folder)
        if export_folder.holds_model(run / "model"):
            return f"{run} holds a model but no checkpoint to resume. Training would replace it: set another run.dir."
    foreign = [run / name for name, is_ours in owners.items() if (run / name).exists() and not is_ours(run / name)]
    if not (run / "logs/rank-0.log").exists():
        foreign += run.glob("predictions/[0-9]*.png" if split == "test" else "samples/[0-9]*-*.png")
    advice = "was not written by samestep, and this run would overwrite it. Move it, or set another run.dir."
    return f"{foreign[0]} {advice}" if foreign else None


def is_saved_config(run: Path) -> bool:
    """Whether config.yaml is as the run's last start wrote it."""
    starts, path = read_records(run / "starts.jsonl"), run / "config.yaml"
    if known := [start["config_sha256"] for start in starts if "config_sha256" in start]:
        return bool(sha256_of(path) == known[-1])
    with contextlib.suppress(OSError, ValueError, Refusal):  # release 0.1 kept no checksum, and wrote no comments
        text = path.read_text("utf-8")
        return bool(starts) and yaml_text.write(yaml_text.parse(text, str(path))) == text
    return False


def _starts_with(*key_sets: set[str]) -> Callable[[Path], bool]:
    """A file whose first line is an object with one of these sets of keys. A kill may have cut that line short."""

    def is_ours(path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            line = file.readline()
        try:
            record: Any = json.loads(line)
        except ValueError:
            return not line or (line.startswith(b'{"step": ') and not line.endswith(b"\n"))
        return isinstance(record, dict) and any(keys <= record.keys() for keys in key_sets)

    return is_ours


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir())
