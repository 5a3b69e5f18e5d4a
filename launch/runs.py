"""The runs under a folder: finding them, their status, and stopping one. Nothing here imports torch."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from samestep.configs import Failure, Refusal
from samestep.launch import slurm
from samestep.trainer.checkpoint.manifest import newest_manifest
from samestep.trainer.export.directory import read_note
from samestep.trainer.logs import status
from samestep.trainer.logs.status import Status
from samestep.trainer.logs.terminal import harmless, say
from samestep.wording import listed, show_seconds

_OF_A_RUN = {"base", "checkpoints", "logs", "model", "precomputed", "predictions", "samples", "slurm", "tensorboard"}
_NO_RUNS = {"wandb", "mlruns", "node_modules", "site-packages", "__pycache__"}
_DEPTH = 4
_REASON = 160  # characters


def is_run(folder: Path) -> bool:
    return (folder / status.FILE).is_file() or (folder / "starts.jsonl").is_file()


def find(folder: Path, depth: int = _DEPTH) -> Iterator[Path]:
    """The runs at or under a folder, in the order of their names."""
    if is_own := is_run(folder):
        yield folder
    try:
        entries = [entry.name for entry in os.scandir(folder) if entry.is_dir()] if depth else []
    except OSError:  # another user's
        return
    for name in sorted({*entries} - _NO_RUNS - (_OF_A_RUN if is_own else set())):
        if not name.startswith("."):
            yield from find(folder / name, depth - 1)


def statuses(runs: Sequence[Path]) -> list[Status]:
    """With one question to SLURM for all, since a job may wait in its queue, or may have ended without a word."""
    found = [status.current(run) or _of_files(run) for run in runs]
    jobs = slurm.job_states({each.job for each in found if each.job and each.state != "finished"})
    return [each if jobs is None else _with_job(each, run, jobs) for each, run in zip(found, runs, strict=True)]


def _of_files(run: Path) -> Status:
    """The status of a run that has written none, by its newest checkpoint."""
    if not (stored := newest_manifest(run)):
        return Status("stopped")
    progress, metric = stored["progress"], stored["config"]["eval"]["best"]
    is_finished = read_note(run / "model").get("latest") == progress["step"] and (
        progress["step"] >= stored["steps"] or progress["evals_since_best"] == stored["config"]["eval"]["patience"]
    )
    best = progress["best_step"] and {"metric": metric, "value": progress["best_value"], "step": progress["best_step"]}
    state: Any = "finished" if is_finished else "stopped"
    return Status(state, progress["step"], stored["steps"], metrics=progress["metrics"], best=best)


def _with_job(known: Status, run: Path, jobs: dict[str, str]) -> Status:
    if not known.job or known.state in ("finished", "running"):
        return known
    if jobs.get(known.job, "").startswith(("PENDING", "REQUEUE", "CONFIGURING")):
        return replace(known, state="queued", reason=None)
    if known.state == "queued" and known.job not in jobs:
        log = run / "logs" / f"slurm-{known.job}.log"
        if (now := status.current(run)) and now.state != "queued":  # it has ended since the first look
            return now
        last = "".join(log.read_text("utf-8", "replace").strip().splitlines()[-1:]) if log.is_file() else ""
        return replace(known, state="failed", reason=f"Its job ended before the run began. {last}".strip())
    return known


def as_json(runs: Sequence[Path], found: Sequence[Status]) -> str:
    facts = [{"run": str(run)} | asdict(known) for run, known in zip(runs, found, strict=True)]
    shown = [
        {key: value for key, value in each.items() if key not in ("process", "launcher", "was_finished")}
        for each in facts
    ]
    return json.dumps(json.loads(json.dumps(shown), parse_constant=lambda _: None))  # JSON has no NaN


def as_table(names: Sequence[str], found: Sequence[Status]) -> str:
    """A line for each run, and below it why it failed."""
    rows = [["run", "state", "step", "left", "loss", "last eval", "best", "where"]]
    rows += [[_line(cell) for cell in (name, *_cells(each))] for name, each in zip(names, found, strict=True)]
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    lines = [
        "  ".join(cells).rstrip()
        for cells in zip(*([c.ljust(max(map(len, of))) for c in of] for of in columns), strict=True)
    ]
    reasons = ["", *(f"\n    {short_reason(each.reason)}" if each.reason else "" for each in found)]
    return "\n".join(line + reason for line, reason in zip(lines, reasons, strict=True))


def _cells(known: Status) -> list[str]:
    metrics = [f"{name} {value:.4g}" for name, value in known.metrics.items() if name.rpartition("/")[2] != "count"]
    return [
        known.state,
        f"{known.step}/{known.steps}" if known.steps else "",
        show_seconds(known.seconds_left) if known.seconds_left is not None else "",
        f"{known.loss:.4g}" if known.loss is not None else "",
        listed(metrics, 3),
        "{metric} {value:.4g} at {step}".format_map(known.best) if known.best else "",
        f"job {known.job}" if known.job else listed(known.hosts, 3),
    ]


def _line(text: str) -> str:
    return " ".join(harmless(text).split())


def short_reason(reason: str) -> str:
    """Of a traceback, the error. Of a message, its start."""
    before, is_traceback, after = reason.rpartition("Traceback (most recent call last):")
    if is_traceback:
        rank = before.partition("\n")[0] if before.startswith("Rank") else ""
        reason = rank + " " + next((line for line in after.splitlines() if line[:1].strip()), "")
    return (text := _line(reason))[:_REASON] + "..." * (len(text) > _REASON)


def stop(folder: Path) -> None:
    """Stop a run, or all under a folder. Those in a queue go first, or they would take the others' places."""
    if not (runs := [folder] if is_run(folder) else list(find(folder))):
        near = listed([str(each) for each in find(folder.parent, depth=1)])
        raise Refusal(f"There is no run at or under {folder}." + f" Beside it are {near}." * bool(near))
    for run, _ in sorted(zip(runs, statuses(runs), strict=True), key=lambda pair: pair[1].state != "queued"):
        _stop(run)


def _stop(run: Path) -> None:
    """Ask a run to save and stop, and wait until it has."""
    has_asked = False
    while (known := statuses([run])[0]).state in ("running", "queued"):
        if known.state == "queued":
            if known.job and subprocess.run(["scancel", known.job], check=False).returncode:
                raise Failure(f"The job {known.job} of {run} could not be cancelled.")
            status.rewrite(run, known.unqueued)
            say(f"{run} is taken out of its queue.", sys.stdout)
            return
        try:
            known.stop_file(run).touch()
        except OSError as error:
            raise Refusal(f"{run} cannot be asked to stop: {error}.") from None
        if not has_asked:
            say(f"{run} has been asked to save and stop, after its present step.", sys.stdout)
        has_asked = True
        time.sleep(2 if known.job else 0.2)
    if known.state == "failed" and has_asked:
        raise Failure(f"{run} has failed meanwhile: {short_reason(known.reason or '')}")
    say(
        f"{run} {'is now' if has_asked else 'was not running. Its state is'} {known.state}, at step {known.step}.",
        sys.stdout,
    )
