"""How a streamed run's start, memory, resume and waiting depend on the size of its data.

Usage: python bench/streaming.py FOLDER, with 12 GB free there.
"""

import contextlib
import csv
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil

from samestep.configs.load import RECIPES
from samestep.data.readers.pieces import BLOCK, Lines
from samestep.trainer.checkpoint import manifest

MODEL, STEPS = "sentence-transformers/all-MiniLM-L6-v2", 40


def write(path: Path, size: int) -> None:
    """Rows of one to eight sentences."""
    sample, rng = (
        list(csv.reader((RECIPES / "samples/classification/train.csv").read_text().splitlines()))[1:],
        random.Random(0),
    )
    picks = (rng.choices(sample, k=rng.randint(1, 8)) for _ in range(3000))
    rows = [json.dumps({"label": some[0][0], "text": " ".join(text for _, text in some)}) + "\n" for some in picks]
    with path.open("w") as file:
        while file.tell() < size:
            file.writelines(rng.sample(rows, 1000))
        file.flush()
        os.fsync(file)


def run(data: Path, folder: Path, steps: int, *more: str) -> tuple[float, float]:
    """The seconds until the first record of a step, and the peak memory of all its processes together."""
    with data.open() as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    settings = [f"model.name={MODEL}", f"data={{train: {data}, eval: null, test: null, stream: true}}", "batch.size=32"]
    settings += [
        f"run={{dir: {folder}, steps: {steps}}}",
        "log.every=1",
        "wandb.mode=disabled",
        "device=cpu",
        "eval.best=null",
        *more,
    ]
    log, env = folder / "metrics.jsonl", os.environ | {"SAMESTEP_CACHE": str(folder.with_name(f"{folder.name}-cache"))}
    before, began, first, peak = log.stat().st_size if log.exists() else 0, time.monotonic(), 0.0, 0
    command = [sys.executable, "-m", "samestep", "train", "classification", *settings]
    process = psutil.Popen(command, env=env, stdout=subprocess.DEVNULL)
    while process.poll() is None:
        if not first and log.exists() and log.stat().st_size > before:
            first = time.monotonic() - began
        with contextlib.suppress(psutil.Error):
            peak = max(peak, sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)]))
        time.sleep(0.2)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return first, peak / 2**20


def move_near_the_end(data: Path, folder: Path) -> None:
    """To train that far would take weeks."""
    checkpoint, rounds = manifest.step_folder(folder, STEPS), -(-data.stat().st_size // BLOCK // Lines.lanes)
    content = manifest.read(checkpoint)
    content["progress"]["cursor"] |= {"place": [rounds - 1, [], 0], "at": 0}
    manifest.write(checkpoint, content)


if __name__ == "__main__":
    root = Path(sys.argv[1]).absolute() / "streaming"
    root.mkdir()
    write(root / "warm.jsonl", 10**5)
    run(root / "warm.jsonl", root / "warm", 1)  # the download, and the libraries' files
    print("| JSONL | Workers | To step 1, s | Peak memory, MiB | Resume near the end, s | Waiting for data |")
    print("|---|---|---|---|---|---|")
    for name, size in ("10 MB", 10**7), ("1 GB", 10**9), ("10 GB", 10**10):
        write(data := root / "train.jsonl", size)
        for workers in 0, 1:
            folder, setting = root / f"{size}-{workers}", f"data.workers={workers}"
            start, peak = run(data, folder, STEPS, setting)
            records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
            waited = sum(each["train/data_wait"] * each["train/seconds_per_step"] for each in records)
            share = waited / sum(each["train/seconds_per_step"] for each in records)
            move_near_the_end(data, folder)
            resume, _ = run(data, folder, STEPS + 1, setting)
            print(f"| {name} | {workers} | {start:.1f} | {peak:,.0f} | {resume:.1f} | {share:.1%} |", flush=True)
    shutil.rmtree(root)
