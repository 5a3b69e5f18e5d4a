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


class HardwareFault(Failure):
    """A rank computes something else than the others. The message starts with that rank, if it is known."""


class Stopped(Ending):
    """A signal or a file asked the run to stop, and all ranks did."""

    status = 75
    by_signal = False  # and by no file. That is also how an elastic torchrun takes in another node


def did_you_mean(word: str, choices: Iterable[str], prefix: str = "") -> str:
    """A sentence to append to a message, if one of `choices` is near `word`."""
    by_lower = {choice.lower(): choice for choice in choices}
    near = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=0.65)
    near = near or [choice for choice in by_lower if len(word) > 2 and choice.startswith(word.lower())]
    return f" Did you mean {prefix}{by_lower[near[0]]}?" if near else ""
