"""MLflow, at MLFLOW_TRACKING_URI or else in its own default place."""

import logging
import os
import re
import time
from pathlib import Path
from typing import Any

from filelock import FileLock
from PIL import Image

from samestep.configs.script import settings_of
from samestep.configs.typed import dotted
from samestep.data import cache
from samestep.trainer.logs.trackers.tracker import Tracker

_TAG = "samestep_run"
_MOST_PARAMETERS, _LONGEST = 100, 500  # in one request, and characters of each, for older servers


class MlflowTracker(Tracker):
    name = "mlflow"

    def start(self) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        import mlflow

        for library in "mlflow", "alembic":
            logging.getLogger(library).setLevel(logging.WARNING)
        self._entities, name = mlflow.entities, os.environ.get("MLFLOW_EXPERIMENT_NAME", "samestep")
        cache.root().mkdir(parents=True, exist_ok=True)
        with FileLock(cache.root() / "mlflow.lock"):  # the runs of a sweep would all create a new database
            client = self._client = mlflow.MlflowClient()
            known = client.get_experiment_by_name(name)
            experiment = known.experiment_id if known else client.create_experiment(name)
        earlier = client.search_runs([experiment], f"tags.{_TAG} = '{self.run_id}'")
        run = (
            earlier[0]
            if earlier
            else client.create_run(experiment, tags={_TAG: self.run_id}, run_name=self.folder.name)
        )
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        settings = {_key(key): str(value)[:_LONGEST] for key, value in dotted(settings_of(self.config))}
        new = [
            self._entities.Param(*pair) for pair in settings.items() if pair[0] not in run.data.params
        ]  # none may change
        for start in range(0, len(new), _MOST_PARAMETERS):
            client.log_batch(self._id, params=new[start : start + _MOST_PARAMETERS])

    def write(self, step: int, when: float, metrics: dict[str, float]) -> None:
        each = [self._entities.Metric(_key(name), value, int(1000 * when), step) for name, value in metrics.items()]
        self._client.log_batch(self._id, metrics=each)

    def show(self, step: int, samples: list[dict[str, Any]], origins: list[Path]) -> None:
        texts = [
            {name: str(it) for name, it in sample.items() if not isinstance(it, Image.Image)} for sample in samples
        ]
        self._client.log_dict(self._id, {"rows": texts}, f"samples/{step}.json")
        for at, sample in enumerate(samples):
            for name, value in sample.items():
                if isinstance(value, Image.Image):
                    self._client.log_image(self._id, value, f"samples/{step}-{at}-{_key(name)}.png")

    def finish(self, has_failed: bool) -> None:
        self._client.set_terminated(self._id, "FAILED" if has_failed else "FINISHED", int(1000 * time.time()))


def _key(name: str) -> str:
    """MLflow takes few characters, and only what is a plain path."""
    return "/".join(re.sub(r"[^\w. -]|^\.+|^$", "_", part) for part in name.split("/"))[:250]
