"""Running a command on the hosts that are there, again and again until it has ended.

Each attempt is a torchrun of a fixed size, whose rendezvous is on the first host that works. So any host may go, the
first one too. One that comes back waits on a connection of its own until the others have saved.
"""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samestep import own_code
from samestep.configs import Config, Refusal, Stopped
from samestep.configs.load import dump
from samestep.launch import local, slurm
from samestep.launch.hosts import node
from samestep.launch.hosts.connection import Connection
from samestep.launch.hosts.restarts import Attempt, Restarts
from samestep.launch.mailbox import INTERRUPTED, Outcome
from samestep.launch.script import Script
from samestep.trainer.logs import status
from samestep.trainer.logs.terminal import say
from samestep.trainer.step.mesh import ELASTIC
from samestep.wording import counted

#: The environment variables that the hosts get, by how their names start.
_PASSED_ON = "HF_", "WANDB_", "MLFLOW_", "SAMESTEP_", "NCCL_", "GLOO_", "TORCH", "PYTORCH_", "TRANSFORMERS_", "OMP_"
_GRACE = 3  # seconds for the other hosts to say what they saw, once one has failed
_RETRY = 3, 60  # seconds until a host is called again: at first, and at most
_ADVICE = f"Each has to let `ssh HOST {sys.executable} -m samestep --help` run without a question."


@dataclass(frozen=True)
class Hosts:
    names: list[str]
    least: int
    most: int
    reach: Callable[[str], list[str]]  # the command that starts node.py on one
    is_elastic: bool  # a range was asked for, even if there are no hosts to spare
    are_allocated: bool  # by SLURM, which gives a job no node back


def supervise(command: str, config: Config, script: Script | None, gpus: int, hosts: Hosts) -> int:
    """Run `samestep COMMAND` with `gpus` ranks on each host, and return its exit status."""
    run = config.run.folder.absolute()
    try:
        (run / "logs").mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Refusal(f"run.dir is {run}, which cannot be written: {error}. Set another run.dir.") from None
    with tempfile.TemporaryDirectory(prefix=".hosts-", dir=run / "logs", ignore_cleanup_errors=True) as shared:
        frozen = Path(shared, "config.yaml")  # so that an edit does not reach a restart
        frozen.write_text(dump(config), encoding="utf-8")
        env = {name: value for name, value in os.environ.items() if name.startswith(_PASSED_ON)}
        env = {own_code.COPY: os.path.join(shared, "code.json")} | env | {status.LAUNCHER: status.process_name()}
        words = script.words() if script else [str(frozen)]
        job = {"words": [command, *words], "gpus": gpus, "is_script": bool(script), "run": str(run)}
        job |= {"folder": os.getcwd(), "token": str(frozen), "env": env | ({ELASTIC: "1"} if hosts.is_elastic else {})}
        supervisor = _Supervisor(hosts, job, gpus, config)
        try:
            with status.present([run]):
                outcome = supervisor.run()
        finally:
            supervisor.close(list(supervisor.lines))
    if outcome.status in (1, slurm.TOO_FEW_NODES):
        status.note_failure(outcome.message, run)
    if outcome.message:
        say(outcome.message, sys.stderr)
    return outcome.status


