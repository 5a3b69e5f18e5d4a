"""What a start is doing, and how long each of its phases takes."""

import contextlib
import logging
import sys
import time
from collections.abc import Iterator

log = logging.getLogger(__name__)
_seconds: dict[str, float] = {}  # of this process's phases since the last report


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """A terminal shows its name meanwhile."""
    began = time.monotonic()
    log.log(logging.INFO if sys.stdout.isatty() else logging.DEBUG, "... %s", name)
    try:
        yield
    finally:
        _seconds[name] = _seconds.get(name, 0) + time.monotonic() - began


def report() -> dict[str, float]:
    """Log the phases so far, and return their seconds."""
    seconds = {name: round(each, 1) for name, each in _seconds.items()}
    _seconds.clear()
    log.info("The start took %.1f s: %s", sum(seconds.values()), ", ".join(f"{n} {s:.1f}" for n, s in seconds.items()))
    return seconds
