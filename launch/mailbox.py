"""What workers leave for their launcher: how they ended, since torchrun flattens every status, and their output."""

import contextlib
import faulthandler
import json
import os
import re
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

from samestep.text_files import replace_file
from samestep.trainer.logs.terminal import harmless

VARIABLE = "SAMESTEP_MAILBOX"
_LINES = 10  # to show
_TAIL_BYTES = 2**16


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    # final: another attempt would end alike. retry: it might not. replan: it has a better memory plan.
    # echo: this rank only noticed that another had gone. regroup: a user's elastic torchrun is to go on.
    kind: Literal["final", "retry", "replan", "echo", "regroup"] = "final"
    shows_output: bool = False  # the message needs the last lines that the rank has written

    @property
    def suspect(self) -> int | None:
        """The rank that is to blame. A message about one rank starts with it."""
        return int(found[1]) if (found := re.match(r"Rank (\d+)", self.message)) else None

    def as_told(self, told: set[str]) -> str:
        """Its message, or only a word if that has been `told` before."""
        is_new = self.message not in told or self.suspect is None
        told.add(self.message)
        return self.message if is_new else f"Rank {self.suspect} failed again."


INTERRUPTED = Outcome(130, "Interrupted. The same command resumes from the last checkpoint, if there is one.")


@dataclass(frozen=True)
class Worker:
    pid: int
    rank: int
    attempt: str


class Mailbox:
    """A folder that belongs to one launcher."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stop_file = folder / "stop"
        self.at_work = folder / "at-work"  # exists once there is something to save

    @staticmethod
    def of_launcher() -> "Mailbox | None":
        return Mailbox(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def sign_in(self, rank: int, *, captures_all: bool) -> None:
        """With `captures_all`, the launcher also gets this rank's stdout, and on rank 0 both streams."""
        attempt = f"{os.environ['TORCHELASTIC_RESTART_COUNT']}+{os.environ['MASTER_PORT']}"
        # Workers inherit torchrun's stderr, which the launcher hides. Rank 0 keeps the terminal for its progress bars.
        with self.stderr_file(os.getpid()).open("ab") as file:
            if captures_all:
                os.dup2(file.fileno(), 1)
            os.dup2(file.fileno() if rank else sys.stdout.fileno(), 2)
        faulthandler.enable(self.crash_file(os.getpid()).open("ab"), all_threads=False)
        self._write("worker", asdict(Worker(os.getpid(), rank, attempt)))

    def stderr_file(self, pid: int) -> Path:
        return self.folder / f"{pid}.stderr"

    def crash_file(self, pid: int) -> Path:
        """Where a worker that native code aborts leaves the cause and its Python stack."""
        return self.folder / f"{pid}.crash"

    def post(self, outcome: Outcome) -> None:
        self._write("outcome", asdict(outcome))

    def workers(self) -> list[Worker]:
        """Oldest first."""
        return [Worker(**json.loads(path.read_text())) for path in self._files("worker")]

    def outcomes(self) -> dict[int, Outcome]:
        """The workers' outcomes by process id, oldest first."""
        return {int(path.stem): Outcome(**json.loads(path.read_text())) for path in self._files("outcome")}

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self.folder.glob(f"*.{suffix}"), key=lambda path: path.stat().st_mtime_ns)

    def _write(self, suffix: str, content: dict[str, object]) -> None:
        replace_file(self.folder / f"{os.getpid()}.{suffix}", json.dumps(content).encode())


class WorkerOutput:
    """What the workers write to stderr, such as a GPU's failed assertion: kept in their logs, and shown if they fail.

    A script's stdout is kept too, and all that its rank 0 writes is passed on to the terminal.
    """

    def __init__(self, mailbox: Mailbox, logs: Path, is_script: bool) -> None:
        self._mailbox, self._logs, self._is_script = mailbox, logs, is_script
        self._copied, self._shown = Counter[Path](), Counter[Path]()  # bytes

    def copy_to_logs(self, workers: list[Worker], *, ended: bool = False) -> None:
        """Append new lines to each rank's log, once that exists. An unfinished line waits until all have `ended`."""
        for worker in workers:
            log = self._logs / f"rank-{worker.rank}.log"
            if self._is_script:
                log = log.with_name(f"script-{log.name}")
                self._show(worker)
            for file in self._mailbox.stderr_file(worker.pid), self._mailbox.crash_file(worker.pid):
                if file.stat().st_size > self._copied[file] and (self._is_script or log.exists()):
                    new = _read_from(file, self._copied[file])
                    new = new if ended else new[: max(new.rfind(b"\n"), new.rfind(b"\r")) + 1]
                    self._copied[file] += len(new)
                    with contextlib.suppress(OSError):
                        self._logs.mkdir(parents=True, exist_ok=True)
                        with log.open("a", encoding="utf-8") as stream:
                            stream.write(harmless(re.sub(r"\r\n?", "\n", new.decode(errors="backslashreplace"))))

    def _show(self, worker: Worker) -> None:
        file = self._mailbox.stderr_file(worker.pid)
        if worker.rank == 0 and (new := _read_from(file, self._shown[file])):
            self._shown[file] += len(new)
            with contextlib.suppress(OSError):
                sys.stdout.buffer.write(new)
                sys.stdout.flush()

    def tail(self, pid: int) -> str:
        """The last lines, to add to a message, unless they have been shown."""
        file = self._mailbox.stderr_file(pid)
        text = _read_from(file, max(file.stat().st_size - _TAIL_BYTES, 0)).decode(errors="backslashreplace")
        # A C++ stack follows many errors, and would push the error itself out of view.
        lines = [line for line in text.strip().splitlines() if not line.startswith("frame #")][-_LINES:]
        stream = "output" if self._is_script else "stderr"
        return "\n  ".join([f"\nThe last lines of its {stream}:", *lines]) if lines and not self._shown[file] else ""

    def cause_of_death(self, worker: Worker) -> str:
        """Why a worker ended without reporting an outcome."""
        crash = self._mailbox.crash_file(worker.pid).read_text(errors="backslashreplace")
        if lines := [line for line in crash.splitlines() if line.strip()][:_LINES]:
            return "\n".join([f"Rank {worker.rank} died in native code. {lines[0]}", *lines[1:]])
        return f"Rank {worker.rank} died: it exited abruptly or was killed, as happens when host memory runs out."


def _read_from(file: Path, offset: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read()
