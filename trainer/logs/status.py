"""What a run says of itself for `samestep status` and `samestep stop`. Nothing here imports torch.

Rank 0 rewrites one small file every few seconds. A run that was killed cannot say so, so a reader looks for its
processes or, from another machine, at the age of that file. Whichever process sees a failure first notes its cause.
"""

import contextlib
import hashlib
import json
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

import psutil

from samestep.configs import Config, Refusal, Restart, Stopped
from samestep.data.privacy import origins_of, restrict
from samestep.text_files import replace_file
from samestep.trainer.logs.terminal import harmless

#: The process that outlives the restarts of the ranks, if there is one.
LAUNCHER = "SAMESTEP_LAUNCHER"
FILE, _FAILURE = "logs/.status.json", "logs/.failure.txt"
_BEAT, _SILENCE = 2, 60  # seconds between writes, and without one until a run on another machine counts as dead

_failure_goes_to: tuple[Path, int] | None = None  # the folder of this process's latest run, and its rank


@dataclass(frozen=True)
class Status:
    state: Literal["queued", "running", "stopped", "failed", "finished"] = "running"
    step: int = 0
    steps: int | None = None
    seconds_left: float | None = None
    loss: float | None = None  # of the latest record
    metrics: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    best: dict[str, Any] | None = None  # by `eval.best`: its metric, its value, its step, and whether it is minimised
    hosts: list[str] = field(default_factory=list)
    job: str | None = None  # SLURM's
    reason: str | None = None  # why it failed
    time: float = 0.0  # when this was written
    process: str = ""  # that wrote it
    launcher: str = ""
    was_finished: bool = False  # before it was queued

    def stop_file(self, run: Path) -> Path:
        """Each launch has its own, so that a request outlasts a restart and never reaches a later launch."""
        return _file_of(run, "stop", self.launcher or self.process)

    @property
    def unqueued(self) -> "Status":
        return replace(self, state="finished" if self.was_finished else "stopped", job=None)

    @property
    def is_beating(self) -> bool:
        lives = _lives(self.process)
        return self.state == "running" and (time.time() - self.time < _SILENCE if lives is None else lives)


def process_name(pid: int | None = None) -> str:
    """A name that no other process of any machine or container has."""
    return f"{_machine()} {pid or os.getpid()} {psutil.Process(pid).create_time() - psutil.boot_time():.2f}"


def _machine() -> str:
    namespace = Path("/proc/self/ns/pid")
    return f"{socket.gethostname()}/{namespace.stat().st_ino if namespace.exists() else 0}"


def _lives(name: str) -> bool | None:
    """None for a process of another machine."""
    if not name.startswith(f"{_machine()} "):
        return None
    with contextlib.suppress(psutil.Error):
        pid = int(name.split()[-2])
        return process_name(pid) == name and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def _file_of(run: Path, purpose: str, process: str) -> Path:
    return run / "logs" / f".{purpose}-{hashlib.sha256(process.encode()).hexdigest()[:12]}"


@contextlib.contextmanager
def present(runs: Sequence[Path]) -> Iterator[None]:
    """Show other machines that this process, which starts these runs' ranks, is alive."""
    files = [_file_of(run, "alive", process_name()) for run in runs]

    def for_each(action: Callable[[Path], None]) -> None:
        for file in files:
            with contextlib.suppress(OSError):
                action(file)

    for_each(Path.touch)
    try:
        with _repeating(lambda: for_each(Path.touch), _BEAT * max(min(len(files), 10), 1)):
            yield
    finally:
        for_each(Path.unlink)


@contextlib.contextmanager
def _repeating(action: Callable[[], None], seconds: float) -> Iterator[None]:
    def repeat() -> None:
        while not done.wait(seconds):
            action()

    done, thread = threading.Event(), threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _is_present(run: Path, process: str) -> bool:
    if (lives := _lives(process)) is None:
        with contextlib.suppress(OSError):
            return time.time() - _file_of(run, "alive", process).stat().st_mtime < _SILENCE
    return bool(lives)


def recorded(run: Path) -> Status | None:
    """The status as it was written."""
    try:
        values = json.loads((run / FILE).read_bytes())
        return Status(**{each.name: values[each.name] for each in fields(Status) if each.name in values})
    except (OSError, ValueError, TypeError):
        return None


def current(run: Path) -> Status | None:
    """The status as it is now, in which a run that has gone silent has failed."""
    if (status := recorded(run)) is None or status.state == "finished":
        return status
    if status.state == "queued":
        return status if status.job or _is_present(run, status.process) else status.unqueued
    reason = failure_of(run) or status.reason
    if _is_present(run, status.launcher) or (status.is_beating and not reason):
        return replace(status, state="running", reason=None)
    if status.state == "running":
        reason = reason or "It was killed, or its machine has gone."
    return replace(status, state="failed" if reason else "stopped", reason=reason, seconds_left=None)


