"""samestep beside its peers, on the same rows, taking turns.

Usage: python bench/speed.py DATA_FOLDER [--device cuda] [--quick] [--only WORKLOAD ...]

The first round tries every setting of each peer, and later rounds keep the fastest. Each run is added to
the results file as it ends, and a run that is already there is not repeated. docs/benchmarks.md has the method.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from samestep.data.processes import cores
from samestep.launch.process import quieten_libraries

from contenders import Result, Spec, contenders  # isort: skip
from tables import chart, tables  # isort: skip
from workloads import WORKLOADS, stage  # isort: skip

_HERE = Path(__file__).parent


def command_of(name: str, spec: Spec, args: argparse.Namespace, folder: Path) -> list[str]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={args.ranks}", "--standalone"]
    torchrun += ["--local-addr=127.0.0.1"]
    if "peer" in spec:
        script = "peers.py" if spec["peer"] in ("trainer", "lightning", "bare") else "task_peers.py"
        return [
            *torchrun,
            str(_HERE / script),
            str(folder),
            json.dumps(spec | {"workload": name, "device": args.device}),
        ]
    (folder / "ours.yaml").write_text(json.dumps(WORKLOADS[name].settings(args.data)))
    words = [str(folder / "ours.yaml"), f"data.train={folder / 'train.jsonl'}", f"run.dir={folder / 'run'}"]
    words += [f"device={args.device}", "data.shuffle=false", "log.every=1", f"run.epochs={WORKLOADS[name].epochs}"]
    words += [f"batch.micro={spec.get('micro', 'auto')}", "precision=bf16" if args.device == "cuda" else "seed=0"]
    return [sys.executable, "-m", "samestep", "train", *words, f"--gpus={args.ranks}"]


def measure(name: str, spec: Spec, args: argparse.Namespace, folder: Path, first_step_only: bool = False) -> Result:
    for stale in (folder / "run", folder / "cache/frozen"):  # a job pays for its own frozen outputs
        shutil.rmtree(stale, ignore_errors=True)
    (folder / "peaks.jsonl").write_text("")
    env = os.environ | {"OMP_NUM_THREADS": str(max(cores() // args.ranks, 1)), "SAMESTEP_CACHE": str(folder / "cache")}
    env |= {"GLOO_SOCKET_IFNAME": "lo"}
    command = command_of(name, spec, args, folder) + ["run.steps=1"] * first_step_only
    began, ends, output = time.perf_counter(), [], []
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        for line in process.stdout or ():
            output.append(line)
            if line.startswith("step "):
                ends.append(time.perf_counter() - began)
    job = time.perf_counter() - began
    if process.returncode:
        raise SystemExit(f"{' '.join(command)} failed:\n{''.join(output)[-3000:]}")
    log = folder / ("peaks.jsonl" if "peer" in spec else "run/metrics.jsonl")
    records = [json.loads(line) for line in log.read_text().splitlines()]
    seconds = ends[-1] - ends[0] + records[0]["train/seconds_per_step"] * WORKLOADS[name].head_only
    return {"seconds": seconds, "job": job, "first": ends[0], "peak": max(r["memory/peak_bytes"] for r in records)}


def matmul_peak(args: argparse.Namespace) -> float:
    """FLOP/s of all ranks, on large matrices."""
    cuda = args.device == "cuda"
    torch.set_num_threads(max(cores() // args.ranks, 1) * args.ranks)
    a = torch.randn(size := 8192 if cuda else 2048, size, device=args.device).to(
        torch.bfloat16 if cuda else torch.float
    )

    def rate() -> float:
        began = time.perf_counter()
        (a @ a)[0, 0].item()
        return 2 * size**3 / (time.perf_counter() - began)

    return float(max(rate() for _ in range(8)) * (args.ranks if cuda else 1))


def hardware(cuda: bool) -> str:
    if cuda:
        return str(torch.cuda.get_device_name())
    return f"{torch.cpu.get_capabilities()['cpu_name']} with {torch.backends.cpu.get_cpu_capability()}"


def setup_of(args: argparse.Namespace) -> list[object]:
    """Only runs that have the same are compared."""
    return [args.device, args.ranks, args.steps]


def run_workload(name: str, args: argparse.Namespace, results: list[Result], folder: Path) -> None:
    cuda, workload = args.device == "cuda", WORKLOADS[name]
    steps = args.steps or (50 if cuda else workload.steps)
    work = stage(workload, args.data, steps, folder) | {"on": hardware(cuda)}
    work["cold"] = measure(name, {}, args, folder, first_step_only=True)["first"]  # and now the caches are warm
    for turn in range(args.rounds):
        for contender, spec in contenders(name, turn, args.ranks, cuda, results):
            run = {"workload": name, "contender": contender, "spec": spec, "round": turn, "setup": setup_of(args)}
            if contender in args.without or any(run.items() <= result.items() for result in results):
                continue
            results.append(result := run | work | {"peak_flops": matmul_peak(args)} | measure(name, spec, args, folder))
            with args.results.open("a") as file:
                file.write(json.dumps(result) + "\n")
            print(f"{name}, {contender} {spec}: {result['seconds']:.1f} s of {result['job']:.1f} s", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--ranks", type=int, default=min(torch.cuda.device_count() or 2, 2))
    parser.add_argument("--steps", type=int, help="timed steps (default: 50 on GPUs; on CPU 10, and 5 for speech)")
    parser.add_argument("--rounds", type=int, default=3, help="0 only shows the results so far")
    parser.add_argument("--quick", action="store_true", help="one round of classification")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--without", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument("--results", type=Path, default=Path("runs/bench/results.jsonl"))
    args = parser.parse_args()
    if args.quick:
        args.only, args.rounds, args.steps = ["classification"], 1, args.steps or 2
    quieten_libraries()
    args.results.parent.mkdir(parents=True, exist_ok=True)
    results = [json.loads(line) for line in args.results.read_text().splitlines()] if args.results.exists() else []
    results = [result for result in results if result["setup"] == setup_of(args)]
    for name in args.only if args.rounds else ():
        with tempfile.TemporaryDirectory() as folder:
            run_workload(name, args, results, Path(folder))
    print(tables(results))
    chart(results, args.results.with_suffix(".svg"))


if __name__ == "__main__":
    main()
