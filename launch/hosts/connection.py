"""The line to one host: an ssh or srun process, through which node.py gets its orders and answers."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import threading
import time
from typing import Any

from samestep.launch.hosts.node import BEAT, MARK, SILENCE
from samestep.launch.mailbox import Outcome
from samestep.launch.process import die_with_parent

_CONNECTING = 120  # seconds until a first answer, which may take a login and a cold file system
_NODE = [sys.executable, "-P", "-m", "samestep.launch.hosts.node"]


def over_ssh(host: str) -> list[str]:
    """With the user's own configuration, keys and known hosts. Nobody is there to answer a prompt."""
    path = [f"PYTHONPATH={os.environ['PYTHONPATH']}"] if "PYTHONPATH" in os.environ else []
    remote = shlex.join(["exec", "env", *path, *_NODE])
    return ["ssh", "-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=15", "--", host, remote]


def over_srun(host: str) -> list[str]:
    """A step for each node, so that one can end without the others."""
    cpus = [f"--cpus-per-task={os.environ['SLURM_CPUS_PER_TASK']}"] if "SLURM_CPUS_PER_TASK" in os.environ else []
    return ["srun", "--nodes=1", "--ntasks=1", f"--nodelist={host}", "--overlap", *cpus, *_NODE]


class Connection:
    """`ready` and then `outcome` are filled in as the host answers. What its ranks print goes to our stdout."""

    def __init__(self, host: str, command: list[str], job: dict[str, Any]) -> None:
        self.host = host
        self.ready: dict[str, Any] | None = None
        self.outcome: Outcome | None = None
        self._said: list[str] = []  # by ssh, or by a node that crashes
        self._heard: float | None = None
        self._began = self._sent = time.monotonic()
        pipes: Any = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8", "errors": "replace"}
        # In a session of its own, it never sees the terminal's Ctrl-C.
        self._process = subprocess.Popen(command, **pipes, start_new_session=True, preexec_fn=die_with_parent)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        self.send(**job)

    def _read(self) -> None:
        assert self._process.stderr
        for line in self._process.stderr:
            if line.startswith(MARK):
                with contextlib.suppress(ValueError):  # the connection has cut it short
                    answer, self._heard = json.loads(line.removeprefix(MARK)), time.monotonic()
                    self.ready = answer.get("ready", self.ready)
                    self.outcome = Outcome(**answer["outcome"]) if "outcome" in answer else self.outcome
            elif line.strip():
                self._said = [*self._said[-4:], line.strip()]

    def send(self, **order: Any) -> None:
        assert self._process.stdin
        self._sent = time.monotonic()
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(f"{json.dumps(order)}\n")
            self._process.stdin.flush()

    def keep_alive(self) -> None:
        if time.monotonic() - self._sent > BEAT:
            self.send()

    @property
    def lost(self) -> str | None:
        """Why no outcome is going to come, if that is so. By then, the host has ended its ranks."""
        has_ended = not self._reader.is_alive()  # first, or an outcome could be missed
        if self.outcome:
            return None
        if has_ended:
            return " ".join(self._said) or "The connection has ended."
        deadline = self._heard + SILENCE + 3 * BEAT if self._heard else self._began + _CONNECTING
        return "It does not answer." if time.monotonic() > deadline else None

    @property
    def is_quiet(self) -> bool:
        """It has missed a sign of life, and so may yet turn out to be lost."""
        return self._heard is not None and time.monotonic() - self._heard > 2 * BEAT

    def hang_up(self) -> None:
        """The host then ends all that it has started."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()

    def close(self) -> None:
        self.hang_up()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(timeout=0 if self.lost or not self._heard else 5)
        self._process.kill()
        self._process.wait()
