"""Two ranks, of which one shares its core with a busy process: steps per second with an even cut, and with samestep's.

Usage: python bench/uneven.py [--steps 60] [--rounds 3] [key=value ...]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

import samestep

_SETTLED = 24  # steps


class Encoder(samestep.Task):
    """Four transformer blocks with dropout, on rows of 64 tokens."""

    def dataset(self, split: str) -> Any:
        points = torch.randn(2048, 64, 128)
        return torch.utils.data.TensorDataset(points, points.sin()) if split == "train" else None

    def size(self, example: Any) -> samestep.Size:
        return samestep.Size(length=64, terms=64)

    def model(self) -> nn.Module:
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", batch_first=True) for _ in range(4))
        )

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return nn.functional.mse_loss(model(batch[0]), batch[1], reduction="sum")


def as_rank(folder: str, steps: int, overrides: list[str]) -> None:
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[int(os.environ["RANK"])]})
    settings = {"device": "cpu", "batch": {"size": 48}, "run": {"dir": folder, "steps": steps}, "log": {"every": 1}}
    samestep.train(settings, "wandb.mode=disabled", "optim={name: sgd, lr: 0.003}", *overrides, task=Encoder)


def timed(scratch: Path, steps: int, is_even: bool, is_slowed: bool, overrides: list[str]) -> tuple[float, Any, str]:
    """Seconds a step, the weights, and what the log says of the ranks."""
    folder, core = Path(tempfile.mkdtemp(dir=scratch)), sorted(os.sched_getaffinity(0))[1]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    command += [__file__, f"--rank-of={folder}", f"--steps={steps}", *["batch.by_speed=false"] * is_even, *overrides]
    # In a session of its own, as torchrun's workers are. Linux shares a core evenly among sessions.
    busy = [sys.executable, "-c", f"import os\nos.sched_setaffinity(0, {{{core}}})\nwhile {is_slowed}: pass"]
    with subprocess.Popen(busy, start_new_session=True) as other:
        try:
            output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        finally:
            other.kill()
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    tensors = load_file(folder / "model/model.safetensors")
    said = " ".join(line for line in output.splitlines() if "fewer rows" in line or "even again" in line)
    seconds = statistics.fmean(record["train/seconds_per_step"] for record in records[_SETTLED:] or records)
    return seconds, torch.cat([tensors[name].flatten() for name in sorted(tensors)]), said


def main(steps: int, rounds: int, overrides: list[str]) -> None:
    with tempfile.TemporaryDirectory() as name:
        start = timed(scratch := Path(name), 1, True, False, [*overrides, "optim.lr=0"])[1]
        seconds, _, said = timed(scratch, steps, False, False, overrides)
        print(f"Even hardware: {seconds:.3f} s a step. {said or 'The cut stays as it is.'}")
        for _ in range(rounds):
            even, before, _ = timed(scratch, steps, True, True, overrides)
            own, after, said = timed(scratch, steps, False, True, overrides)
            error = (after - before).norm() / (before - start).norm()
            print(
                f"{even:.3f} s against {own:.3f} s: {even / own:.2f} times as fast, update within {error:.1e}. {said}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        as_rank(args.rank_of, args.steps, args.overrides)
    else:
        main(args.steps, args.rounds, args.overrides)