@dataclass
class _Supervisor:
    hosts: Hosts
    job: dict[str, Any]
    gpus: int
    config: Config
    lines: dict[str, Connection] = field(default_factory=dict)
    absent: dict[str, str] = field(default_factory=dict)  # why each host that has failed to answer did
    due: dict[str, tuple[float, float]] = field(default_factory=dict)  # when it is called again, after which pause

    def __post_init__(self) -> None:
        self.signals, self.installed = local.stop_signals(), node.installed()
        spare = len(self.hosts.names) - self.hosts.least
        self.restarts = Restarts(self.config.run.restarts, self.gpus, spare, self.hosts.is_elastic)

    def run(self) -> Outcome:
        members = self._gather(is_first=True)
        while len(members) >= self.hosts.least:
            say(f"Starting on {', '.join(members)}.", sys.stderr)
            attempt = self._attempt(members)
            self.close(members)
            for host, why in attempt.lost.items():
                say(f"{host} is lost. {why}", sys.stderr)
                self._note_absence(host, why)
            if ending := INTERRUPTED if self._is_interrupted else self.restarts.ending(attempt, self._is_stopping):
                return ending
            members = self._gather(is_first=False)
        if not self._is_stopping:
            return Outcome(slurm.TOO_FEW_NODES if self.hosts.are_allocated else 1, self._shortage(members))
        return INTERRUPTED if self._is_interrupted else Outcome(Stopped.status, "Stopped. The same command resumes.")

    @property
    def _is_interrupted(self) -> bool:
        return self.signals.count(signal.SIGINT) > 1

    @property
    def _is_stopping(self) -> bool:
        return bool(self.signals) or os.path.exists(os.environ.get("SAMESTEP_STOP_FILE", ""))

    def _gather(self, is_first: bool) -> list[str]:
        """The hosts for the next attempt, once all have answered that are expected to. None, after a signal."""
        patience = 0 if is_first or self.hosts.are_allocated else self.config.run.hang_timeout
        deadline = time.monotonic() + patience
        for ready in self._ticks([], is_first):
            if self._is_stopping:
                return []
            awaited = {*self.hosts.names} - {*ready, *self.absent, *self.restarts.left_out}
            is_decided = not awaited and (len(ready) >= self.hosts.least or time.monotonic() > deadline)
            if len(ready) >= self.hosts.most or is_decided:
                break
        if is_first and len(ready) < self.hosts.least:
            raise Refusal(self._shortage(ready) + f"\n{_ADVICE}" * (not self.hosts.are_allocated))
        for host, why in self.absent.items() if is_first else ():
            say(f"Going on without {host}, until it answers. {why}", sys.stderr)
        return ready[: self.hosts.most]

    def _shortage(self, ready: list[str]) -> str:
        needed = f"The run needs {counted(self.hosts.least, 'host')}, and has {len(ready)}."
        return "\n  ".join([needed, *(f"{host}: {why}" for host, why in self.absent.items())])

    def _ticks(self, members: list[str], is_first: bool = False) -> Iterator[list[str]]:
        """Keep a line to every host that may work. Yields, for ever, those beside the `members` that are ready."""
        while True:
            for host in (host for host in self.hosts.names if host not in (*members, *self.restarts.left_out)):
                if host not in self.lines and time.monotonic() >= self.due.get(host, (0, 0))[0]:
                    self.lines[host] = Connection(host, self.hosts.reach(host), self.job)
                if (line := self.lines.get(host)) and (why := line.lost or self._fault_of(line)):
                    if is_first and not line.lost:
                        raise Refusal(f"{host}: {why}")
                    self.close([host])
                    self._note_absence(host, why)
                elif line and line.ready:
                    self.absent.pop(host, None)
                    self.due.pop(host, None)
            for line in self.lines.values():
                line.keep_alive()
            others = (self.lines[host] for host in self.hosts.names if host in self.lines and host not in members)
            yield [line.host for line in others if line.ready and not self._fault_of(line)]
            time.sleep(0.05)

    def _note_absence(self, host: str, why: str) -> None:
        pause = min(1.5 * self.due[host][1], _RETRY[1]) if host in self.due else _RETRY[0]
        self.absent[host], self.due[host] = why, (time.monotonic() + pause, pause)

    def _fault_of(self, line: Connection) -> str | None:
        if line.ready and (theirs := line.ready["installed"]) != self.installed:
            return f"It has {theirs}, and this machine {self.installed}. Install the same on all."
        if line.ready and not line.ready["sees"]:
            return f"It does not see {self.job['run']} and {os.getcwd()}. Put both on storage that all hosts share."
        return None

    def _attempt(self, members: list[str]) -> Attempt:
        """Start the ranks, and wait until they have ended or cannot go on."""
        lines, has_asked, deadline = [self.lines[host] for host in members], False, float("inf")
        first, outcomes = lines[0].ready or {}, dict[str, Outcome]()
        meeting = [f"--master-addr={first['address'] or members[0]}", f"--master-port={first['port']}"]
        for at, line in enumerate(lines):
            line.send(flags=[f"--nnodes={len(lines)}", f"--node-rank={at}", *meeting, "--max-restarts=0"])
        for waiting in self._ticks(members):
            joins = waiting[: self.hosts.most - len(members)]
            if (self.signals or joins) and not has_asked:
                say(
                    local.stopping(self.signals) if self.signals else f"{', '.join(joins)} joins after a save.",
                    sys.stderr,
                )
                has_asked = True
                for line in lines:
                    line.send(stop=True)
            for line in lines:
                if line.outcome:
                    outcomes.setdefault(line.host, line.outcome)
                if line.lost or (line.outcome and line.outcome.status):
                    # A rank that has only lost a peer, or has stopped, may be ahead of the host that tells why.
                    is_early = line.outcome and (line.outcome.kind == "echo" or line.outcome.status == Stopped.status)
                    deadline = min(deadline, time.monotonic() + _GRACE + 2 * node.SILENCE * bool(is_early))
            open_lines = [line for line in lines if line.host not in outcomes and not line.lost]
            is_late = time.monotonic() > deadline and not any(line.is_quiet for line in open_lines)
            if not open_lines or is_late or self._is_interrupted:
                break
        return Attempt(members, outcomes, {line.host: why for line in lines if (why := line.lost)}, has_asked)

    def close(self, hosts: list[str]) -> None:
        lines = [self.lines.pop(host) for host in hosts]
        for line in lines:
            line.hang_up()
        for line in lines:
            line.close()
