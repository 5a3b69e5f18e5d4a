"""Whole jobs beside their peers, from the command on and with an empty cache. docs/benchmarks.md has the method.

Usage: python bench/jobs.py DATA_FOLDER [--only JOB ...] [--rows N]
"""

import argparse
import csv
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from samestep.launch.process import quieten_libraries

from speed import our_run, peer_run  # isort: skip
from turns import Timed, in_turns  # isort: skip
from workloads import WORKLOADS, stage  # isort: skip

Row = tuple[str, float, float, str]  # the job, samestep's seconds, the peer's, and a remark
_NEW_TOKENS = 64
_PEERS_BATCHES = {
    "answers": (16, 48),
    "summaries": (16, 32),
    "transcripts": (16,),
    "evaluation": (8,),
}  # the best counts


def first_step(name: str, data: Path, folder: Path, _: int) -> Iterator[Row]:
    """Step 1 has the shortest rows, so nearly all of the time is the start."""
    stage(WORKLOADS[name], data, 10, folder)
    for cache in "cold", "warm":
        shutil.rmtree(folder / "ours", ignore_errors=True)
        ours, theirs = our_run(name, data, folder), peer_run(name, folder)
        in_turns(ours, theirs, steps=1)
        yield f"{name}, to the end of step 1, {cache}", ours.steps[0], theirs.steps[0], ""


def epoch(data: Path, folder: Path, _: int) -> Iterator[Row]:
    steps = stage(WORKLOADS[name := "classification"], data, 1000, folder, warm_up=False)["steps"]
    ours, theirs = our_run(name, data, folder, "--gpus=2"), peer_run(name, folder, 2)
    in_turns(ours, theirs, cores=2)
    yield "classification, one epoch on 2 ranks", ours.seconds, theirs.seconds, f"{steps} steps"


def _table(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(map(json.loads, file) if path.suffix == ".jsonl" else csv.DictReader(file))


def _inference(job: str, data: Path, count: int) -> tuple[str, str, list[dict[str, Any]]]:
    """The task, the model and the rows."""
    if job == "answers":
        rows = _table(data / "dolly/test.jsonl")
        system = {"role": "system", "content": " ".join(row["context"] for row in rows[-40:])[:900]}
        asked = ({"role": "user", "content": f"{row['instruction']} Be brief."} for row in rows[:count])
        return "causal_lm", WORKLOADS["lora"].model, [{"text": [system, question]} for question in asked]
    if job == "summaries":
        rows = _table(data / "scitldr/test.csv")[:count]
        return "seq2seq", "google/flan-t5-small", [{"text": f"summarize: {row['text']}"} for row in rows]
    if job == "transcripts":
        rows = _table(data / "librispeech/train.csv")[:count]
        return "speech_seq2seq", "openai/whisper-tiny", [{"text": str(data / "librispeech" / r["audio"])} for r in rows]
    rows = _table(data / "stackexchange-en/train.csv")[: 4 * count]
    labelled = [{"text": row["text"], "label": ("NEGATIVE", "POSITIVE")[at % 2]} for at, row in enumerate(rows)]
    return "classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english", labelled


def our_inference(job: str, data: Path, folder: Path, count: int, *overrides: str) -> Timed:
    """It writes the rows into the folder."""
    task, model, rows = _inference(job, data, count)
    (path := folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    files = {"eval": str(path)} if task == "classification" else {"test": str(path), "max_target_length": _NEW_TOKENS}
    config = {"task": task, "model": {"name": model}, "data": files | {"input": "text"}}
    config |= {"options": {"language": "en"} if job == "transcripts" else {}, "run": {"dir": str(folder / "ours")}}
    (folder / "ours.yaml").write_text(json.dumps(config))
    words = ["eval" if "eval" in files else "predict", str(folder / "ours.yaml"), "--cpu", *overrides]
    return Timed([sys.executable, "-m", "samestep", *words], {"SAMESTEP_CACHE": str(folder / "cache")})


def inference(job: str, data: Path, folder: Path, count: int) -> Iterator[Row]:
    task, model, rows = _inference(job, data, count)
    ours, path = our_inference(job, data, folder, count), folder / "rows.jsonl"
    peer = Path(__file__).with_name("inference_peers.py")
    line = [sys.executable, str(peer), task, model, str(path), str(_NEW_TOKENS)]
    theirs = {batch: Timed([*line, str(batch)]) for batch in _PEERS_BATCHES[job]}
    in_turns(ours, *theirs.values())
    best = min(theirs, key=lambda batch: theirs[batch].seconds)
    wanted = json.loads(path.with_suffix(".json").read_text())
    if task == "classification":
        remark = f"the loss differs by {abs(_table(folder / 'ours/metrics.jsonl')[-1]['eval/loss'] / wanted - 1):.0e}"
    else:
        found = [row["prediction"].strip() for row in _table(folder / "ours/predictions.jsonl")]
        remark = f"{sum(own == other.strip() for own, other in zip(found, wanted, strict=True))} are the same"
    yield f"{job}, {len(rows)} rows", ours.seconds, theirs[best].seconds, f"batches of {best}; {remark}"


JOBS: dict[str, Callable[[Path, Path, int], Iterator[Row]]] = {
    **{f"start-{name}": partial(first_step, name) for name in ("lora", "dpo", "classification")},
    **{name: partial(inference, name) for name in ("answers", "summaries", "transcripts", "evaluation")},
    "epoch": epoch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).absolute())
    parser.add_argument("--only", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--rows", type=int, default=96, help="that generate. A classifier gets 4 times as many")
    args = parser.parse_args()
    quieten_libraries()
    print("| Job | samestep, s | The peer, s | Lead | Remark |\n" + "|---" * 5 + "|")
    for name in args.only:
        with tempfile.TemporaryDirectory() as folder:
            for job, ours, theirs, remark in JOBS[name](args.data, Path(folder), args.rows):
                print(f"| {job} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.2f} | {remark} |", flush=True)


if __name__ == "__main__":
    main()
