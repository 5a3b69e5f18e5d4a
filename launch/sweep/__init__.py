"""`samestep sweep`: a run for each point of a grid of settings, and a table of them from the best to the worst."""

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from samestep.configs import Refusal, Stopped
from samestep.data.privacy import origins_of
from samestep.launch import runs, slurm
from samestep.launch.report import default_path, report
from samestep.launch.sweep.grid import Point, points_of
from samestep.launch.sweep.pools import as_array, side_by_side
from samestep.trainer.checkpoint.manifest import config_of, newest_manifest
from samestep.trainer.logs.status import Status
from samestep.trainer.logs.terminal import say


def sweep(source: str, overrides: Sequence[str], gpus: int | None, at_once: int | None, on_slurm: bool) -> int:
    """Each run has `gpus` ranks on its node. Returns the exit status."""
    folder, points = points_of(source, overrides)
    found = runs.statuses([point.run for point in points])
    left = [point for point, known in zip(points, found, strict=True) if _is_left(point, known)]
    for point in left:
        _refuse_other_settings(point)
    busy = sum(known.state in ("running", "queued") for known in found)
    waits = f" It waits for {busy} that an earlier command has started." * bool(busy)
    say(f"{len(points)} runs in {folder}, {len(left)} to train.{waits} To watch: samestep status {folder}", sys.stdout)
    refused: dict[str, str] = {}
    if left and on_slurm:
        asked = left[0].config.slurm
        refused = as_array(left, folder, range(asked.nodes, asked.nodes + 1), gpus or asked.gpus, at_once)
    elif left:
        refused = side_by_side(left, gpus or 1, at_once)
    found = [
        replace(known, state="failed", reason=refused[point.name]) if point.name in refused else known
        for point, known in zip(points, _at_their_end(points, on_slurm), strict=True)
    ]
    ranked = sorted(zip(points, found, strict=True), key=lambda pair: (pair[1].state != "finished", _badness(pair[1])))
    say(runs.as_table([point.name for point, _ in ranked], [known for _, known in ranked]), sys.stdout)
    if (best := ranked[0])[1].state == "finished":
        say(f"The best by {_ranked_by(best[1])} is {best[0].run}", sys.stdout)
    report([point.run for point, _ in ranked], page := default_path(folder))
    say(f"Wrote {page}", sys.stdout)
    states = {known.state for known in found}
    return 1 if "failed" in states else 0 if states == {"finished"} else Stopped.status


def _refuse_other_settings(point: Point) -> None:
    if stored := newest_manifest(point.run):
        from samestep.trainer.checkpoint.resume import WHERE, changed_keys  # it imports torch

        if changes := [f"{key}: {how}" for key, how in changed_keys(stored, point.config).items() if key not in WHERE]:
            listed = "\n  ".join([f"{point.run} holds a run with other settings:", *changes])
            raise Refusal(f"{listed}\nUndo these changes to resume the sweep, or set another run.dir for a new one.")


def _is_left(point: Point, known: Status) -> bool:
    """A finished run starts again if anything may have changed. It then says itself whether that matters."""
    if known.state != "finished":
        return known.state in ("stopped", "failed")
    files = [*origins_of(point.config), *filter(Path.exists, [Path(point.config.task.rpartition(":")[0] or "?")])]
    stored = newest_manifest(point.run)
    is_same = (
        stored and replace(config_of(stored), device=point.config.device, slurm=point.config.slurm) == point.config
    )
    return not is_same or any(file.stat().st_mtime > known.time for file in files)


def _at_their_end(points: list[Point], on_slurm: bool) -> list[Status]:
    """Wait for those that SLURM or another sweep is running. A run that has stopped may be about to be requeued."""
    while True:
        found = runs.statuses([point.run for point in points])
        jobs = {known.job for known in found if known.job and on_slurm and known.state != "finished"}
        if not {"running", "queued"} & {known.state for known in found} and not slurm.job_states(jobs):
            return found
        time.sleep(5)


def _ranked_by(known: Status) -> str:
    """`eval.best`, or else the first eval loss, or else the training loss."""
    losses = (name for name in known.metrics if name.rpartition("/")[2] == "loss")
    return f"eval/{known.best['metric']}" if known.best else next((f"eval/{name}" for name in losses), "train/loss")


def _badness(known: Status) -> float:
    if known.best:
        return float(known.best["value"] * (1 if known.best.get("minimised") else -1))
    value = known.metrics.get(_ranked_by(known).removeprefix("eval/"), known.loss)
    return value if value is not None and math.isfinite(value) else math.inf
