"""The commands as Python functions. They run in this process, alone or as a rank under torchrun."""

import contextlib
import dataclasses
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from samestep.configs.layout import Place, torchrun_place
from samestep.configs.load import load
from samestep.configs.schema import Config
from samestep.data.seeds import keeping_streams
from samestep.launch import commands
from samestep.launch.worker import on_hang
from samestep.trainer.progress import Report
from samestep.trainer.task import Task

Source = str | Path | Mapping[str, Any]


def steps(config: Source, *overrides: str, task: type[Task] | None = None) -> Generator[Report, None, None]:
    """Train or resume, yielding a report after each optimizer step."""
    return _keeping_streams(commands.train(*_arguments(config, overrides, task)))


def _keeping_streams(reports: Generator[Report, None, None]) -> Generator[Report, None, None]:
    """The caller draws its own random numbers between the steps too."""
    with contextlib.closing(reports):
        while True:
            with keeping_streams():
                report = next(reports, None)
            if report is None:
                return
            yield report


@keeping_streams()
def train(config: Source, *overrides: str, task: type[Task] | None = None) -> Path:
    """Train or resume to the end, and return the folder of the exported model."""
    arguments = _arguments(config, overrides, task)
    for _ in commands.train(*arguments):
        pass
    return Path(arguments[0].run.dir).expanduser() / "model"


@keeping_streams()
def evaluate(config: Source, *overrides: str, task: type[Task] | None = None) -> dict[str, float]:
    """Score the eval data with the run's model."""
    return commands.evaluate(*_arguments(config, overrides, task))


@keeping_streams()
def predict(config: Source, *overrides: str, task: type[Task] | None = None) -> Path:
    """Predict the test data with the run's model, and return the path of predictions.jsonl."""
    return commands.predict(*_arguments(config, overrides, task))


def _arguments(
    source: Source, overrides: tuple[str, ...], task: type[Task] | None
) -> tuple[Config, Place, Any, None, commands.OnHang]:
    config = load(source, overrides)
    if task:
        config = dataclasses.replace(config, task=f"{task.__module__}:{task.__name__}")
    place = torchrun_place() or Place()
    # A hang ends the process, which is for a rank of many to do and not for a notebook.
    return config, place, task, None, on_hang(place) if place.ranks > 1 else None
