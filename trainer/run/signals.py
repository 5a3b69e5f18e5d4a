"""A signal only sets a flag. The ranks compare their flags once a step, and stop together."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from samestep.configs import STOP_SIGNALS, Stopped


@dataclass
class StopRequest:
    files: Sequence[str | Path] = ()  # they ask for a stop by existing
    eager: bool = False  # a signal that comes before `begin_work` stops at once
    on_work: Callable[[], None] | None = None
    on_hang: Callable[[str], None] | None = None  # ends the process with a message. Without it, hangs are not watched
    run_file: Path | None = None  # that `samestep stop` makes
    _signalled: set[int] = field(default_factory=set)

    def requested(self) -> bool:
        return bool(self._signalled) or self.by_file()

    def by_file(self) -> bool:
        return any(os.path.exists(file) for file in (*self.files, self.run_file) if file)

    def forget_signals(self) -> None:
        self._signalled.clear()

    def begin_work(self) -> None:
        """From here on there is something to save."""
        self.eager = False
        if self.on_work:
            self.on_work()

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
        if number == signal.SIGINT and (self.eager or number in self._signalled):
            raise KeyboardInterrupt
        if self.eager:
            raise SystemExit(Stopped.status)
        self._signalled.add(number)
