"""What the workers write to stderr, such as a GPU's failed assertion: kept in their logs, and shown if they fail.

A script's stdout is kept too, and all that its rank 0 writes is passed on to the terminal.
"""

import contextlib
import re
import sys
from collections import Counter
from pathlib import Path

from samestep.launch.mailbox import Mailbox, Worker
from samestep.trainer.logs.terminal import harmless

_LINES = 10  # to show
_TAIL_BYTES = 2**16


class WorkerOutput:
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
