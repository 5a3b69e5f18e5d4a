"""Taking a run's folder for this run alone."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from samestep.configs import Refusal
from samestep.trainer.run.logs.terminal import log_file
from samestep.trainer.step.mesh import Mesh


@contextlib.contextmanager
def claim(folder: Path, mesh: Mesh) -> Iterator[None]:
    """Lock the folder, and open this rank's log. The system frees the lock of a process that dies."""
    with contextlib.ExitStack() as stack:
        fault, token = None, secrets.token_hex(8)
        if mesh.leads:
            try:
                (folder / "logs").mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / ".lock", timeout=3, thread_local=False))
                (folder / "logs" / f".{token}").touch()
            except Timeout:
                fault = f"Another run is using {folder}. Wait for it to end, or set another run.dir."
            except OSError as error:
                fault = f"run.dir is {folder}, which cannot be written: {error}. Set another run.dir."
        fault, token = mesh.broadcast((fault, token))
        if fault:
            raise Refusal(fault)
        _check_shared(folder / "logs" / f".{token}", mesh)
        stack.enter_context(log_file(folder / "logs" / f"rank-{mesh.rank}.log"))
        yield


def _check_shared(token: Path, mesh: Mesh) -> None:
    seen = mesh.gather(token.exists())
    if mesh.leads:
        token.unlink()
    if not all(seen):
        raise Refusal(f"Rank {seen.index(False)} does not see {token.parent.parent}. Put run.dir on shared storage.")
