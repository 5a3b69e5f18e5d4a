"""Stock checkpoints on real data, through the launcher: on the stand-in GPU in bf16, and on the CPU in fp32.

The models are downloaded first. The runs then find the hub unreachable.

Usage: python bench/stand_in.py DATA_FOLDER
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from samestep.data.hub import ModelFiles

_STAND_IN = Path(__file__).parents[1] / "tests/standin"
_STEPS = 8

#: The model, the ranks, the recipe, the data's folder and file, and further settings.
_JOBS = [
    (
        "sentence-transformers/all-MiniLM-L6-v2",
        4,
        "classification",
        "stackexchange-en/train.csv",
        ["model.config={hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}", "optim.lr=2e-4"],
    ),
    (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        2,
        "causal_lm",
        "dolly/train.jsonl",
        ["model.lora.rank=16", "data={input: [instruction, context], target: response}", "batch.size=8"],
    ),
]


def losses(words: list[str], env: dict[str, str]) -> list[float]:
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "samestep", "train", *words, f"run={{dir: {run}, steps: {_STEPS}}}"]
        subprocess.run(command, env=os.environ | env, check=True, stdout=sys.stderr)
        return [json.loads(line)["train/loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def main(data: Path) -> None:
    for model, ranks, recipe, file, settings in _JOBS:
        ModelFiles(model).folder(weights=True)
        words = [recipe, f"model.name={model}", f"data={{train: {data / file}, eval: null, test: null}}", *settings]
        words += ["data.max_length=128", "eval.best=null", "log.every=1", "wandb.mode=disabled"]
        with socket.create_server(("127.0.0.1", 0)) as silent:  # it never answers, like a firewall that drops packets
            no_hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
            on_gpus = losses([*words, "precision=bf16", f"--gpus={ranks}"], no_hub | {"PYTHONPATH": str(_STAND_IN)})
            on_cpu = losses([*words, "--cpu"], no_hub)
        worst = max(abs(got / expected - 1) for got, expected in zip(on_gpus, on_cpu, strict=True))
        print(f"{model}: the losses differ by at most {worst:.2%}")
        for name, values in (f"{ranks} stand-in GPUs, bf16", on_gpus), ("CPU, fp32", on_cpu):
            print(f"  {name:24}", *(f"{value:.4f}" for value in values))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
