import pytest
import wandb

from samestep.trainer.logs.wandb_run import choose_mode
from support.ranks import lines, train
from support.toy import Toy, toy
from support.wandb_files import as_dict, history, offline_files, read_offline


def test_two_nodes_of_two_ranks_make_one_run_with_what_was_logged():
    train(toy("wandb.mode=offline", "run.epochs=1"), 4, Toy, per_node=2)
    (file,) = offline_files()
    assert history(file) == lines("run/metrics.jsonl")
    config = as_dict(next(record.run for record in read_offline(file) if record.HasField("run")).config.update)
    assert config["batch"]["size"] == 12
    alone = train(toy("run.epochs=1", "run.dir=alone"), 1, Toy)
    assert [row["train/loss"] for row in history(file)[:5]] == pytest.approx([r.loss for r in alone], rel=1e-5)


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
