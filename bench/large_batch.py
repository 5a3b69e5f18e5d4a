"""Peak memory of `embedding` with a small and a large global batch, at the same micro-batch.

Usage: python bench/large_batch.py DATA
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path


def peak_bytes(data: str, size: int) -> int:
    """Of a new process over two steps, so that the optimizer's state is there. On a CPU, its resident size."""
    with tempfile.TemporaryDirectory() as run:
        rows = f"data={{train: [{data}/scitldr/train.csv, {data}/scitldr/train.csv], eval: null, test: null}}"
        settings = f"data.input=[summary,text] data.max_length=64 batch.micro=8 batch.size={size} run.steps=2"
        settings += f" eval.best=null wandb.mode=disabled run.dir={run}"
        subprocess.run([sys.executable, "-m", "samestep", "train", "embedding", rows, *settings.split()], check=True)
        return int(json.loads(Path(run, "metrics.jsonl").read_text().splitlines()[-1])["memory/peak_bytes"])


if __name__ == "__main__":
    small, large = (peak_bytes(sys.argv[1], size) for size in (32, 1024))
    print(
        f"32 pairs: {small / 2**20:,.0f} MiB. 1,024 pairs: {large / 2**20:,.0f} MiB, {large / small:.2f} times as much."
    )
