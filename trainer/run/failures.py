"""What an error says about its cause, and whether another attempt may go better."""

import contextlib
import traceback
from collections.abc import Iterator

from samestep.configs import Ending, Refusal, Restart, Stopped
from samestep.trainer.logs import status
from samestep.trainer.step.mesh import Mesh

_LOST_PEER = ("Connection closed by peer", "Connection reset", "Connection refused", "gloo/transport")
_PASSING = ("NCCL", "CUDA error: unspecified launch failure", "ECC error", "DataLoader worker (pid")


def is_echo(error: BaseException) -> bool:
    """Whether this rank has only noticed that another has gone."""
    return type(error).__module__.startswith("torch.distributed") or any(sign in str(error) for sign in _LOST_PEER)


def may_pass(error: Exception) -> bool:
    """A fault in the code or the data only repeats. One in the hardware or the file system may pass."""
    if isinstance(error, TimeoutError | ConnectionError):
        return True
    # Decoders raise OSError too, but with no error number. A loader's worker passes the number on only as text.
    from_the_system = type(error) is OSError and "[Errno" in str(error)
    return from_the_system or any(sign in str(error) for sign in _PASSING)


def described(error: BaseException, place: Mesh) -> str:
    """An Ending's message, or else a traceback. That of a user's script starts at its own first frame."""
    if isinstance(error, Ending):
        return str(error)
    start = link = error.__traceback__
    while link:
        if link.tb_frame.f_globals.get("__name__") == "samestep.launch.script":
            start = link.tb_next
        link = link.tb_next
    heading = f"Rank {place.rank} of {place.ranks} failed:\n" if place.ranks > 1 else ""
    return heading + "".join(traceback.format_exception(type(error), error, start)).rstrip()


def note(error: BaseException, place: Mesh) -> None:
    """Put a failure into the rank's log and the run's status."""
    is_told = isinstance(error, Refusal) and not place.leads  # by rank 0, unless the folder is another run's
    if isinstance(error, Exception) and not isinstance(error, Stopped | Restart) and not is_echo(error) and not is_told:
        status.note_failure(described(error, place))


@contextlib.contextmanager
def noting(place: Mesh) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note(error, place)
        raise
