"""Training steps of samestep beside those of the best peer, on the same rows. docs/benchmarks.md has the method.

Usage: python bench/speed.py DATA_FOLDER [--only WORKLOAD ...] [--steps N] [--seed N] [KEY=VALUE ...]
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean

from samestep.launch.process import quieten_libraries

from turns import Timed, in_turns  # isort: skip
from workloads import BEST_PEERS, MAIN, WORKLOADS, stage  # isort: skip

_NAMES = {"trainer": "Trainer", "sft": "TRL", "dpo": "TRL", "sentence_transformers": "sentence-transformers"}


def peer_run(name: str, folder: Path, ranks: int = 1) -> Timed:
    """The best peer, on the rows that are staged in the folder."""
    spec = BEST_PEERS[name] | {"workload": name, "device": "cpu", "tuned": True}
    script = Path(__file__).with_name("peers.py" if spec["peer"] in ("trainer", "bare") else "task_peers.py")
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--standalone", "--local-addr=127.0.0.1"]
    return Timed([sys.executable, *torchrun * (ranks > 1), str(script), str(folder), json.dumps(spec)])


def our_run(name: str, data: Path, folder: Path, *overrides: str) -> Timed:
    (folder / "ours.yaml").write_text(json.dumps(WORKLOADS[name].settings(data)))
    words = [str(folder / "ours.yaml"), f"data.train={folder / 'train.jsonl'}", f"run.dir={folder / 'ours'}"]
    words += ["device=cpu", "data.shuffle=false", "log.every=1", f"run.epochs={WORKLOADS[name].epochs}", *overrides]
    words += ["checkpoint.every=1000000"]  # or it would save by the clock, which runs in the other's turns too
    return Timed([sys.executable, "-m", "samestep", "train", *words], {"SAMESTEP_CACHE": str(folder / "cache")})


def _peak(log: Path) -> str:
    return f"{max(json.loads(line)['memory/peak_bytes'] for line in log.read_text().splitlines()) / 2**30:.1f}"


def measure(name: str, args: argparse.Namespace, folder: Path) -> float:
    """Print the workload's row, and return samestep's lead."""
    workload, spec, ranks = WORKLOADS[name], BEST_PEERS[name], 2 if name.startswith("equal") else 1
    work = stage(workload, args.data, args.steps or workload.steps, folder, args.seed)
    words = [f"--gpus={ranks}", *[f"batch.micro={spec['micro']}"] * (name == "equal-micro"), *args.overrides]
    runs = our_run(name, args.data, folder, *words), peer_run(name, folder, ranks)
    in_turns(*runs, cores=ranks, steps=work["steps"] + (not workload.head_only))
    # A frozen encoder's cache is filled from the first step on, so there the start counts too.
    ours, theirs = (run.steps[-1] - run.steps[0] * (not workload.head_only) for run in runs)
    peer = f"{_NAMES.get(spec['peer'], 'bare DDP')} ({spec['order']}, {spec['micro']})"
    rates = [f"{work['amount'] / seconds:,.{1 if workload.task == 'ctc' else 0}f}" for seconds in (ours, theirs)]
    peaks = _peak(folder / "ours/metrics.jsonl"), _peak(folder / "peaks.jsonl")
    print("|", " | ".join([name, peer, *rates, f"{theirs / ours:.2f}", " and ".join(peaks)]), "|", flush=True)
    return theirs / ours


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("overrides", nargs="*", help="of samestep's config")
    parser.add_argument("--only", nargs="+", choices=list(WORKLOADS), default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, help="timed steps (default: 5, and 3 for speech)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the rows")
    args, leads = parser.parse_intermixed_args(), {}
    quieten_libraries()
    print("| Workload | Best peer | samestep, per s | The peer, per s | Lead | Peaks, GiB |\n" + "|---" * 6 + "|")
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            leads[name] = measure(name, args, Path(folder))
    if main_leads := [lead for name, lead in leads.items() if name in MAIN]:
        print(f"\nGeometric mean of {len(main_leads)}: {geometric_mean(main_leads):.2f}")


if __name__ == "__main__":
    main()
