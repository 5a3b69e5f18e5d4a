"""The seconds of every command, for a config, a user's task and a Loop. docs/benchmarks.md has the method.

Usage: python bench/commands.py DATA_FOLDER [--only KIND ...]
"""

import argparse
import csv
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from users_code import BATCH, LENGTH, NAME  # isort: skip
from turns import Timed, in_turns  # isort: skip

_OWN = Path(__file__).with_name("users_code.py").absolute()
_KINDS, _ROWS, _STEPS = ("config", "task", "Loop"), 1000, 8
_COLUMNS = "check", "step 1, cold", "step 1, warm", "a save's stall", "resume", "eval", "predict", "export", "--debug"
_SETTINGS = {"log": {"every": 1}, "checkpoint": {"every": 4}}
_FUNCTIONS = {"train": "train", "eval": "evaluate", "predict": "predict"}  # the other commands have none


def write_job(kind: str, data: Path, rows: int, folder: Path) -> None:
    with (data / "stackexchange-en/train.csv").open(encoding="utf-8", newline="") as file:
        posts = itertools.cycle([row["text"] for row in csv.DictReader(file)])
    counts = {"train": rows, "eval": rows // 20, "test": rows // 20}
    for split, count in counts.items():
        lines = (json.dumps({"text": f"{at} {next(posts)}", "label": at % 2}) + "\n" for at in range(count))
        (folder / f"{split}.jsonl").write_text("".join(lines))
    files = {split: str(folder / f"{split}.jsonl") for split in counts}
    config: dict[str, Any] = {"data": files, "batch": {"size": BATCH}, "run": {"dir": str(folder / "run")}}
    built_in = {"model": {"name": NAME}, "data": files | {"max_length": LENGTH}}
    (folder / "job.yaml").write_text(json.dumps(config | (built_in if kind == "config" else {"task": f"{_OWN}:Posts"})))


def figures(kind: str, way: str, folder: Path) -> Iterator[float | None]:
    """In the order of the columns. None where this kind or way has no such command."""

    def run(command: str, *words: str, steps: int = _STEPS, until: float = float("inf")) -> Timed | None:
        job, settings = str(_OWN if kind == "Loop" else folder / "job.yaml"), _SETTINGS | {"run": {"steps": steps}}
        words += tuple(f"{part}.{key}={value}" for part, keys in settings.items() for key, value in keys.items())
        if (kind == "Loop" and command in ("check", "eval", "predict")) or (way == "Python" and "--debug" in words):
            return None
        if way == "CLI":
            line = ["-m", "samestep", command, *([str(folder / "run")] if command == "export" else [job, *words])]
        elif command not in _FUNCTIONS:
            return None
        else:
            line = [job] if kind == "Loop" else ["-c", f"import samestep; samestep.{_FUNCTIONS[command]}{job, *words}"]
        names = {"SAMESTEP_CACHE": str(folder / "cache"), "FOLDER": str(folder), "SETTINGS": json.dumps(settings)}
        in_turns(timed := Timed([sys.executable, *line], names), steps=until)
        return timed

    def whole(timed: Timed | None) -> float | None:
        return timed.seconds if timed else None

    yield whole(run("check"))
    shutil.rmtree(folder / "cache", ignore_errors=True)
    yield whole(run("train", until=1))
    shutil.rmtree(folder / "run")
    saving = run("train")
    assert saving is not None
    yield saving.steps[0]
    gaps = [end - start for start, end in itertools.pairwise(saving.steps)]
    yield max(gaps[3] - median(gaps), 0)
    yield whole(run("train", steps=_STEPS + 2, until=1))
    yield from (whole(run(command)) for command in ("eval", "predict", "export"))
    yield whole(run("train", "--debug"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="+", choices=_KINDS, default=_KINDS)
    args = parser.parse_args()
    print("| Job | Rows |", " | ".join(_COLUMNS), "|\n" + "|---" * (len(_COLUMNS) + 2) + "|")
    for kind, way, rows in itertools.product(args.only, ("CLI", "Python"), (_ROWS, 10 * _ROWS)):
        with tempfile.TemporaryDirectory() as folder:
            write_job(kind, args.data, rows, Path(folder))
            cells = ["" if each is None else f"{each:.1f}" for each in figures(kind, way, Path(folder))]
        print(f"| {kind}, {way} | {rows:,} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
