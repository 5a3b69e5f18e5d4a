"""A script may end while it still holds an iterator of steps."""

import atexit
import inspect
import weakref
from collections.abc import Generator
from typing import Any, TypeVar

T = TypeVar("T")

_held: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()


def closed_at_exit(steps: Generator[T, None, None]) -> Generator[T, None, None]:
    """Python itself would close it only after clearing the modules that its clean-up needs."""
    _held.add(steps)
    close_first_at_exit()
    return steps


def close_first_at_exit() -> None:
    """The iterators are closed before any exit handler that has been registered so far runs."""
    atexit.unregister(_close)
    atexit.register(_close)


def _close() -> None:
    for steps in list(_held):
        if inspect.getgeneratorstate(steps) == inspect.GEN_SUSPENDED:  # a daemon thread may be running it
            steps.close()
