"""A profiler trace of a few steps."""

import logging
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import torch

from samestep.trainer.step.mesh import Mesh, T

log = logging.getLogger(__name__)

_PROFILED = 3  # steps, after the first


def profiled(steps: Iterator[T], run: Path, mesh: Mesh) -> Generator[T, None, None]:
    path = run / "logs" / f"trace-rank-{mesh.rank}.json"

    def write(profiler: Any) -> None:
        profiler.export_chrome_trace(str(path))
        log.info("Wrote %s, which Perfetto or chrome://tracing opens.", path)

    schedule = torch.profiler.schedule(wait=0, warmup=1, active=_PROFILED, repeat=1)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=write, record_shapes=True, acc_events=True) as tracer:
        for step in steps:
            yield step
            tracer.step()
