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
    """With a `count` of 0, the function runs in this process, as soon as it is submitted."""

    def __init__(self, function: Callable[..., T], count: int) -> None:
        self._function, self._pool = function, None
        if count:
            self._pool = ProcessPoolExecutor(
                count, multiprocessing.get_context("fork"), _begin, (function, os.getpid())
            )
            self._pool.submit(int).result()  # the first call forks them

    def submit(self, *arguments: Any) -> Future[T]:
        if self._pool:
            return self._pool.submit(_call, *arguments)
        done = Future[T]()
        done.set_result(self._function(*arguments))
        return done

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def in_parallel(function: Callable[..., T], calls: Iterator[tuple[Any, ...]], count: int) -> Generator[T, None, None]:
    """The results, in order. This process begins alone: a short job needs no others, and they inherit what it loads."""
    began = time.monotonic()
    for call in calls:
        yield function(*call)
        if count > 1 and sys.platform == "linux" and time.monotonic() - began > _ALONE:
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
