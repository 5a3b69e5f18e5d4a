"""Starting this node's ranks under torchrun, and watching over them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from samestep.configs.errors import STOP_SIGNALS, Stopped
from samestep.configs.layout import cores
from samestep.launch.mailbox import VARIABLE, Mailbox, Outcome
from samestep.launch.process import die_with_parent
from samestep.launch.worker import INTERRUPTED


def launch(arguments: list[str], ranks: int) -> int:
    """Run `samestep ARGUMENTS` as `ranks` workers, and return the status that they meant."""
    with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
        outcome = _Launcher(Mailbox(Path(folder))).run(arguments, ranks)
    if outcome.message:
        print(outcome.message, file=sys.stderr)
    return outcome.status


class _Launcher:
    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox
        self.stop_file = mailbox.folder / "stop"
        self.stderr = mailbox.folder / "stderr"
        self.interrupts = 0

    def run(self, arguments: list[str], ranks: int) -> Outcome:
        for number in STOP_SIGNALS:
            signal.signal(number, self._on_signal)
        # Port 0 is any free one. -P keeps a user's data.py or launch.py from shadowing a module.
        command = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
        command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command += ["--no-python", sys.executable, "-P", "-u", "-m", "samestep", *arguments]
        env = {"OMP_NUM_THREADS": str(max(cores() // ranks, 1)), **os.environ}
        env |= {VARIABLE: str(self.mailbox.folder), "SAMESTEP_STOP_FILE": str(self.stop_file)}
        with self.stderr.open("w") as stderr:
            # In a session of its own, torchrun never sees the terminal's Ctrl-C.
            torchrun = subprocess.Popen(
                command, env=env, stderr=stderr, start_new_session=True, preexec_fn=die_with_parent
            )
        try:
            return self._watch(torchrun)
        finally:
            _kill_tree(torchrun)

    def _watch(self, torchrun: subprocess.Popen[bytes]) -> Outcome:
        while True:
            ended = torchrun.poll() is not None
            outcomes = self.mailbox.outcomes()
            for outcome in outcomes:
                if outcome.status not in (0, Stopped.status) and not outcome.echo:
                    return outcome
            if self.interrupts > 1:
                return Outcome(INTERRUPTED, "Interrupted. The same command resumes from the last checkpoint, if any.")
            if ended and torchrun.returncode == 0:
                return outcomes[-1]
            if ended:
                return Outcome(1, self.stderr.read_text(errors="replace")[-4000:])
            time.sleep(0.05)

    def _on_signal(self, number: int, _: object) -> None:
        self.interrupts += number == signal.SIGINT
        if not self.stop_file.exists():
            self.stop_file.touch()
            os.write(2, b"\nStopping after this step. Ctrl-C again stops at once, without saving.\n")


def _kill_tree(torchrun: subprocess.Popen[bytes]) -> None:
    if torchrun.poll() is not None:
        return
    parent = psutil.Process(torchrun.pid)
    parent.suspend()  # or it would start new workers
    family = [parent, *parent.children(recursive=True)]
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    torchrun.wait()
    psutil.wait_procs(family[1:], timeout=5)
