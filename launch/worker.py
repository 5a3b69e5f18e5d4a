"""One process of a command, from its start to its exit status."""

import os
import sys
import traceback
from collections.abc import Callable

from samestep.configs.errors import Ending, Stopped
from samestep.configs.layout import Place
from samestep.configs.schema import Config
from samestep.launch.mailbox import Mailbox, Outcome
from samestep.launch.process import die_with_parent, quieten_libraries

INTERRUPTED = 130


def work(command: str, config: Config, place: Place) -> int:
    """Run `command` as the rank at `place`."""
    mailbox = Mailbox.of_launcher()
    if mailbox:
        die_with_parent()
        if place.rank == 0:
            os.dup2(1, 2)  # the launcher hides torchrun's stderr, which workers inherit
    outcome = attempt(lambda: _run(command, config, place), place)
    if mailbox:
        mailbox.post(outcome)
    elif outcome.message and (place.rank == 0 or outcome.status != Stopped.status) and not outcome.echo:
        print(outcome.message, file=sys.stderr)
    if place.ranks == 1 and not mailbox:
        return outcome.status
    sys.stdout.flush()
    # Threads that wait for a rank that is gone would block a normal exit.
    os._exit(0 if outcome.status == Stopped.status and mailbox else outcome.status)


def attempt(action: Callable[[], object], place: Place) -> Outcome:
    try:
        quieten_libraries()
        action()
    except Ending as ending:
        return Outcome(ending.status, str(ending))
    except KeyboardInterrupt:
        return Outcome(INTERRUPTED, "Interrupted. The same command resumes from the last checkpoint, if any.")
    except Exception as error:
        where = f"Rank {place.rank} of {place.ranks} failed:\n" if place.ranks > 1 else ""
        return Outcome(1, where + traceback.format_exc().rstrip(), echo=_is_lost_peer(error))
    return Outcome(0)


def _run(command: str, config: Config, place: Place) -> None:
    from samestep.launch import commands

    if command == "train":
        for _ in commands.train(config, place):
            pass
    elif command == "eval":
        commands.evaluate(config, place)
    else:
        commands.predict(config, place)


def _is_lost_peer(error: Exception) -> bool:
    signs = ("Connection closed by peer", "Connection reset", "Broken pipe", "NCCL", "gloo/transport")
    return type(error).__module__.startswith("torch.distributed") or any(sign in str(error) for sign in signs)
