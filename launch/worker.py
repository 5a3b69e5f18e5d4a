"""One process of a command, from its start to its exit status."""

import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import NoReturn

from samestep.configs import Config, Ending, Restart, Stopped
from samestep.launch.mailbox import INTERRUPTED, Mailbox, Outcome
from samestep.launch.process import die_with_parent, import_quickly, use_huge_pages
from samestep.trainer.run.logs.terminal import say
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.mesh import Mesh

_LOST_PEER = ("Connection closed by peer", "Connection reset", "Connection refused", "gloo/transport")
_PASSING = ("NCCL", "CUDA error: unspecified launch failure", "ECC error", "DataLoader worker (pid")


def work(command: str, config: Config, place: Mesh) -> int:
    """Run `command` as the rank at `place`."""
    mailbox = Mailbox.of_launcher()
    if mailbox:
        die_with_parent()
        mailbox.sign_in(place.rank)
        if place.rank == 0 and (count := int(os.environ["TORCHELASTIC_RESTART_COUNT"])):
            say(f"Restart {count} of at most {config.run.restarts} (run.restarts).", sys.stdout)
    files = [os.environ.get("SAMESTEP_STOP_FILE"), str(mailbox.stop_file) if mailbox else None]
    on_work = mailbox.at_work.touch if mailbox else None
    stop = StopRequest([file for file in files if file], place.ranks == 1, on_work, on_hang(place))
    with stop.listening():
        outcome = _attempt(command, config, place, stop)
    if place.ranks > 1 or mailbox:
        leave(outcome, place)
    if outcome.message:
        say(outcome.message, sys.stderr)
    return outcome.status


def on_hang(place: Mesh) -> Callable[[str], None]:
    return lambda message: leave(Outcome(1, message, "retry"), place)


def leave(outcome: Outcome, place: Mesh) -> NoReturn:
    """End this rank at once. Threads that wait for another rank would block a normal exit."""
    status, mailbox = outcome.status, Mailbox.of_launcher()
    if mailbox:
        mailbox.post(outcome)
    elif outcome.message and not (status == Stopped.status and place.rank):
        # With no launcher to choose one message, rank 0 speaks first, and its exit ends the others.
        time.sleep(4 if outcome.kind == "echo" else 2 if place.rank else 0)
        say(outcome.message, sys.stderr)
    if status == Stopped.status and (mailbox or int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))):
        status = 0  # torchrun would restart a stopped run
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _attempt(command: str, config: Config, place: Mesh, stop: StopRequest) -> Outcome:
    try:
        use_huge_pages()
        pretrained = ["transformers.modeling_utils", "transformers.masking_utils"] if config.model.name else []
        import_quickly("samestep.trainer.run.commands", "torch._dynamo", *pretrained)  # an optimizer imports _dynamo
        from samestep.trainer.run import commands

        if command == "train":
            for _ in commands.train(config, place, stop=stop):
                pass
        else:
            (commands.evaluate if command == "eval" else commands.predict)(config, place, stop=stop)
    except Ending as ending:
        return Outcome(ending.status, str(ending), "replan" if isinstance(ending, Restart) else "final")
    except KeyboardInterrupt:
        return INTERRUPTED
    except Exception as error:
        heading = f"Rank {place.rank} of {place.ranks} failed:\n" if place.ranks > 1 else ""
        message = heading + traceback.format_exc().rstrip()
        if type(error).__module__.startswith("torch.distributed") or any(sign in str(error) for sign in _LOST_PEER):
            return Outcome(1, message, "echo")
        return Outcome(1, message, "retry" if _may_pass(error) else "final")
    return Outcome(0)


def _may_pass(error: Exception) -> bool:
    """A fault in the code or the data only repeats. One in the hardware or the file system may pass."""
    if isinstance(error, TimeoutError | ConnectionError):
        return True
    # Decoders raise OSError too, but with no error number. A loader's worker passes the number on only as text.
    from_the_system = type(error) is OSError and "[Errno" in str(error)
    return from_the_system or any(sign in str(error) for sign in _PASSING)
