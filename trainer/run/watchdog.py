"""Turning a hang into a message that names the stuck rank.

Each rank's thread writes its state to a file now and then. Files still work when a collective does not.
"""

import contextlib
import inspect
import json
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from samestep.compat import of_torch
from samestep.text_files import replace_file
from samestep.trainer.step.mesh import Mesh

State = dict[str, Any]

# Time is counted in this thread's own beats, so that a suspended job does not wake up to an alarm.
_BEATS = 10  # in one timeout
_COLLECTIVES = inspect.getfile(inspect.unwrap(dist.all_gather))  # a rank that waits in there is at nothing slow itself


@contextlib.contextmanager
def watching(mesh: Mesh, folder: Path, timeout: float, on_hang: Callable[[str], None] | None) -> Iterator[None]:
    done = threading.Event()
    if on_hang:
        watch = _Watch(mesh, folder / "logs", timeout, on_hang)
        threading.Thread(target=watch.run, args=[done], daemon=True).start()
    try:
        yield
    finally:
        done.set()


class _Watch:
    def __init__(self, mesh: Mesh, logs: Path, timeout: float, on_hang: Callable[[str], None]) -> None:
        self.mesh, self.timeout, self.on_hang = mesh, timeout, on_hang
        self.files = [logs / f".rank-{rank}.state" for rank in range(mesh.ranks)]
        self.main = threading.get_ident()

    def run(self, done: threading.Event) -> None:
        beat, idle, marks = 0, 0, -1
        earlier: list[State] = []
        while not done.wait(self.timeout / _BEATS):
            beat, idle, marks = beat + 1, idle + 1 if marks == self.mesh.activity.marks else 0, self.mesh.activity.marks
            self._write(beat)
            if idle and idle % (_BEATS // 2) == 0:
                states = [_read(file) for file in self.files]
                times = self.mesh.activity.patience
                if idle >= _BEATS * times and (message := hang_message(earlier, states, self.timeout * times)):
                    self.on_hang(message)
                    return
                earlier = states

    def _write(self, beat: int) -> None:
        status, file = self.mesh.activity, self.files[self.mesh.rank]
        frames = traceback.extract_stack(sys._current_frames().get(self.main))
        stack = "".join(traceback.format_list(frames[-12:]))
        patient = status.patient and not (frames and frames[-1].filename == _COLLECTIVES)
        state = vars(status) | {"beat": beat, "collectives": self._collectives(), "stack": stack, "patient": patient}
        with contextlib.suppress(OSError):  # the checkpoint reports a full disk
            replace_file(file, json.dumps(state).encode())

    def _collectives(self) -> int:
        """How many this rank has entered. The rank that all wait for has entered the fewest."""
        groups: list[Any] = [dist.group.WORLD, self.mesh.host_group] if self.mesh.ranks > 1 else []
        with contextlib.suppress(RuntimeError):
            return sum(map(of_torch.collectives_entered, groups))
        return 0


def _read(file: Path) -> State:
    try:
        return dict(json.loads(file.read_text()))
    except (OSError, ValueError):
        return {"beat": 0, "marks": 0, "phase": "starting", "step": 0, "patient": False, "stack": "", "collectives": 0}


def hang_message(earlier: list[State], now: list[State], timeout: float) -> str | None:
    """It is a hang if a rank is silent, or if none has moved and none that they wait for is at something slow."""
    silent = [rank for rank, state in enumerate(now) if state["beat"] == earlier[rank]["beat"]]
    pairs, fewest = zip(now, earlier, strict=True), min(state["collectives"] for state in now)
    moved = any(state[sign] != before[sign] for state, before in pairs for sign in ("marks", "collectives"))
    if moved or (not silent and any(state["patient"] and state["collectives"] == fewest for state in now)):
        return None
    stuck = silent or [rank for rank, state in enumerate(now) if state["collectives"] == fewest]
    state = now[stuck[0]]
    others = f" So are ranks {', '.join(map(str, stuck[1:9]))}." if stuck[1:] else ""
    return (
        f"Rank {stuck[0]} is stuck in {state['phase']} at step {state['step']}: nothing has moved for {timeout:g} s "
        f"(run.hang_timeout).{others} "
        f"{'Its process does not answer. It was last seen here' if silent else 'Its Python stack'}:\n{state['stack']}"
    ).rstrip()
