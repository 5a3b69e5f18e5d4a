"""The trackers that a run's metrics go to."""

import importlib.util

from samestep.configs import Config, Refusal
from samestep.trainer.logs.trackers.mlflow_run import MlflowTracker
from samestep.trainer.logs.trackers.tensorboard_run import TensorBoardTracker
from samestep.trainer.logs.trackers.tracker import Tracker
from samestep.trainer.logs.trackers.wandb_run import WandbTracker, choose_mode

_BY_NAME = {kind.name: kind for kind in (TensorBoardTracker, MlflowTracker)}


def check_installed(config: Config) -> None:
    for name in config.log.trackers:
        if importlib.util.find_spec(name) is None:
            raise Refusal(f"log.trackers has {name}, which is not installed. Run: pip install {name}")


def trackers_of(config: Config, run_id: str) -> list[Tracker]:
    found: list[Tracker] = [_BY_NAME[name](config, run_id) for name in dict.fromkeys(config.log.trackers)]
    mode = choose_mode(config.wandb.mode)
    return found if mode == "disabled" else [*found, WandbTracker(config, run_id, mode)]
