"""Taking a run's folder for this run alone, unless it holds a user's files under samestep's names."""

import contextlib
import json
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from samestep import own_code
from samestep.configs import Refusal, Split
from samestep.data.privacy import restrict
from samestep.trainer.checkpoint import manifest
from samestep.trainer.export import directory
from samestep.trainer.logs.terminal import log_file
from samestep.trainer.step.mesh import Mesh

_LEASE = 120  # seconds for which a network file system may keep the lock of a node that has gone


@contextlib.contextmanager
def claim(folder: Path, mesh: Mesh, origins: list[Path]) -> Iterator[None]:
    """Lock the folder, and open this rank's log. The system frees the lock of a process that dies."""
    with contextlib.ExitStack() as stack:
        fault, token = None, secrets.token_hex(8)
        patience = _LEASE if own_code.is_restart() or mesh.is_elastic else 3
        if mesh.leads:
            try:
                (folder / "logs").mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(folder / ".lock", timeout=patience, thread_local=False))
                (folder / "logs" / f".{token}").touch()
            except Timeout:
                fault = f"Another run is using {folder}. Wait for it to end, or set another run.dir."
            except OSError as error:
                fault = f"run.dir is {folder}, which cannot be written: {error}. Set another run.dir."
        fault, token = mesh.broadcast((fault, token))
        if fault:
            raise Refusal(fault)
        _check_shared(folder / "logs" / f".{token}", mesh)
        restrict(own_log := folder / "logs" / f"rank-{mesh.rank}.log", origins)  # its messages quote rows
        stack.enter_context(log_file(own_log))
        yield


def _check_shared(token: Path, mesh: Mesh) -> None:
    seen = mesh.gather(token.exists())
    if mesh.leads:
        token.unlink()
    if not all(seen):
        raise Refusal(f"Rank {seen.index(False)} does not see {token.parent.parent}. Put run.dir on shared storage.")


def overwritten(run: Path, split: Split) -> str | None:
    """Which of a user's files the run would overwrite, as a message. `split` stands for train, eval or predict."""
    owners: dict[str, Callable[[Path], bool]] = {"predictions.jsonl": _starts_with({"prediction"})}
    if split != "test":
        owners = {
            "metrics.jsonl": _starts_with({"step", "train/epoch"}, {"eval/count"}),
            "samples.json": _starts_with({"rows", "step"}),
        }
    if split == "train":
        owners["starts.jsonl"] = _starts_with({"hardware", "plan"})
    if split == "train" and not manifest.saved_steps(run):
        owners["base"] = lambda folder: manifest.holds_only_its_own(folder) or _is_empty(folder)
        if directory.holds_model(run / "model"):
            return f"{run} holds a model but no checkpoint to resume. Training would replace it: set another run.dir."
    foreign = [run / name for name, is_ours in owners.items() if (run / name).exists() and not is_ours(run / name)]
    if not (run / "logs/rank-0.log").exists():
        foreign += run.glob("predictions/[0-9]*.png" if split == "test" else "samples/[0-9]*-*.png")
    advice = "was not written by samestep, and this run would overwrite it. Move it, or set another run.dir."
    return f"{foreign[0]} {advice}" if foreign else None


def _starts_with(*key_sets: set[str]) -> Callable[[Path], bool]:
    """A file whose first line is an object with one of these sets of keys. A kill may have cut that line short."""

    def is_ours(path: Path) -> bool:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            line = file.readline()
        try:
            record = json.loads(line)
        except ValueError:
            return not line or (line.startswith(b'{"step": ') and not line.endswith(b"\n"))
        found = {re.sub("^eval/.+/", "eval/", key) for key in record} if isinstance(record, dict) else set()
        return any(keys <= found for keys in key_sets)

    return is_ours


def _is_empty(folder: Path) -> bool:
    return folder.is_dir() and not folder.is_symlink() and not any(folder.iterdir())
