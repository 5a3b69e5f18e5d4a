import sys
from pathlib import Path

import pytest
import wandb

from samestep.configs.errors import Stopped
from samestep.trainer.logs.trackers.wandb_run import choose_mode
from samestep.trainer.run import commands
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.mesh import Mesh
from support.faults import Faulty
from support.ranks import free_port, train, untimed
from support.toy import Toy, toy
from support.wandb_files import as_dict, history, offline_files, read_offline


def test_two_nodes_of_two_ranks_make_one_run_with_what_was_logged():
    train(toy("wandb.mode=offline", "run.epochs=1"), 4, Toy, per_node=2)
    (file,) = offline_files()
    assert history(file) == untimed("run/metrics.jsonl")
    config = as_dict(next(record.run for record in read_offline(file) if record.HasField("run")).config.update)
    assert config["batch"]["size"] == 12
    alone = train(toy("run.epochs=1", "run.dir=alone"), 1, Toy)
    assert [row["train/loss"] for row in history(file)[:5]] == pytest.approx([r.loss for r in alone], rel=1e-5)


class Previewed(Toy):
    def preview_sample(self, model, example, prediction):
        return {"input": "a private row"}


@pytest.mark.parametrize("asked", [False, True])
def test_rows_are_sent_only_on_request_and_the_command_line_never(monkeypatch, asked):
    monkeypatch.setattr(sys, "argv", ["train.py", "--token", "a-made-up-token"])
    train(toy("wandb.mode=offline", "run.epochs=1", *["log.samples=true"] * asked), 1, Previewed)
    sent = b"".join(path.read_bytes() for path in Path("run/wandb").rglob("*") if path.is_file())
    assert (b"train/loss" in sent, b"a private row" in sent, b"a-made-up-token" in sent) == (True, asked, False)
    assert "a private row" in Path("run/samples.json").read_text()


def test_a_failure_of_wandb_does_not_stop_training(monkeypatch, capsys):
    def broken(**_):
        raise ConnectionError("no route")

    monkeypatch.setattr(wandb, "init", broken)
    assert len(train(toy("wandb.mode=offline"), 1, Toy)) == 15
    assert capsys.readouterr().out.count("wandb failed") == 1


def test_the_mode_is_online_only_with_a_login(monkeypatch, tmp_path):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert [choose_mode(mode) for mode in ("auto", "online", "disabled")] == [
        "offline",
        "offline",
        "disabled",
    ]
    (tmp_path / ".netrc").write_text("machine api.wandb.ai login user password made-up")
    assert choose_mode("auto") == "online"


def run_record(file):
    return next(record.run for record in read_offline(file) if record.HasField("run"))


def exit_code(file):
    return next(record.exit.exit_code for record in read_offline(file) if record.HasField("exit"))


def test_a_stop_is_a_clean_end_and_the_offline_parts_of_a_run_have_ids_of_their_own_in_one_group():
    config = toy("wandb.mode=offline", "run.epochs=1")
    with pytest.raises(Stopped):
        list(commands.train(config, Mesh(), Toy, StopRequest(["."])))
    train(config, 1, Toy)
    first, second = parts = list(map(run_record, offline_files()))
    assert (first.run_id != second.run_id, first.run_group) == (True, second.run_group)
    assert {part.display_name for part in parts} == {"run"}
    assert list(map(exit_code, offline_files())) == [0, 0]


def test_a_failure_is_recorded_as_one():
    with pytest.raises(ValueError, match="a bug"):
        train(toy("wandb.mode=offline", "options={fault: raise, rank: 0, call: 12}"), 1, Faulty)
    assert list(map(exit_code, offline_files())) == [1]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("{}", ("shell-project", "shell name", "shell-team", ["shell"])),
        ("{project: mine, name: first try, entity: lab, tags: [a, b]}", ("mine", "first try", "lab", ["a", "b"])),
    ],
)
def test_the_config_names_the_run_and_else_the_environment(monkeypatch, settings, expected):
    for name, value in {
        "PROJECT": "shell-project",
        "NAME": "shell name",
        "ENTITY": "shell-team",
        "TAGS": "shell",
    }.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    train(toy("run.steps=1", f"wandb={settings}", "wandb.mode=offline"), 1, Toy)
    run = run_record(*offline_files())
    assert (run.project, run.display_name, run.entity, list(run.tags)) == expected


def test_a_logged_in_user_on_a_node_without_internet_gets_an_offline_record(monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{free_port()}")
    train(toy("wandb.mode=online", "run.epochs=1"), 1, Toy)
    assert history(*offline_files()) == untimed("run/metrics.jsonl")
    assert "its server cannot be reached" in capsys.readouterr().out
