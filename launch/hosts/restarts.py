"""What follows from the way in which an attempt on several hosts has ended."""

import sys
from collections import Counter
from dataclasses import dataclass, field

from samestep.configs import Stopped
from samestep.launch import local
from samestep.launch.mailbox import Outcome
from samestep.trainer.logs.terminal import say

_MOST_LOSSES = 100  # of hosts, in an elastic run
_TELLING = ["final", "replan", "retry", "echo"]  # the kinds of failure, from the one that says most of its cause


@dataclass(frozen=True)
class Attempt:
    members: list[str]  # in the order of their ranks
    outcomes: dict[str, Outcome]  # in the order in which they came
    lost: dict[str, str]  # the hosts that have gone without one, and how
    has_asked: bool = False  # its ranks were asked to save and stop


@dataclass
class Restarts:
    most: int
    gpus: int  # of each host
    spare: int  # the hosts that the run can do without
    is_elastic: bool
    left_out: set[str] = field(default_factory=set)
    _suspected: Counter[str] = field(default_factory=Counter)
    _told: set[str] = field(default_factory=set)
    _count: int = 0
    _losses: int = 0

    def ending(self, attempt: Attempt, is_stopping: bool) -> Outcome | None:
        """How the run has ended, or None if it goes on."""
        outcomes = list(attempt.outcomes.values())
        failures = [each for each in outcomes if each.status not in (0, Stopped.status)]
        failure = min(failures, key=lambda each: _TELLING.index(each.kind), default=None)
        stopped = next((each for each in outcomes if each.status == Stopped.status), None)
        if not (attempt.lost or failure):
            return None if stopped and attempt.has_asked and not is_stopping else stopped or Outcome(0)
        if is_stopping:
            return stopped or failure or Outcome(1, "The ranks could not save.")
        # NCCL aborts the ranks that wait for a lost host, and that looks like a fault of their own.
        if not failure or (attempt.lost and failure.kind in ("retry", "echo")):
            return self._after_loss()
        if failure.kind == "echo" and Outcome(0) in outcomes:
            return Outcome(1, f"{failure.message}\n{local.ENDED_EARLY}")
        return self._after_failure(failure, self._suspect(attempt, failure))

    def _suspect(self, attempt: Attempt, failure: Outcome) -> str | None:
        """An error that several hosts have is in the code or the data."""
        hosts = [host for host, each in attempt.outcomes.items() if each.kind == "final" and each.status == 1]
        if failure.kind == "final":
            return hosts[0] if len(hosts) == 1 else None
        is_named = failure.kind == "retry" and failure.suspect is not None
        return attempt.members[(failure.suspect or 0) // self.gpus] if is_named else None

    def _after_loss(self) -> Outcome | None:
        if not self.is_elastic:
            return self._restart()
        self._losses += 1
        return None if self._losses < _MOST_LOSSES else Outcome(1, f"Giving up: {_MOST_LOSSES} hosts were lost.")

    def _after_failure(self, failure: Outcome, suspect: str | None) -> Outcome | None:
        """A host that fails a second time is left out, if the run can do without it."""
        leaves = suspect in self._suspected and len(self.left_out) < self.spare
        if failure.kind == "final" and not leaves:
            return failure
        say(failure.as_told(self._told), sys.stderr)
        self._suspected.update(filter(None, [suspect]))
        if suspect and leaves:
            say(f"{suspect} has failed twice, so it is left out from here on.", sys.stderr)
            self.left_out.add(suspect)
        return None if leaves or failure.kind == "replan" else self._restart()

    def _restart(self) -> Outcome | None:
        if self._count == self.most:
            return Outcome(1, local.NO_RESTARTS_LEFT)
        self._count += 1
        say(f"Restart {self._count} of at most {self.most} (run.restarts).", sys.stderr)
        return None
