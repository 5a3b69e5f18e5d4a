"""Taking a run's folder for this run alone."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from samestep.configs.errors import Refusal
from samestep.trainer.logs.terminal import log_file
from samestep.trainer.world import World


@contextlib.contextmanager
def claim(folder: Path, world: World) -> Iterator[None]:
    """Lock the folder, and open this rank's log. The system frees the lock of a process that dies."""
    with contextlib.ExitStack() as stack:
        fault, token = None, secrets.token_hex(8)
        if world.leads:
            try:
                (folder / "logs").mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / ".lock", timeout=3, thread_local=False))
                (folder / "logs" / f".{token}").touch()
            except Timeout:
                fault = f"Another run is using {folder}. Wait for it to end, or set another run.dir."
            except OSError as error:
                fault = f"run.dir is {folder}, which cannot be written: {error}. Set another run.dir."
        fault, token = world.leaders((fault, token))
        if fault:
            raise Refusal(fault)
        _check_shared(folder / "logs" / f".{token}", world)
        stack.enter_context(log_file(folder / "logs" / f"rank-{world.rank}.log"))
        yield


def _check_shared(token: Path, world: World) -> None:
    seen = world.gather(token.exists())
    if world.leads:
        token.unlink()
    if not all(seen):
        raise Refusal(f"Rank {seen.index(False)} does not see {token.parent.parent}. Put run.dir on shared storage.")
