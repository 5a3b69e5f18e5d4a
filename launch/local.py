"""Starting this node's ranks under torchrun, and watching over them."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Literal

import psutil

from samestep import own_code
from samestep.configs import STOP_SIGNALS, Config, Stopped
from samestep.data.processes import cores
from samestep.launch.mailbox import INTERRUPTED, VARIABLE, Mailbox, Outcome, Worker, WorkerOutput
from samestep.launch.process import die_with_parent
from samestep.trainer.logs import status
from samestep.trainer.logs.terminal import say

# Port 0 is any free one.
ONE_NODE = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
_GRACE = 2  # seconds for the other workers to say what they saw, once one has gone
NO_RESTARTS_LEFT = "Giving up: no restarts are left (run.restarts). The same command resumes."
ENDED_EARLY = "Another rank had ended already. All ranks have to take part in that call."
#: Who starts the ranks again after a failure: torchrun, on one node or on several, or a supervisor of all nodes.
Role = Literal["alone", "among nodes", "supervised"]


def launch(arguments: list[str], ranks: int, config: Config, rendezvous: tuple[str, ...], *, is_script: bool) -> int:
    """Run `samestep ARGUMENTS` as `ranks` workers on this node, and return the status that they meant."""
    flags, signals = [*rendezvous, f"--max-restarts={config.run.restarts}"], stop_signals()
    with tempfile.TemporaryDirectory(prefix="samestep-") as lasting, status.present([config.run.folder]):
        env = {own_code.COPY: os.environ.get(own_code.COPY, os.path.join(lasting, "code.json"))}
        env[status.LAUNCHER] = status.process_name()
        role: Role = "alone" if rendezvous is ONE_NODE else "among nodes"
        while True:
            outcome = run_workers(arguments, ranks, flags, role, config.run.folder, is_script, signals, env)
            if outcome.message:
                say(outcome.message, sys.stderr)
            if outcome.kind != "replan":  # these do not count as restarts, because each plan needs less than the last
                return outcome.status


def stop_signals() -> list[int]:
    """A list to which each signal that asks for a stop is added from now on."""
    signals: list[int] = []
    for number in STOP_SIGNALS:
        signal.signal(number, lambda number, _: signals.append(number))
    return signals


def run_workers(
    arguments: list[str],
    ranks: int,
    flags: list[str],
    role: Role,
    run: Path,
    is_script: bool,
    signals: list[int],
    env: dict[str, str],
) -> Outcome:
    """One torchrun with these `flags`, to its end."""
    # -P keeps a user's data.py or launch.py from hiding a module.
    command = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *flags]
    command += ["--no-python", sys.executable, "-P", "-u", "-m", "samestep", *arguments]
    with tempfile.TemporaryDirectory(prefix="samestep-") as folder:
        output = WorkerOutput(mailbox := Mailbox(Path(folder)), run / "logs", is_script)
        return _Torchrun(mailbox, output, signals, role, run).run(command, ranks, env)


def stopping(signals: list[int]) -> str:
    hint = " A second Ctrl-C stops at once, without saving." if signal.SIGINT in signals else ""
    return f"Stopping: the ranks have been asked to save.{hint}"


class _Torchrun:
    def __init__(self, mailbox: Mailbox, output: WorkerOutput, signals: list[int], role: Role, run: Path) -> None:
        self.mailbox, self.signals, self.role, self.folder = mailbox, signals, role, run
        self.stderr = mailbox.folder / "stderr"
        self.worker_output = output
        self.failed: dict[str, float] = {}  # when each attempt lost its first worker
        self.explained: set[str] = set()
        self.told: set[str] = set()

    def run(self, command: list[str], ranks: int, variables: dict[str, str]) -> Outcome:
        env = {"OMP_NUM_THREADS": str(max(cores() // ranks, 1)), "TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "600", **os.environ}
        # A store that outlived its workers would give the next ones the addresses of the dead.
        env |= {VARIABLE: str(self.mailbox.folder), "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"} | variables
        with self.stderr.open("w") as stderr:
            # In a session of its own, torchrun never sees the terminal's Ctrl-C.
            process = subprocess.Popen(command, env=env, stderr=stderr, start_new_session=True, preexec_fn=_prepare)
        try:
            while (outcome := self._look(process.poll())) is None:
                time.sleep(0.05)
            return outcome
        finally:
            _kill_family(process)
            self.worker_output.copy_to_logs(self.mailbox.workers(), ended=True)

    def _look(self, exit_code: int | None) -> Outcome | None:
        """How the run ended, if it has."""
        workers = self.mailbox.workers()
        gone = [worker for worker in workers if not psutil.pid_exists(worker.pid)]
        outcomes = self.mailbox.outcomes()  # after `gone`, or an outcome could be missed
        self.worker_output.copy_to_logs(workers)
        for pid, outcome in outcomes.items():
            # With other nodes, it is torchrun that starts the ranks again with their new plan.
            ends_all = outcome.kind == "final" or (outcome.kind == "replan" and self.role != "among nodes")
            if ends_all and outcome.status not in (0, Stopped.status):
                crashed = outcome.shows_output or (outcome.status == 1 and outcome.kind == "final")
                return replace(outcome, message=outcome.message + self.worker_output.tail(pid)) if crashed else outcome
        last = [outcomes.get(worker.pid) for worker in workers if worker.attempt == workers[-1].attempt]
        echoes = [outcome.message for outcome in last if outcome and outcome.kind == "echo"]
        if echoes and Outcome(0) in last and all(last):  # a restart would run the whole script again, to the same end
            return Outcome(1, f"{echoes[0]}\n{ENDED_EARLY}")
        for worker in sorted(
            gone, key=lambda worker: worker.pid in outcomes and 1 + (outcomes[worker.pid].kind == "echo")
        ):
            if self.role == "supervised" and (failure := self._failure(worker, outcomes.get(worker.pid))):
                return failure
            self._note_loss(worker, outcomes.get(worker.pid), [w for w in workers if w.attempt == worker.attempt])
        if exit_code is not None:
            stopped = [outcome for outcome in outcomes.values() if outcome.status == Stopped.status]
            if stopped or (last and all(outcome and outcome.status == 0 for outcome in last)):
                return stopped[-1] if stopped else Outcome(0)
            # A script may end by os._exit(0), which leaves no outcome.
            return Outcome(1, self._cause_of_exit(exit_code)) if exit_code else Outcome(0)
        return self._pass_on_signals()

    def _failure(self, worker: Worker, outcome: Outcome | None) -> Outcome | None:
        """How a worker that has gone has failed, unless another attempt would end alike."""
        if outcome and outcome.kind == "final":
            return None
        if outcome is None:
            outcome = Outcome(1, self.worker_output.cause_of_death(worker), "retry")
            status.note_failure(outcome.message, self.folder)
        return replace(outcome, message=outcome.message + self.worker_output.tail(worker.pid))

    def _note_loss(self, worker: Worker, outcome: Outcome | None, fellows: list[Worker]) -> None:
        if outcome and outcome.kind == "final":
            return
        since = time.monotonic() - self.failed.setdefault(worker.attempt, time.monotonic())
        if (
            worker.attempt not in self.explained
            and (failure := self._failure(worker, outcome))
            and failure.kind != "echo"
        ):
            self.explained.add(worker.attempt)
            say(failure.as_told(self.told), sys.stderr)
        if since > _GRACE:
            # They wait in a collective that can never end, and torchrun would give them 30 s.
            self.explained.add(worker.attempt)
            kill(_processes(fellows))

    def _pass_on_signals(self) -> Outcome | None:
        if self.signals.count(signal.SIGINT) > 1:
            return INTERRUPTED
        if self.signals and self.role != "among nodes" and not self.mailbox.at_work.exists():
            return Outcome(Stopped.status, "Stopped before the first step.")
        if self.signals and not self.mailbox.stop_file.exists():
            # Through a file, because torchrun kills its workers 30 s after it passes on a signal.
            self.mailbox.stop_file.touch()
            if self.role != "supervised":
                say(stopping(self.signals), sys.stderr)
        return None

    def _cause_of_exit(self, exit_code: int) -> str:
        if self.told and exit_code > 0:
            return NO_RESTARTS_LEFT
        echoes = [outcome.message for outcome in self.mailbox.outcomes().values() if outcome.message]
        detail = echoes[0] if echoes else self.stderr.read_text(errors="replace")[-3000:]
        return f"torchrun ended with status {exit_code}.\n{detail}".rstrip()


def _prepare() -> None:
    die_with_parent()
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # it would kill torchrun, and a scheduler may send it to all


def _processes(workers: list[Worker]) -> list[psutil.Process]:
    """Those that still run, with their children. An id that has passed to a stranger is left alone."""
    found = []
    for worker in workers:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(worker.pid)
            if os.getpid() in (parent.pid for parent in process.parents()):
                found += [process, *process.children(recursive=True)]
    return found


def kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def _kill_family(torchrun: subprocess.Popen[bytes]) -> None:
    if torchrun.poll() is not None:
        return
    parent = psutil.Process(torchrun.pid)
    parent.suspend()  # or it would start new workers
    family = parent.children(recursive=True)
    kill([*family, parent])
    torchrun.wait()
    psutil.wait_procs(family, timeout=5)
