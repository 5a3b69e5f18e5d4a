"""The commands as Python functions. They run in this process, alone or as a rank under torchrun."""

import contextlib
import dataclasses
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Any

from samestep.configs import Config
from samestep.data.generators import keeping_rng_state
from samestep.exiting import closed_at_exit
from samestep.launch.run_config import config_from
from samestep.launch.worker import stop_request
from samestep.trainer.logs.step_metrics import Report
from samestep.trainer.run import commands
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.mesh import Mesh, torchrun_mesh
from samestep.trainer.tasks import Task

ConfigLike = str | Path | Mapping[str, Any]


def steps(config: ConfigLike, *overrides: str, task: type[Task] | None = None) -> Generator[Report, None, None]:
    """Train or resume, yielding a report after each optimizer step."""
    return closed_at_exit(_keeping_rng_state(commands.train(*_arguments(config, overrides, task))))


def _keeping_rng_state(reports: Generator[Report, None, None]) -> Generator[Report, None, None]:
    """The caller draws its own random numbers between the steps too."""
    with contextlib.closing(reports):
        while True:
            with keeping_rng_state():
                report = next(reports, None)
            if report is None:
                return
            yield report


@keeping_rng_state()
def train(config: ConfigLike, *overrides: str, task: type[Task] | None = None) -> Path:
    """Train or resume to the end, and return the folder of the exported model."""
    arguments = _arguments(config, overrides, task)
    for _ in commands.train(*arguments):
        pass
    return arguments[0].run.folder / "model"


@keeping_rng_state()
def evaluate(config: ConfigLike, *overrides: str, task: type[Task] | None = None) -> dict[str, float]:
    """The metrics of the run's model on the eval data."""
    return commands.evaluate(*_arguments(config, overrides, task, "eval"))


@keeping_rng_state()
def predict(config: ConfigLike, *overrides: str, task: type[Task] | None = None) -> Path:
    """Predict the test data with the run's model, and return the path of predictions.jsonl."""
    return commands.predict(*_arguments(config, overrides, task))


def _arguments(
    given: ConfigLike, overrides: tuple[str, ...], task: type[Task] | None, command: str = "train"
) -> tuple[Config, Mesh, Any, StopRequest]:
    config = config_from(given, overrides, command)
    if task:
        config = dataclasses.replace(config, task=f"{task.__module__}:{task.__name__}")
    place = torchrun_mesh() or Mesh()
    return config, place, task, stop_request(place)
