"""How workers tell their launcher how they ended. torchrun flattens every exit status to 1."""

import faulthandler
import json
import os
import sys
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

VARIABLE = "SAMESTEP_MAILBOX"


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    # final: another attempt would end alike. retry: it might not. replan: it has a better memory plan.
    # echo: this rank only noticed that another had gone.
    kind: Literal["final", "retry", "replan", "echo"] = "final"
    shows_output: bool = False  # the message needs the last lines that the rank has written


INTERRUPTED = Outcome(130, "Interrupted. The same command resumes from the last checkpoint, if there is one.")


@dataclass(frozen=True)
class Worker:
    pid: int
    rank: int
    attempt: str


class Mailbox:
    """A folder that belongs to one launcher."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.stop_file = folder / "stop"
        self.at_work = folder / "at-work"  # exists once there is something to save

    @staticmethod
    def of_launcher() -> "Mailbox | None":
        return Mailbox(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def sign_in(self, rank: int, *, captures_all: bool) -> None:
        """With `captures_all`, the launcher also gets this rank's stdout, and on rank 0 both streams."""
        attempt = f"{os.environ['TORCHELASTIC_RESTART_COUNT']}+{os.environ['MASTER_PORT']}"
        # Workers inherit torchrun's stderr, which the launcher hides. Rank 0 keeps the terminal for its progress bars.
        with self.stderr_file(os.getpid()).open("ab") as file:
            if captures_all:
                os.dup2(file.fileno(), 1)
            os.dup2(file.fileno() if rank else sys.stdout.fileno(), 2)
        faulthandler.enable(self.crash_file(os.getpid()).open("ab"), all_threads=False)
        self._write("worker", asdict(Worker(os.getpid(), rank, attempt)))

    def stderr_file(self, pid: int) -> Path:
        return self.folder / f"{pid}.stderr"

    def crash_file(self, pid: int) -> Path:
        """Where a worker that native code aborts leaves the cause and its Python stack."""
        return self.folder / f"{pid}.crash"

    def post(self, outcome: Outcome) -> None:
        self._write("outcome", asdict(outcome))

    def workers(self) -> list[Worker]:
        """Oldest first."""
        return [Worker(**json.loads(path.read_text())) for path in self._files("worker")]

    def outcomes(self) -> dict[int, Outcome]:
        """The workers' outcomes by process id, oldest first."""
        return {int(path.stem): Outcome(**json.loads(path.read_text())) for path in self._files("outcome")}

    def _files(self, suffix: str) -> list[Path]:
        return sorted(self.folder.glob(f"*.{suffix}"), key=lambda path: path.stat().st_mtime_ns)

    def _write(self, suffix: str, content: dict[str, object]) -> None:
        draft = self.folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(content))
        draft.replace(draft.with_suffix(f".{suffix}"))
