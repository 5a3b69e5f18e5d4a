"""samestep beside the Trainer on one GPU, with no network and no data. docs/benchmarks.md has the method.

Usage: python bench/gpu.py [--only WORKLOAD ...]
"""

import argparse
import contextlib
import gc
import importlib.util
import io
import itertools
import math
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import samestep
from samestep.configs.load import load
from samestep.launch.check import check
from samestep.trainer.step import devices

from peers import Peer, create_trainer  # isort: skip
from synthetic import SYNTHETIC, Synthetic  # isort: skip
from workloads import Workload, stage  # isort: skip

_MIB = 2**20
_DEFAULTS_SECONDS = 10  # the Trainer at its defaults may plan cuDNN's attention anew for every micro-batch


def matmul_peak(device: torch.device, size: int) -> float:
    """FLOP/s on large bf16 matrices."""
    matrix = torch.randn(size, size, device=device, dtype=torch.bfloat16)

    def rate() -> float:
        began = devices.Moment(device)
        for _ in range(10):
            matrix @ matrix
        return 10 * 2 * size**3 / began.seconds_until(devices.Moment(device))

    return max(rate() for _ in range(5))


@contextlib.contextmanager
def afresh(device: torch.device) -> Iterator[None]:
    """With nothing left on the card from the last contender, and without this one's output."""
    gc.collect()
    torch.get_device_module(device).empty_cache()
    torch.get_device_module(device).reset_peak_memory_stats()
    with contextlib.redirect_stdout(io.StringIO()):
        yield


def our_steps(settings: dict[str, Any], overrides: list[str], steps: int) -> tuple[list[float], int]:
    """The seconds of each step after the first, and the peak memory. The run is left before it saves."""
    with contextlib.closing(samestep.steps(settings, *overrides)) as reports:
        marks = [(time.perf_counter(), report.peak_bytes) for report in itertools.islice(reports, steps + 1)]
    return [end - start for (start, _), (end, _) in itertools.pairwise(marks)], marks[-1][1]


def trainer_seconds(workload: Workload, folder: Path, device: torch.device, steps: int, **spec: Any) -> float:
    """For the timed steps, or infinity if the micro-batch does not fit."""
    peer, tuned = Peer(workload, folder, spec | {"device": device.type}), spec.get("tuned")
    with afresh(device), devices.using(device, tf32=False) if tuned else contextlib.nullcontext():
        try:
            create_trainer(peer, math.inf if tuned else _DEFAULTS_SECONDS, save_strategy="no").train()
        except torch.OutOfMemoryError:
            return math.inf
    return sum(peer.seconds[1:]) * steps / len(peer.seconds[1:])


def measure(synthetic: Synthetic, folder: Path, device: torch.device, steps: int, peak_flops: float) -> dict[str, str]:
    workload, card = synthetic.write(folder, steps * synthetic.batch), torch.get_device_module(device)
    os.environ["SAMESTEP_CACHE"] = str(folder / "cache")
    settings, work = workload.settings(folder), stage(workload, folder, steps, folder)
    overrides = [f"data.train={folder / 'train.jsonl'}", "data.shuffle=false", "device=cuda", "precision=bf16"]
    with afresh(device):
        plan = check(load(settings, overrides), 1, 1)
        ours, peak = our_steps(settings, [*overrides, f"run.dir={folder / 'ours'}"], steps)
        slack = card.max_memory_reserved() - peak
    with afresh(device):
        singly, _ = our_steps(settings, [*overrides, f"run.dir={folder / 'singly'}", "batch.micro=1"], 1)
    with afresh(device):
        fused, _ = our_steps(settings, [*overrides, f"run.dir={folder / 'fused'}", "run.randomness=by_pass"], steps)
    pass_seconds = (singly[0] - ours[0]) / max(workload.batch - plan["geometry"]["train"]["micro_batches"], 1)
    tokens_per_second = work["tokens"] / sum(ours)

    defaults = trainer_seconds(workload, folder, device, steps, order="sequential", micro=min(8, workload.batch))
    tuned = min(
        trainer_seconds(workload, folder, device, steps, order="group_by_length", micro=micro, tuned=True)
        for micro in (workload.batch, workload.batch // 2)
    )
    return {
        "Tokens or audio s per s": f"{work['amount'] / sum(ours):,.0f}",
        "Times the tuned Trainer": f"{tuned / sum(ours):.2f}",
        "Times its defaults": f"{defaults / sum(ours):.2f}",
        "Price of keyed dropout": f"{sum(ours) / sum(fused) - 1:+.0%}",
        "Of matmul peak": f"{work['flops'] / sum(ours) / peak_flops:.0%}",
        "A pass, ms": f"{pass_seconds * 1000:.1f}",
        "A pass, tokens": f"{pass_seconds * tokens_per_second:,.0f}",
        "Predicted MiB": f"{(plan['peak_bytes'] - plan['memory']['runtime']) / _MIB:,.0f}",
        "Measured MiB": f"{peak / _MIB:,.0f}",
        "Allocator's slack, MiB": f"{slack / _MIB:,.0f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=list(SYNTHETIC), default=list(SYNTHETIC))
    parser.add_argument("--steps", type=int, default=20, help="timed steps")
    parser.add_argument("--tiny", action="store_true", help="tiny models, to try the benchmark itself")
    args = parser.parse_args()
    # The Trainer would spread over all the cards that it sees, and take a larger batch.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    if not devices.gpu_count():
        sys.exit("PyTorch sees no GPU. `make bench` measures on the CPU.")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    devices.prefer_expandable_segments()
    device = devices.gpu(0)
    peak_flops = matmul_peak(device, 64 if args.tiny else 8192)
    context = devices.total_bytes(device) - devices.available_bytes(device)
    print(f"{devices.name(device)}, torch {torch.__version__}: {peak_flops / 1e12:.0f} TFLOP/s in bf16.")
    print(f"Its context and any other process take {context / _MIB:,.0f} MiB.\n")

    names = [name for name in args.only if SYNTHETIC[name].task != "ctc" or importlib.util.find_spec("av")]
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            synthetic = SYNTHETIC[name].tiny() if args.tiny else SYNTHETIC[name]
            cells = {"Workload": name} | measure(synthetic, Path(folder), device, args.steps, peak_flops)
        if name == names[0]:
            print("|", " | ".join(cells), "|\n" + "|---" * len(cells) + "|")
        print("|", " | ".join(cells.values()), "|", flush=True)
    for name in sorted({*args.only} - {*names}):
        print(f"\n{name} was skipped, because it needs the av package.")


if __name__ == "__main__":
    main()
