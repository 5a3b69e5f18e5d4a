"""Where a sweep's runs go: side by side on this machine, or into a SLURM array."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from samestep.configs import STOP_SIGNALS, Config, Refusal, Stopped
from samestep.configs.load import dump
from samestep.data.privacy import origins_of, restrict
from samestep.data.processes import cores
from samestep.launch import local, runs, slurm
from samestep.launch.process import die_with_parent
from samestep.launch.sweep.grid import Point
from samestep.trainer.logs import status
from samestep.trainer.logs.status import Status
from samestep.trainer.logs.terminal import say
from samestep.wording import counted

_CONFIG, _OUTPUT = "logs/sweep.yaml", "logs/output.log"  # in each run's folder
_FREE = 0.85  # of a GPU's memory
Variables = dict[str, str]


def side_by_side(points: list[Point], gpus: int, at_once: int | None) -> dict[str, str]:
    """Run them until all have ended. Returns why some could not start, by their names."""
    slots = _slots(points[0].config, gpus, len(points), at_once)
    say(f"{counted(len(slots), 'run')} at a time.", sys.stdout)
    with contextlib.ExitStack() as stack:
        for number in STOP_SIGNALS:
            stack.callback(signal.signal, number, signal.getsignal(number))
        signals = local.stop_signals()
        for point in points:
            status.queue(point.config)
        with status.present([point.run for point in points]):
            refused = _work_off(list(points), gpus, slots, signals)
    if signals:
        raise Stopped("The sweep has stopped. The same command resumes it.")
    return refused


def _work_off(waiting: list[Point], gpus: int, slots: list[Variables], signals: list[int]) -> dict[str, str]:
    running, refused, passed_on = dict[subprocess.Popen[bytes], tuple[Point, Variables]](), {}, 0
    while running or (waiting and not signals):
        while waiting and slots and not signals:
            if _state_of(point := waiting.pop(0)) == "queued":  # or `samestep stop` has taken it out
                slot = slots.pop()
                running[_start(point, gpus, slot)] = point, slot
        for number in signals[passed_on:]:
            passed_on += 1
            for process in running:
                process.send_signal(number)
        for process in [process for process in running if process.poll() is not None]:
            point, slot = running.pop(process)
            slots.append(slot)
            known = status.recorded(point.run) or Status()
            if signals and known.state == "running" and not known.hosts:  # it was still starting
                status.rewrite(point.run, known.unqueued)
            if process.returncode == Refusal.status:
                refused[point.name] = _refusal_of(point)
            say(f"{point.name}: {'failed' if point.name in refused else _state_of(point)}", sys.stdout)
        time.sleep(0.1)
    for point in (point for point in waiting if _state_of(point) == "queued"):
        status.rewrite(point.run, (status.recorded(point.run) or Status()).unqueued)
    return refused


def _state_of(point: Point) -> str:
    return runs.statuses([point.run])[0].state


def _start(point: Point, gpus: int, variables: Variables) -> "subprocess.Popen[bytes]":
    try:
        (point.run / "logs").mkdir(parents=True, exist_ok=True)
        (point.run / _CONFIG).write_text(dump(point.config), encoding="utf-8")
        restrict(point.run / _OUTPUT, origins_of(point.config))
    except OSError as error:
        raise Refusal(f"run.dir is {point.run}, which cannot be written: {error}. Set another run.dir.") from None
    command = [sys.executable, "-P", "-m", "samestep", "train", str(point.run / _CONFIG), "--gpus", str(gpus)]
    with (point.run / _OUTPUT).open("w") as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        process = subprocess.Popen(
            command, **streams, env=os.environ | variables, start_new_session=True, preexec_fn=die_with_parent
        )
    if (known := status.recorded(point.run)) and known.state == "queued":  # it takes seconds to say so itself
        status.rewrite(point.run, replace(known, state="running", process=status.process_name(process.pid)))
    return process


def _refusal_of(point: Point) -> str:
    """One that came before the run could note it is noted now."""
    lines = (point.run / _OUTPUT).read_text("utf-8", "replace").strip().splitlines()
    status.note_failure("\n".join(lines[-10:]), point.run)
    return status.failure_of(point.run) or "\n".join(lines[-10:])


def _slots(config: Config, gpus: int, runs: int, at_once: int | None) -> list[Variables]:
    """The environment of each run that can go at the same time."""
    free = None
    if config.device != "cpu":  # in a process of its own, which takes its memory on the GPUs with it
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            free = pool.submit(_free_gpus).result()
    if free is not None and len(free) < gpus:
        raise Refusal(f"Each run takes {counted(gpus, 'GPU')} (--gpus), but {len(free)} are free. Wait, or use --cpu.")
    count = min(runs, at_once or runs, len(free) // gpus if free else at_once or max(cores() // gpus, 1))
    threads = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(max(cores() // (count * gpus), 1))}
    cards = [{"CUDA_VISIBLE_DEVICES": ",".join(free[at * gpus :][:gpus])} if free else {} for at in range(count)]
    return [threads | own for own in reversed(cards)]


def _free_gpus() -> list[str] | None:
    """Their names for CUDA_VISIBLE_DEVICES, or None on a machine that has none."""
    from samestep.trainer.step import devices

    cards = list(map(devices.gpu, range(devices.gpu_count())))
    names = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if "CUDA_VISIBLE_DEVICES" in os.environ else None
    free = [at for at, card in enumerate(cards) if devices.available_bytes(card) > _FREE * devices.total_bytes(card)]
    return [names[at] if names else str(at) for at in free] if cards else None


def as_array(points: list[Point], folder: Path, nodes: range, gpus: int, at_once: int | None) -> dict[str, str]:
    """Submit those that pass their checks. Returns why the others did not, by their names."""
    passed, refused = dict[str, Config](), {}
    for point in points:
        try:
            passed[point.name] = slurm.checked(slurm.for_cluster(point.config), nodes, gpus)
        except Refusal as refusal:
            refused[point.name] = str(refusal)
            if _state_of(point) != "finished":
                status.write(point.config, Status("failed", reason=str(refusal).partition("\n")[0]))
    if passed:
        jobs = [slurm.write_job(config, nodes, gpus) for config in passed.values()]
        largest = max(passed.values(), key=lambda config: slurm.stated_memory(config) or 0)
        job = slurm.submit(slurm.write_array(largest, folder.absolute(), nodes, gpus, jobs, at_once))
        for at, point in enumerate(point for point in points if point.name in passed):
            status.queue(point.config, job=f"{job}_{at}")
        say(f"Submitted batch job {job}. Ctrl-C leaves it running, and the same command waits again.", sys.stdout)
    return refused
