"""Messages and the progress bar."""

import contextlib
import logging
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from samestep.configs.secrets import masked
from samestep.wording import IMPORTANT

_CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def harmless(text: str) -> str:
    """The text without secrets, and with escapes in place of the characters that a terminal would obey."""
    return _CONTROL.sub(lambda found: found[0].encode("unicode_escape").decode(), masked(text))


def say(text: str, stream: TextIO) -> None:
    """Print in any locale. A closed pipe must not end a run."""
    encoding = stream.encoding or "utf-8"
    with contextlib.suppress(OSError):
        print(harmless(text).encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


class _Printer(logging.Handler):
    """Looks up sys.stdout for each line, because a progress bar redirects it."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage(), sys.stdout)


class _Stamped(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"{self.formatTime(record)} {harmless(record.getMessage())}"


@contextlib.contextmanager
def _handled_by(handler: logging.Handler) -> Iterator[None]:
    logger = logging.getLogger("samestep")
    logger.setLevel(logging.DEBUG)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()


def printing(shown: bool) -> contextlib.AbstractContextManager[None]:
    return _handled_by(_Printer(logging.INFO) if shown else logging.NullHandler())


@contextlib.contextmanager
def collecting_warnings(seen: list[str]) -> Iterator[list[str]]:
    """Important warnings are shown only the first time, and added to `seen`."""

    def is_new(record: logging.LogRecord) -> bool:
        if (message := record.getMessage()) in seen:
            return False
        seen.append(message)
        return True

    IMPORTANT.addFilter(is_new)
    try:
        yield seen
    finally:
        IMPORTANT.removeFilter(is_new)


def log_file(path: Path) -> contextlib.AbstractContextManager[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setFormatter(_Stamped())
    handler.handleError = lambda record: None  # type: ignore[method-assign]  # the checkpoint names a full disk
    return _handled_by(handler)


def table(rows: list[list[str]]) -> str:
    """The first column to the left, the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [[row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])] for row in rows]
    return "\n".join("  " + "  ".join(row).rstrip() for row in cells)


class Bar(contextlib.AbstractContextManager["Bar"]):
    """Progress bars by name. Shown only on a terminal."""

    def __init__(self, wanted: bool) -> None:
        self.visible = wanted and sys.stdout.isatty()
        self._tasks: dict[str, Any] = {}
        if self.visible:
            from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

            columns = TextColumn("{task.description}"), BarColumn(20), MofNCompleteColumn()
            self._bars = Progress(*columns, TextColumn("{task.fields[note]}"), transient=True, refresh_per_second=2)

    def update(self, name: str, done: int, total: int, note: str = "") -> None:
        if not self.visible:
            return
        if name not in self._tasks:
            self._bars.start()
            self._tasks[name] = self._bars.add_task(name, total=total, note=note)
        self._bars.update(self._tasks[name], completed=done, note=note)

    def remove(self, name: str) -> None:
        if name in self._tasks:
            self._bars.remove_task(self._tasks.pop(name))
            if not self._tasks:
                self._bars.stop()

    def __exit__(self, *_: object) -> None:
        for name in list(self._tasks):
            self.remove(name)
