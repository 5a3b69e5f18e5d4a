"""A script may end while it still holds an iterator of steps."""

import atexit
import weakref
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")


def closed_at_exit(steps: Generator[T, None, None]) -> Generator[T, None, None]:
    """Python itself would close it only after clearing the modules that its clean-up needs."""
    held = weakref.ref(steps)  # an iterator that the script drops is still closed at once

    @atexit.register
    def close() -> None:
        if still_held := held():
            still_held.close()

    return steps
