"""One process of a command, from its start to its exit status."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import NoReturn

from samestep import own_code
from samestep.configs import Config, Ending, Restart, Stopped
from samestep.configs.errors import HardwareFault
from samestep.launch.mailbox import INTERRUPTED, Mailbox, Outcome
from samestep.launch.process import die_with_parent, import_quickly, libraries_of
from samestep.launch.script import Script, pass_on_stop
from samestep.trainer.logs import status
from samestep.trainer.logs.phases import phase
from samestep.trainer.logs.terminal import say
from samestep.trainer.run import failures
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.mesh import Mesh

# Seconds. When a node joins, each torchrun ends its ranks. One that finds them gone already counts that as a restart.
_REGROUPING = 3


def work(command: str, config: Config, place: Mesh) -> int:
    """Run `command` as the rank at `place`."""
    mailbox = _sign_in(config, place, is_script=False)
    on_work = mailbox.at_work.touch if mailbox else None
    stop = replace(
        stop_request(place), eager=place.ranks == 1 and not place.is_elastic, on_work=on_work, on_hang=_on_hang(place)
    )
    with stop.listening():
        outcome = _attempt(lambda: _run(command, config, place, stop), place)
    if outcome.shows_output and outcome.status == Stopped.status:  # an eager stop
        outcome = Outcome(Stopped.status, "Stopped before the first step.")
    if place.ranks > 1 or mailbox or place.is_elastic:
        leave(outcome, place)
    if outcome.message:
        say(outcome.message, sys.stderr)
    return outcome.status


def work_on_script(script: Script, config: Config, place: Mesh) -> int:
    if mailbox := _sign_in(config, place, is_script=True):
        mailbox.at_work.touch()
    stop, stopped = stop_request(place), Outcome(Stopped.status, f"{script.path} was stopped by a signal.")
    pass_on_stop(stop.requested, end=lambda: leave(stopped, place))
    outcome = _attempt(script.run, place)
    if stop.requested() and outcome.kind == "echo":  # another rank has stopped
        leave(stopped, place)
    if stop.requested() and not outcome.status:  # it has handled TERM, and its work may be unfinished
        outcome = stopped
    if outcome.status and outcome is not stopped:
        leave(outcome, place)
    if place.leads and not outcome.status:
        script.warn_of_unused_overrides()
    if not mailbox:
        return outcome.status
    mailbox.post(outcome)
    return 0  # by a normal exit, which closes the script's files and runs its exit handlers


def _sign_in(config: Config, place: Mesh, *, is_script: bool) -> Mailbox | None:
    own_code.import_from_copy()
    if mailbox := Mailbox.of_launcher():
        die_with_parent()
        mailbox.sign_in(place.rank, captures_all=is_script)
        if place.leads and (count := int(os.environ["TORCHELASTIC_RESTART_COUNT"])):
            say(f"Restart {count} of at most {config.run.restarts} (run.restarts).", sys.stdout)
    return mailbox


def stop_request(place: Mesh) -> StopRequest:
    """A hang ends the process, which is for a launched rank to do and not for a notebook."""
    mailbox = Mailbox.of_launcher()
    files = [file for file in (os.environ.get("SAMESTEP_STOP_FILE"), mailbox and mailbox.stop_file) if file]
    return StopRequest(files, on_hang=_on_hang(place) if place.ranks > 1 or mailbox else None)


def _on_hang(place: Mesh) -> Callable[[str], None]:
    def end(message: str) -> None:
        status.note_failure(message)
        leave(Outcome(1, message, "retry"), place)

    return end


def leave(outcome: Outcome, place: Mesh) -> NoReturn:
    """End this rank at once. Threads that wait for another rank would block a normal exit."""
    code, mailbox = outcome.status, Mailbox.of_launcher()
    if mailbox:
        mailbox.post(outcome)
    elif outcome.message and not (code == Stopped.status and place.rank):
        # With no launcher to choose one message, rank 0 speaks first, and its exit ends the others.
        time.sleep(4 if outcome.kind == "echo" else 2 if place.rank else 0)
        say(outcome.message, sys.stderr)
    sys.stdout.flush()
    sys.stderr.flush()
    if outcome.kind == "regroup":
        time.sleep(_REGROUPING)
    elif code == Stopped.status and (
        mailbox or place.is_elastic or int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))
    ):
        code = 0  # torchrun would restart a stopped run
    os._exit(code)


def _run(command: str, config: Config, place: Mesh, stop: StopRequest) -> None:
    with phase("importing libraries"):
        import_quickly("samestep.trainer.run.commands", *libraries_of(config))
    from samestep.trainer.run import commands

    if command == "train":
        for _ in commands.train(config, place, stop=stop):
            pass
    else:
        (commands.evaluate if command == "eval" else commands.predict)(config, place, stop=stop)


def _attempt(action: Callable[[], None], place: Mesh) -> Outcome:
    try:
        with failures.noting(place):
            action()
    except SystemExit as exit:
        if isinstance(exit.code, str):
            return Outcome(1, exit.code)
        if exit.code:
            return Outcome(exit.code, f"Rank {place.rank} exited with status {exit.code}.", shows_output=True)
    except Ending as ending:
        return outcome_of(ending, place)
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        message = failures.described(error, place)
        return Outcome(
            1, message, "echo" if failures.is_echo(error) else "retry" if failures.may_pass(error) else "final"
        )
    return Outcome(0)


def outcome_of(ending: Ending, place: Mesh) -> Outcome:
    if isinstance(ending, Stopped) and ending.by_signal and place.is_elastic and not Mailbox.of_launcher():
        return Outcome(ending.status, "The step is saved, and torchrun goes on with the nodes that it has.", "regroup")
    if isinstance(ending, HardwareFault):
        return Outcome(ending.status, str(ending), "retry")
    return Outcome(ending.status, str(ending), "replan" if isinstance(ending, Restart) else "final")
