"""A run's own files. Any task needs this, so it imports no transformers, which is slow to load."""

from pathlib import Path
from typing import NamedTuple


class Restored(NamedTuple):
    """Where a task that continues, evaluates or exports a run takes that run's files from."""

    folder: Path  # what `save_assets` or `export` wrote
    parameters: dict[str, bool] | None = None  # of the checkpoint that the weights will come from: does each train?
