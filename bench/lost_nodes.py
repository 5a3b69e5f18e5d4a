"""For chaos.py: a run on three nodes loses one at a seeded moment, gains it again, and has to end as on one rank."""

import json
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from network import NET, Network, wait_for
from safetensors.torch import load_file
from torch import nn

import samestep

STEPS = 60
TOLERANCE = 1e-5
SAMESTEP = [sys.executable, "-m", "samestep"]


class Regression(samestep.Task):
    """Dropout on, and a state of 8 MB, so that a save takes long enough to be hit."""

    def dataset(self, split: str) -> Any:
        points = torch.randn(100, 32)
        return torch.utils.data.TensorDataset(points, points.sin()) if split == "train" else None

    def model(self) -> nn.Module:
        layers = nn.Linear(32, 1024), nn.GELU(), nn.Dropout(0.2), nn.Linear(1024, 1024), nn.Linear(1024, 32)
        return nn.Sequential(*layers)

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        return nn.functional.mse_loss(model(batch[0]), batch[1], reduction="sum")

    def after_step(self, model: nn.Module, step: int) -> None:
        """The last steps wait for the node that comes back."""
        if os.path.exists("hold"):
            time.sleep(0.05 if step < STEPS // 3 else 1.5)


def write_config(folder: Path) -> None:
    settings = {
        "task": f"{Path(__file__).resolve()}:Regression",
        "device": "cpu",
        "batch": {"size": 17},
        "optim": {"name": "sgd", "lr": 0.003, "momentum": 0.9},
        "run": {"dir": "run", "steps": STEPS},
        "log": {"every": 1},
        "checkpoint": {"every": 3},
        "wandb": {"mode": "disabled"},
    }
    folder.mkdir()
    (folder / "config.yaml").write_text(json.dumps(settings))


def records(path: Path) -> list[dict[str, Any]]:
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def result_of(run: Path) -> tuple[torch.Tensor, torch.Tensor]:
    """The losses and the weights."""
    tensors = load_file(run / "model/model.safetensors")
    losses = torch.tensor([record["train/loss"] for record in records(run / "metrics.jsonl")], dtype=torch.float64)
    return losses, torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def history(seed: int, folder: Path) -> list[str]:
    """Live through one, and say what it was. Every third is under a plain torchrun."""
    rng, is_torchrun = random.Random(seed), seed % 3 == 2
    write_config(folder)
    os.chdir(folder)
    Path("hold").touch()
    with Network(3) as network, open("output", "w") as output:
        victim, moment = rng.choice(network.names), rng.choice(["training", "saving"])
        keeper = rng.choice([name for name in network.names if name != victim])  # of torchrun's rendezvous
        options: dict[str, Any] = {"stdout": output, "stderr": output, "env": {"OMP_NUM_THREADS": "1"}}

        def agent(name: str) -> Any:
            timing = f"--rdzv-conf=is_host={int(name == keeper)},last_call_timeout=6,keep_alive_interval=2"
            meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={NET}.{keeper[-1]}:29400", "--rdzv-id=1", timing]
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3", *meeting]
            return network.start([*torchrun, "-m", "samestep", "train", "config.yaml"], name, **options)

        def trains_on(ranks: int, steps: int) -> None:
            def has_gone_on() -> bool:
                *_, start = [{"hardware": ""}, *records(Path("run/starts.jsonl"))]
                taken = len(records(Path("run/metrics.jsonl")))
                return str(start["hardware"]).startswith(f"{ranks} cpu") and taken >= int(start["step"]) + steps

            wait_for(has_gone_on, 200)

        if is_torchrun:
            launchers = {name: agent(name) for name in network.names}
        else:
            command = [*SAMESTEP, "train", "config.yaml", "--hosts", ",".join(network.names), "--nodes", "2:3"]
            launchers = {"front": network.start(command, **options)}
        trains_on(3, rng.randint(1, 10))
        if moment == "saving":
            wait_for(lambda: any(Path("run/checkpoints").glob(".step-*.partial/rank-*")), 60, 0.001)
        else:
            time.sleep(rng.uniform(0, 0.2))
        network.power_off(victim)
        trains_on(2, rng.randint(1, 5))
        network.boot(victim)
        launchers |= {victim: agent(victim)} if is_torchrun else {}
        trains_on(3, 1)
        Path("hold").unlink()
        if any(launcher.wait(200) for launcher in launchers.values()):
            raise RuntimeError("A launcher has failed.")
    return [f"{'torchrun' if is_torchrun else '--hosts'}: a node was lost while {moment}", f"{victim} was lost"]


def histories(count: int, seed: int, scratch: Path) -> Counter[str]:
    ends = []
    for name, settings in ("untrained", ["optim.lr=0", "run.steps=1"]), ("straight", []):
        write_config(scratch / name)
        subprocess.run(
            [*SAMESTEP, "train", "config.yaml", *settings], cwd=scratch / name, check=True, capture_output=True
        )
        ends.append(result_of(scratch / name / "run"))
    (_, start), (losses, weights), tally, worst = *ends, Counter[str](), [0.0, 0.0]
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as pool:  # each mostly waits
        futures = {at: pool.submit(history, at, scratch / str(at)) for at in range(seed, seed + count)}
        for at, future in futures.items():
            try:
                tally.update(future.result())
            except (RuntimeError, TimeoutError, subprocess.TimeoutExpired) as error:
                print(f"History {at} failed with {error!r}:\n{(scratch / str(at) / 'output').read_text()[-6000:]}")
                tally["HISTORIES THAT FAILED"] += 1
                continue
            own_losses, own_weights = result_of(scratch / str(at) / "run")
            errors = [
                (own_losses / losses - 1).abs().max().item(),
                ((own_weights - weights).norm() / (weights - start).norm()).item(),
            ]
            worst = list(map(max, worst, errors))
            tally[
                "histories that ended as one undisturbed rank" if max(errors) < TOLERANCE else "HISTORIES THAT DIFFER"
            ] += 1
            print(f"history {at}: losses within {errors[0]:.1e}, the update within {errors[1]:.1e}", flush=True)
    print(f"At worst, losses within {worst[0]:.1e} and the update within {worst[1]:.1e}")
    return tally
