"""Timing commands side by side on a machine whose speed drifts.

They take short turns on the same cores, so that the drift slows all alike. Each one's clock runs only in its turns.
"""

import contextlib
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import IO

import psutil

_TURN, _TICK = 0.25, 0.01  # seconds


@dataclass
class Timed:
    command: Sequence[str]
    environment: dict[str, str] = field(default_factory=dict)
    seconds: float = 0.0
    steps: list[float] = field(default_factory=list)  # the clock at the end of each
    output: str = ""


class _Runner:
    def __init__(self, timed: Timed, log: IO[str], cores: int) -> None:
        self.timed, self._log = timed, log
        quiet = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
        with open(log.name, "w") as file:
            self._process = psutil.Popen(
                timed.command, env=os.environ | quiet | timed.environment, stdout=file, stderr=subprocess.STDOUT
            )
        self._process.cpu_affinity(sorted(os.sched_getaffinity(0))[:cores])
        self._family = [self._process]
        self._each(psutil.Process.suspend)

    def _each(self, act: Callable[[psutil.Process], None]) -> None:
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):
                act(process)

    @property
    def is_running(self) -> bool:
        if self._process.poll():
            raise SystemExit(f"{' '.join(self.timed.command)} failed:\n{self.timed.output[-3000:]}")
        return self._process.returncode is None

    def take_turn(self, most_steps: float) -> None:
        timed, began = self.timed, time.perf_counter() - self.timed.seconds
        self._each(psutil.Process.resume)
        end = timed.seconds + _TURN
        while timed.seconds < end and len(timed.steps) < most_steps and self._process.poll() is None:
            time.sleep(_TICK)
            timed.seconds = time.perf_counter() - began
            timed.output += self._log.read()
            timed.steps += [timed.seconds] * (f"\n{timed.output}".count("\nstep ") - len(timed.steps))
        self._each(psutil.Process.suspend)
        timed.seconds = time.perf_counter() - began
        with contextlib.suppress(psutil.NoSuchProcess):
            self._family = [self._process, *self._process.children(recursive=True)]
        self._each(psutil.Process.suspend)
        timed.output += self._log.read()

    def end(self) -> None:
        self._each(psutil.Process.kill)
        self._process.wait()


def in_turns(*commands: Timed, cores: int = 1, steps: float = float("inf")) -> None:
    """Run each to its end, or to that of so many `steps`. One that is a step ahead waits for the others."""
    with contextlib.ExitStack() as stack:
        runners = []
        for timed in commands:
            runners.append(_Runner(timed, stack.enter_context(tempfile.NamedTemporaryFile("r")), cores))
            stack.callback(runners[-1].end)
        while runners := [each for each in runners if each.is_running and len(each.timed.steps) < steps]:
            fewest = min(len(each.timed.steps) for each in runners)
            for runner in [each for each in runners if len(each.timed.steps) == fewest]:
                runner.take_turn(steps)
