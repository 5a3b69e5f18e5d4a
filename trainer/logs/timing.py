"""Where the time of a step goes."""

import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from samestep.trainer.devices import Moment
from samestep.trainer.progress import Report
from samestep.trainer.world import World

log = logging.getLogger(__name__)

_PROFILED = 3  # steps, after the first


class Waits:
    """The seconds that this rank has spent waiting: for its rows, and for the other ranks."""

    def __init__(self, world: World) -> None:
        self.data = 0.0
        self._world = world
        self._spans: list[tuple[Moment, Moment]] = []
        self._done: Moment | None = None

    def watch(self, loss: torch.Tensor) -> None:
        """Note when the backward pass of `loss` has done this rank's own work, before DDP waits for the exchange."""

        def note() -> None:
            self._done = Moment(self._world.device)

        engine: Any = torch.autograd.Variable._execution_engine
        if loss.requires_grad:
            loss.register_hook(lambda _: engine.queue_callback(note))

    def agreed(self) -> None:
        """The ranks have met."""
        if self._done is not None and self._world.size > 1:
            self._spans.append((self._done, Moment(self._world.device)))

    def take(self, seconds: float) -> tuple[float, float]:
        """Both waits as shares of `seconds`, as the mean over ranks, and start anew. All ranks call it."""
        others = sum(start.seconds_until(end) for start, end in self._spans)
        data, ranks = zip(*self._world.gather((self.data / seconds, others / seconds)), strict=True)
        self.data, self._spans = 0.0, []
        return sum(data) / len(data), sum(ranks) / len(ranks)


def profiled(reports: Iterator[Report], path: Path) -> Generator[Report, None, None]:
    """The same reports, and a trace of a few of their steps."""

    def write(profiler: Any) -> None:
        profiler.export_chrome_trace(str(path))
        log.info("Wrote %s, which Perfetto or chrome://tracing opens.", path)

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=_PROFILED, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True, acc_events=True) as tracer:
        for report in reports:
            yield report
            tracer.step()
