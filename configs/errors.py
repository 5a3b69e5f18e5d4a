"""The ways in which a command ends early, each with its exit status."""

import difflib
import signal
from collections.abc import Iterable

# Windows has no USR1.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR1") if hasattr(signal, name)]


class Ending(Exception):
    """An end that samestep can explain: the user sees the message and no traceback."""

    status: int


class Refusal(Ending):
    """The config, the data or the hardware cannot work. The message names the cause and the fix."""

    status = 2


class Failure(Ending):
    """Training cannot go on, and starting it again would end the same way."""

    status = 1


class Restart(Failure):
    """This attempt cannot go on, but it has left a better plan for the next."""


class Stopped(Ending):
    """A signal asked the run to stop, and all ranks did."""

    status = 75


def nearest(word: str, choices: Iterable[str]) -> str:
    """The choice that is most like `word`."""
    return max(choices, key=lambda choice: difflib.SequenceMatcher(None, word.lower(), choice.lower()).ratio())
