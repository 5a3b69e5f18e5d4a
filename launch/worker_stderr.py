"""What the workers write to stderr, such as a GPU's failed assertion: kept in their logs, and shown if they fail."""

import contextlib
from collections import Counter
from pathlib import Path

from samestep.launch.mailbox import Mailbox, Worker
from samestep.trainer.run.logs.terminal import harmless

_LINES = 10  # to show
_TAIL_BYTES = 2**16


class WorkerStderr:
    def __init__(self, mailbox: Mailbox, logs: Path) -> None:
        self._mailbox, self._logs = mailbox, logs
        self._copied = Counter[Path]()  # bytes

    def copy_to_logs(self, workers: list[Worker], *, ended: bool = False) -> None:
        """Append new lines to each rank's log, once that exists. An unfinished line waits until all have `ended`."""
        for worker in workers:
            log = self._logs / f"rank-{worker.rank}.log"
            for file in self._mailbox.stderr_file(worker.pid), self._mailbox.crash_file(worker.pid):
                if file.stat().st_size > self._copied[file] and log.exists():
                    new = _read_from(file, self._copied[file])
                    new = new if ended else new[: new.rfind(b"\n") + 1]
                    self._copied[file] += len(new)
                    with contextlib.suppress(OSError), log.open("a", encoding="utf-8") as stream:
                        stream.write(harmless(new.decode(errors="backslashreplace")))

    def tail(self, pid: int) -> str:
        """The last lines, to add to a message."""
        file = self._mailbox.stderr_file(pid)
        text = _read_from(file, max(file.stat().st_size - _TAIL_BYTES, 0)).decode(errors="backslashreplace")
        # A C++ stack follows many errors, and would push the error itself out of view.
        lines = [line for line in text.strip().splitlines() if not line.startswith("frame #")][-_LINES:]
        return "\n  ".join(["\nThe last lines of its stderr:", *lines]) if lines else ""

    def cause_of_death(self, worker: Worker) -> str:
        """Of a worker that ended without reporting an outcome."""
        crash = self._mailbox.crash_file(worker.pid).read_text(errors="backslashreplace")
        if lines := [line for line in crash.splitlines() if line.strip()][:_LINES]:
            return "\n".join([f"Rank {worker.rank} died in native code. {lines[0]}", *lines[1:]])
        return f"Rank {worker.rank} died: it exited abruptly or was killed, as happens when host memory runs out."


def _read_from(file: Path, offset: int) -> bytes:
    with file.open("rb") as stream:
        stream.seek(offset)
        return stream.read()
