"""Stock checkpoints on real data, with the recipes' own settings and so with dropout, through `make train`.

Usage: python bench/same_step.py DATA_FOLDER [--only losses|accuracy] [--on RECIPE ...] [--also KEY=VALUE ...]

`losses` compares the logged losses of 20 steps on several machines, and `accuracy` keyed dropout with torch's own.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).parents[1]
_DATA = {"classification": "stackexchange-en", "ctc": "librispeech"}
_STAND_IN = {"PYTHONPATH": str(_ROOT / "tests/standin")}
#: The ranks, further settings, and the environment. The first is what the others are compared with.
_MACHINES: dict[str, tuple[int, list[str], dict[str, str]]] = {
    "1 CPU rank": (1, ["--cpu"], {}),
    "4 CPU ranks": (4, ["--cpu"], {}),
    "2 stand-in GPUs, fp32": (2, ["precision=fp32"], _STAND_IN),
}


def records(recipe: str, ranks: int, words: list[str], env: dict[str, str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as run:
        words = [f"run.dir={run}", "data.test=null", "eval.best=null", "log.every=1", "wandb.mode=disabled", *words]
        command = ["make", "-C", str(_ROOT), "train", f"CFG={recipe}", f"GPUS={ranks}", f"ARGS={shlex.join(words)}"]
        subprocess.run(command, env=os.environ | env, check=True, stdout=sys.stderr)
        return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def compare_losses(recipe: str, data: Path, also: list[str]) -> None:
    words, first = [f"data.train={data / _DATA[recipe]}/train.csv", "data.eval=null", "run.steps=20", *also], None
    for name, (ranks, own, env) in _MACHINES.items():
        losses = [record["train/loss"] for record in records(recipe, ranks, [*words, *own], env)]
        first = first or losses
        worst = max(abs(loss / expected - 1) for loss, expected in zip(losses, first, strict=True))
        print(f"| {recipe} | {name} | {losses[0]:.6f} | {losses[9]:.6f} | {losses[19]:.6f} | {worst:.0e} |", flush=True)


def compare_accuracy(data: Path) -> None:
    folder = data / _DATA["classification"]
    words = [f"data.train={folder}/train.csv", f"data.eval={folder}/validation.csv", "run.epochs=1", "--cpu"]
    for randomness in "by_example", "by_pass":
        runs = (
            records("classification", 2, [f"seed={seed}", f"run.randomness={randomness}", *words], {})
            for seed in range(3)
        )
        cells = (f"{run[-1]['eval/accuracy']:.3f} ({run[-1]['eval/loss']:.3f})" for run in runs)
        print(f"| {randomness} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", choices=["losses", "accuracy"])
    parser.add_argument("--on", nargs="+", choices=list(_DATA), default=list(_DATA))
    parser.add_argument("--also", nargs="+", default=[], help="further settings for `losses`")
    args = parser.parse_args()
    if args.only != "accuracy":
        print("| Recipe | On | Step 1 | Step 10 | Step 20 | Largest difference |\n|---|---|---|---|---|---|")
        for recipe in args.on:
            compare_losses(recipe, args.data, args.also)
    if args.only != "losses":
        print("| run.randomness | Accuracy (loss), seed 0 | 1 | 2 |\n|---|---|---|---|")
        compare_accuracy(args.data)


if __name__ == "__main__":
    main()