def failure_of(run: Path) -> str | None:
    with contextlib.suppress(OSError):
        return (run / _FAILURE).read_text("utf-8", "replace").strip() or None
    return None


def write(config: Config, status: Status) -> None:
    """Begin a new record, without the failure of the last one."""
    with contextlib.suppress(OSError):  # a folder that cannot be written is refused when the run takes it
        (run := config.run.folder).joinpath("logs").mkdir(parents=True, exist_ok=True)
        restrict(run / _FAILURE, origins_of(config))  # a message may quote a row
        (run / _FAILURE).write_text("")
        rewrite(run, status)


def queue(config: Config, job: str | None = None) -> None:
    """Note that a run waits for this SLURM job, or else for this process. One that is running stays so."""
    if (known := current(config.run.folder) or Status("stopped")).state != "running":
        known = replace(known, was_finished=known.state == "finished")
        waiting: Any = {"state": "queued", "hosts": [], "reason": None, "launcher": "", "job": job}
        write(config, replace(known, **waiting, process="" if job else process_name()))


def rewrite(run: Path, status: Status) -> None:
    with contextlib.suppress(OSError):  # the checkpoint reports a full disk
        replace_file(run / FILE, json.dumps(asdict(replace(status, time=time.time()))).encode())


def note_failure(message: str, run: Path | None = None) -> None:
    """Keep the first cause for `status`. Without a `run`, it is this process's, and goes into its rank's log too."""
    global _failure_goes_to
    logs = []
    if run is None and _failure_goes_to:
        (run, rank), _failure_goes_to = _failure_goes_to, None
        logs = [run / "logs" / f"rank-{rank}.log"]
    with contextlib.suppress(OSError):
        is_first = run and (run / _FAILURE).exists() and not (run / _FAILURE).stat().st_size
        for file in filter(Path.exists, [*logs, run / _FAILURE] if run and is_first else logs):
            with file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                stream.write(f"{harmless(message)}\n")


class Heartbeat:
    """Keeps the status of a run up to date, if this is its rank 0."""

    def __init__(self, config: Config, rank: int | None, hosts: list[str]) -> None:
        """With no `rank`, it does nothing."""
        self._config, self._run, self._rank = config, config.run.folder, rank
        self._is_owner = self._has_begun = False
        job = os.environ.get("SLURM_JOB_ID")
        if "SLURM_ARRAY_TASK_ID" in os.environ:
            job = "{SLURM_ARRAY_JOB_ID}_{SLURM_ARRAY_TASK_ID}".format_map(os.environ)
        own: Any = {"hosts": hosts, "job": job, "process": process_name(), "launcher": os.environ.get(LAUNCHER, "")}
        self._before = recorded(self._run)
        self._status = replace(self._before or Status(), state="running", seconds_left=None, reason=None, **own)
        self.stop_file = self._status.stop_file(self._run) if rank == 0 else None

    @contextlib.contextmanager
    def beating(self) -> Iterator[None]:
        global _failure_goes_to
        before = self._before
        self.update(state="running")
        if not (before and before.is_beating and before.stop_file(self._run) != self._status.stop_file(self._run)):
            self._own()  # else another run may have the folder, which its lock will show
        _failure_goes_to = None if self._rank is None or not (self._is_owner or self._rank) else (self._run, self._rank)
        try:
            with _repeating(self._beat, _BEAT):
                yield
        except Refusal:
            if before and (before.state == "finished" or before.was_finished) and not self._has_begun:
                self._status = replace(before, state="finished")  # which it still is
            raise
        except Exception as error:
            if not isinstance(error, Stopped | Restart):
                self.update(reason="Another rank, or its machine, has gone.")  # any other cause is noted
            raise
        finally:
            self._end()

    def _own(self) -> None:
        if self._rank == 0 and not self._is_owner:
            self._is_owner = True
            write(self._config, self._status)

    def begin(self) -> None:
        """The run has its folder, and is past its checks."""
        global _failure_goes_to
        self._has_begun, _failure_goes_to = True, None if self._rank is None else (self._run, self._rank)
        self.update(was_finished=False)
        self._own()

    def update(self, **values: Any) -> None:
        self._status = replace(self._status, **values)

    def _beat(self) -> None:
        if self._is_owner:
            rewrite(self._run, self._status)

    def _end(self) -> None:
        if self._is_owner and self.stop_file:
            self.update(state="finished" if self._status.state == "finished" else "stopped", seconds_left=None)
            if not self._status.launcher:  # this process may train again
                self.stop_file.unlink(missing_ok=True)
            rewrite(self._run, self._status)
        self._is_owner = False
