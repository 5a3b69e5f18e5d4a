"""How workers tell their launcher how they ended. torchrun flattens every exit status to 1."""

import json
import os
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

VARIABLE = "SAMESTEP_MAILBOX"


@dataclass(frozen=True)
class Outcome:
    status: int
    message: str = ""
    retry: bool = False  # another attempt may end differently
    echo: bool = False  # only the result of another rank's end
    time: float = field(default_factory=time.time)


class Mailbox:
    """A folder that belongs to one launcher."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @staticmethod
    def of_launcher() -> "Mailbox | None":
        return Mailbox(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def post(self, outcome: Outcome) -> None:
        draft = self.folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(asdict(outcome)))
        draft.replace(draft.with_suffix(".json"))

    def outcomes(self) -> list[Outcome]:
        """Oldest first."""
        found = [Outcome(**json.loads(path.read_text())) for path in self.folder.glob("*.json")]
        return sorted(found, key=lambda outcome: outcome.time)
