"""What a tracker has to do, and the thread that feeds it, so that neither its start nor its failure holds up a run."""

import contextlib
import json
import logging
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from samestep.configs import Config, Restart, Stopped
from samestep.text_files import replace_file
from samestep.trainer.logs.records import read_records

log = logging.getLogger(__name__)


class Tracker(ABC):
    """One run in one tracker. The same `run_id` continues it. All methods are called on one thread."""

    name: ClassVar[str]
    #: It gets each metric of each step once: what it has missed from metrics.jsonl, and no step that a resume repeats.
    catches_up: ClassVar[bool] = True

    def __init__(self, config: Config, run_id: str) -> None:
        self.config, self.folder, self.run_id = config, config.run.folder, run_id

    @abstractmethod
    def start(self) -> None: ...

    @abstractmethod
    def write(self, step: int, when: float, metrics: dict[str, float]) -> None:
        """`when` is in seconds since 1970."""

    @abstractmethod
    def show(self, step: int, samples: list[dict[str, Any]], origins: list[Path]) -> None:
        """Eval rows with their predictions, as texts and images. `origins` are the files that they come from."""

    @abstractmethod
    def finish(self, has_failed: bool) -> None: ...


class Feed(contextlib.AbstractContextManager["Feed"]):
    """Hands records to a tracker in the background."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._calls: queue.SimpleQueue[Callable[[], None] | bool] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._sent_file = tracker.folder / "logs" / f".sent-to-{tracker.name}-{tracker.run_id}.json"
        self._sent: dict[str, int] = {}  # each metric's latest step

    def write(self, record: dict[str, Any]) -> None:
        self._put(partial(self._send, record))

    def show(self, step: int, samples: list[dict[str, Any]], origins: list[Path]) -> None:
        if self._tracker.config.log.samples:
            self._put(partial(self._tracker.show, step, samples, origins))

    def _put(self, call: Callable[[], None]) -> None:
        if self._thread.ident is None:  # not sooner, so that importing a tracker never delays the first step
            self._thread.start()
        if self._thread.is_alive():
            self._calls.put(call)

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if error is None and self._tracker.catches_up:  # on a run that had no step left too
            self._put(lambda: None)
        if self._thread.is_alive():
            self._calls.put(error is not None and not issubclass(error, Stopped | Restart | GeneratorExit))
            self._thread.join(timeout=1 if error is KeyboardInterrupt else 120 if error is None else 15)

    def _serve(self) -> None:
        try:
            self._tracker.start()
            if self._tracker.catches_up:
                with contextlib.suppress(OSError, ValueError):
                    self._sent = json.loads(self._sent_file.read_bytes())
                for record in read_records(self._tracker.folder / "metrics.jsonl"):
                    self._send(record)
            while callable(call := self._calls.get()):
                call()
            self._tracker.finish(has_failed=call)
        except Exception as error:
            log.warning("%s failed, and the run goes on without it: %s", self._tracker.name, error)

    def _send(self, record: dict[str, Any]) -> None:
        step, names = record["step"], record.keys() - {"step", "time"}
        if new := {
            name: record[name] for name in names if record[name] is not None and step > self._sent.get(name, -1)
        }:
            self._tracker.write(step, record.get("time") or time.time(), new)
        if new and self._tracker.catches_up:
            self._sent |= dict.fromkeys(new, step)
            replace_file(self._sent_file, json.dumps(self._sent).encode())
