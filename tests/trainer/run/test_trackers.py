"""TensorBoard and MLflow, each read back by its own library from local files."""

import os
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from samestep.configs import Refusal
from support.faults import Faulty
from support.ranks import lines, train
from support.toy import Toy, toy


@pytest.fixture(autouse=True)
def _local_mlflow(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")


def of_tensorboard(name):
    return [(event.step, event.value) for event in EventAccumulator("run/tensorboard").Reload().Scalars(name)]


def of_mlflow(name):
    import mlflow

    client = mlflow.MlflowClient(os.environ["MLFLOW_TRACKING_URI"])
    (run,) = client.search_runs([client.get_experiment_by_name("samestep").experiment_id])
    assert (run.info.status, run.data.params["optim.lr"]) == ("FINISHED", "0.01")
    return sorted((metric.step, metric.value) for metric in client.get_metric_history(run.info.run_id, name))


class Previewed(Faulty):
    def preview_sample(self, model, example, prediction):
        return {"input": "a private row"}


def stored():
    files = [*Path("run/tensorboard").rglob("*"), *Path("mlruns").rglob("*"), Path("mlflow.db")]
    return b"".join(file.read_bytes() for file in files if file.is_file())


@pytest.mark.parametrize(("name", "read"), [("tensorboard", of_tensorboard), ("mlflow", of_mlflow)])
def test_a_resume_continues_the_same_curves_with_each_step_once(name, read):
    config = toy(f"log.trackers=[{name}]", "checkpoint.every=4", "options={fault: raise, rank: 0, call: 26}")
    with pytest.raises(ValueError, match="a bug"):
        train(config, 1, Previewed)
    assert lines("run/metrics.jsonl")[-1]["step"] % 4  # so some steps are taken again
    assert b"a private row" not in stored()
    train(toy(f"log.trackers=[{name}]", "log.samples=true", "options={fault: raise, rank: 0, call: 26}"), 1, Previewed)
    for key in "train/loss", "eval/accuracy":
        wanted = [
            (record["step"], pytest.approx(record[key])) for record in lines("run/metrics.jsonl") if key in record
        ]
        assert read(key) == wanted
    assert b"a private row" in stored()


def test_a_crash_before_the_first_checkpoint_leaves_one_run_with_one_curve():
    config = toy("log.trackers=[tensorboard,mlflow]", "options={fault: raise, rank: 0, call: 20}")
    with pytest.raises(ValueError, match="a bug"):
        train(config, 1, Faulty)
    assert (bool(lines("run/metrics.jsonl")), list(Path("run").glob("checkpoints/step-*"))) == (True, [])
    train(config, 1, Faulty)
    for read in of_tensorboard, of_mlflow:
        assert [step for step, _ in read("train/loss")] == list(range(1, 16))


def test_a_tracker_that_is_turned_on_later_gets_the_earlier_steps():
    train(toy("run.steps=4", "optim.schedule=constant"), 1, Toy)
    for steps in 4, 6:
        train(toy(f"run.steps={steps}", "optim.schedule=constant", "log.trackers=tensorboard"), 1, Toy)
        assert [step for step, _ in of_tensorboard("train/loss")] == list(range(1, steps + 1))


def test_trackers_that_fail_do_not_stop_training(monkeypatch, capsys):
    Path("run").mkdir()
    Path("run/tensorboard").write_text("no folder")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "unknown://nowhere")
    assert len(train(toy("log.trackers=[tensorboard,mlflow]"), 1, Toy)) == 15
    output = capsys.readouterr().out
    assert output.count("tensorboard failed") == output.count("mlflow failed") == 1


def test_one_that_is_not_installed_is_refused_before_training(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(Refusal, match="pip install mlflow"):
        train(toy("log.trackers=[mlflow]"), 1, Toy)
