"""Kill a run at random moments, damage its checkpoints, and compare its end with an undisturbed run's.

Usage: python bench/chaos.py [--kills 100] [--seed 0]
       python bench/chaos.py --histories 50 [--seed 0]    (as root: of nodes that go and come, see lost_nodes.py)
"""

import argparse
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import lost_nodes
import psutil
import torch
from torch import nn

import samestep

KILLS_PER_RUN = 10


class Regression(samestep.Task):
    """Dropout on, and a state of 13 MB, so that a save takes long enough to be hit."""

    def dataset(self, split: str) -> Any:
        points = torch.randn(100, 32)
        return torch.utils.data.TensorDataset(points, points.sin()) if split != "test" else None

    def model(self) -> nn.Module:
        return nn.Sequential(
            nn.Linear(32, 1024), nn.GELU(), nn.Dropout(0.2), nn.Linear(1024, 1024), nn.Linear(1024, 32)
        )

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        time.sleep(0.01)
        return nn.functional.mse_loss(model(batch[0]), batch[1], reduction="sum")


class Run:
    def __init__(self, folder: Path, steps: int) -> None:
        self.folder, self.steps, config = folder, steps, folder.with_suffix(".yaml")
        settings = {
            "task": f"{Path(__file__).resolve()}:Regression",
            "batch": {"size": 16, "micro": 4, "by_speed": False},
            "run": {"dir": str(folder), "steps": steps, "restarts": 100},
            "log": {"every": 1},
            "checkpoint": {"every": 2, "keep": 3},
            "wandb": {"mode": "disabled"},
        }
        config.write_text(json.dumps(settings))
        self.command = [sys.executable, "-m", "samestep", "train", str(config), "--cpu", "--gpus", "2"]
        self.output = folder.with_suffix(".out")
        self.start()

    def start(self) -> None:
        with self.output.open("a") as output:
            self.launcher = subprocess.Popen(self.command, stdout=output, stderr=output)

    def wait_until(self, condition: Any) -> None:
        deadline = time.monotonic() + 120
        while not condition():
            if self.launcher.poll() is not None or time.monotonic() > deadline:
                self.launcher.kill()
                raise SystemExit(f"The run ended or hung:\n{self.output.read_text()[-3000:]}")
            time.sleep(0.002)

    def workers(self) -> list[psutil.Process]:
        return [worker for torchrun in psutil.Process(self.launcher.pid).children() for worker in torchrun.children()]

    def saving(self) -> bool:
        return any(self.folder.glob("checkpoints/.*.partial"))

    def end(self) -> tuple[bytes, list[Any]]:
        """The weights and the training records."""
        if self.launcher.wait(timeout=300):
            raise SystemExit(f"The run failed:\n{self.output.read_text()[-3000:]}")
        records = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        losses = [(record["step"], record.get("train/loss"), record.get("eval/loss")) for record in records]
        return (self.folder / "model" / "model.safetensors").read_bytes(), losses


def strike(run: Run, rng: random.Random, tally: Counter[str]) -> None:
    """One kill: while starting, at a random time in training, or while a checkpoint is being written."""
    moment, seen = rng.choice(["starting", "training", "training", "saving", "saving"]), run.output.stat().st_size
    run.wait_until(lambda: len(run.workers()) == 2)
    if moment != "starting":
        run.wait_until(lambda: b"\nstep " in run.output.read_bytes()[seen:])
    time.sleep(rng.uniform(0.5, 2) if moment == "starting" else rng.uniform(0, 0.3))
    if moment == "saving":
        run.wait_until(run.saving)
    workers, victim = run.workers(), rng.choice(["worker", "launcher"])
    os.kill(rng.choice(workers).pid if victim == "worker" else run.launcher.pid, 9)
    tally[f"{victim} killed while {moment}"] += 1
    deadline = time.monotonic() + 60
    while any(map(alive, workers)):
        if time.monotonic() > deadline:
            raise SystemExit("A worker outlived the kill.")
        time.sleep(0.01)
    if victim == "launcher":
        run.launcher.wait()
        damage(run.folder, rng, tally)
        run.start()


def alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def damage(folder: Path, rng: random.Random, tally: Counter[str]) -> None:
    """Harm the newest checkpoint, as long as an unharmed one is left."""
    whole = [path for path in sorted(folder.glob("checkpoints/step-*")) if not (path / "harmed").exists()]
    if len(whole) < 2:
        return
    file, harm = rng.choice(sorted(whole[-1].iterdir())), rng.choice(["cut short", "deleted", "bit flipped", "emptied"])
    content = bytearray(file.read_bytes())
    if harm == "deleted":
        file.unlink()
    elif harm == "emptied":
        shutil.rmtree(whole[-1])
        whole[-1].mkdir()
    elif harm == "cut short":
        file.write_bytes(content[: len(content) // 2])
    else:
        content[rng.randrange(len(content))] ^= 1
        file.write_bytes(content)
    (whole[-1] / "harmed").touch()
    tally[f"checkpoint {harm}"] += 1


def chaos(kills: int, seed: int, scratch: Path) -> Counter[str]:
    rng, tally, steps = random.Random(seed), Counter[str](), 14 * min(kills, KILLS_PER_RUN) + 6
    expected = Run(scratch / "straight", steps).end()
    for done in range(0, kills, KILLS_PER_RUN):
        run = Run(scratch / f"chaos-{done}", steps)
        for _ in range(min(KILLS_PER_RUN, kills - done)):
            strike(run, rng, tally)
        if run.end() != expected:
            raise SystemExit(f"The run in {run.folder} ended with other weights or records than the straight run.")
        tally["runs that ended bit for bit as the straight run"] += 1
        print(f"{min(done + KILLS_PER_RUN, kills)} kills survived", flush=True)
    return tally


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--histories", type=int)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run = lost_nodes.histories if args.histories else chaos
        for what, count in sorted(run(args.histories or args.kills, args.seed, Path(scratch)).items()):
            print(f"{count:4}  {what}")
