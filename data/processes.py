"""Forked processes that call one function. It need not be picklable, and may keep state between calls."""

import collections
import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any, Generic, TypeVar

from samestep.configs import STOP_SIGNALS

T = TypeVar("T")

_ALONE = 1.0  # seconds

_function: Callable[..., Any]  # within a forked process


class Processes(Generic[T]):
    def __init__(self, function: Callable[..., T], count: int) -> None:
        self._pool = ProcessPoolExecutor(count, multiprocessing.get_context("fork"), _begin, (function, os.getpid()))
        self._pool.submit(int).result()  # the first call forks them

    def submit(self, *arguments: Any) -> Future[T]:
        return self._pool.submit(_call, *arguments)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)


class OneAhead(Generic[T]):
    """Calls a function. Between `start` and `stop`, a process makes the call that is expected next in the meantime."""

    def __init__(self, function: Callable[..., T], expected: Callable[[T], tuple[Any, ...] | None]) -> None:
        self._function, self._expected = function, expected
        self._process: Processes[T] | None = None
        self._asked: dict[tuple[Any, ...], Future[T]] = {}

    def start(self) -> None:
        self._process = Processes(self._function, 1)

    def stop(self) -> None:
        if process := self._process:
            self._process, self._asked = None, {}
            process.close()

    def __call__(self, *arguments: Any) -> T:
        if not self._process:
            return self._function(*arguments)
        result = (self._asked.pop(arguments, None) or self._process.submit(*arguments)).result()
        if following := self._expected(result):
            self._asked = {following: self._process.submit(*following)}
        return result


def in_parallel(function: Callable[..., T], calls: Iterator[tuple[Any, ...]], count: int) -> Generator[T, None, None]:
    """The results, in order. This process begins alone: a short job needs no others, and they inherit what it loads.

    It stays alone if the function uses a GPU, which a forked process cannot do.
    """
    began, allocations, may_fork = time.monotonic(), _gpu_allocations(), count > 1 and sys.platform == "linux"
    for call in calls:
        yield function(*call)
        if may_fork and time.monotonic() - began > _ALONE and _gpu_allocations() == allocations:
            break
    else:
        return
    with contextlib.closing(Processes(function, count)) as processes:
        running = collections.deque[Future[T]]()
        for call in calls:
            running.append(processes.submit(*call))
            if len(running) > 2 * count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


def _gpu_allocations() -> int:
    import torch

    return int(torch.cuda.memory_stats().get("allocation.all.allocated", 0))  # noqa: TID251 (only a real one minds a fork)


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _begin(function: Callable[..., Any], parent: int) -> None:
    """A terminal or a scheduler signals every process, but the parent needs these until it has stopped."""
    import torch

    global _function
    _function = function
    gc.freeze()  # what it inherits is neither its own to collect, nor worth looking through
    gc.set_threshold(100_000)  # a call's many small objects are freed at its end anyway
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    torch.set_num_threads(1)
    os.environ["TOKENIZERS_PARALLELISM"] = "false"

    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()


def _call(*arguments: Any) -> Any:
    return _function(*arguments)
