"""Telling samestep's files in a run's folder from a user's files of the same names, which it must not overwrite."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from samestep.configs import Split
from samestep.trainer.checkpoint import manifest
from samestep.trainer.run import export_folder


def overwritten(run: Path, split: Split) -> str | None:
    """Why the run cannot use this folder, if it cannot. `split` stands for the command: train, eval or predict."""
    owners: dict[str, Callable[[Path], bool]] = {"predictions.jsonl": _starts_with({"prediction"})}
    if split != "test":
        owners = {
            "metrics.jsonl": _starts_with({"train/skipped"}, {"step", "train/epoch"}, {"eval/count"}),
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
