"""A signal only sets a flag. The ranks compare their flags once a step, and stop together."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from samestep.configs.errors import STOP_SIGNALS


class StopRequest:
    def __init__(self) -> None:
        self._signalled: set[int] = set()
        # A launcher asks through a file, because torchrun kills workers 30 s after it passes on a signal.
        self._file = os.environ.get("SAMESTEP_STOP_FILE")

    def requested(self) -> bool:
        return bool(self._signalled) or (self._file is not None and Path(self._file).exists())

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
        if number == signal.SIGINT and number in self._signalled:
            raise KeyboardInterrupt
        self._signalled.add(number)
