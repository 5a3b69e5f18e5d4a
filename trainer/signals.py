"""A signal only sets a flag. The ranks compare their flags once a step, and stop together."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from samestep.configs.errors import STOP_SIGNALS, Stopped


class StopRequest:
    """`files` ask for a stop by existing. If `eager`, a signal that comes before `begin_work` stops at once."""

    def __init__(
        self, files: Iterable[str | Path] = (), eager: bool = False, on_work: Callable[[], None] | None = None
    ) -> None:
        self._files, self._eager, self._on_work = list(files), eager, on_work
        self._signalled: set[int] = set()

    def requested(self) -> bool:
        return bool(self._signalled) or any(map(os.path.exists, self._files))

    def begin_work(self) -> None:
        """From here on there is something to save."""
        self._eager = False
        if self._on_work:
            self._on_work()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {number: signal.signal(number, self._note) for number in STOP_SIGNALS}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _note(self, number: int, _: object) -> None:
        if number == signal.SIGINT and (self._eager or number in self._signalled):
            raise KeyboardInterrupt
        if self._eager:
            raise SystemExit(Stopped.status)
        self._signalled.add(number)
