"""The commands as a user types them, with the real torchrun."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from support import tiny
from support.ranks import SAMESTEP, cli, run_main, torchrun


@pytest.mark.long
def test_two_launches_at_once_stay_apart_and_take_the_reference_step(cases):
    case = cases["answers"]
    command = [*SAMESTEP, "train", case.file("device=auto"), "--gpus", "2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    launches = {run: subprocess.Popen([*command, f"run.dir={run}"], **pipes) for run in "ab"}
    for run, launch in launches.items():
        output = launch.communicate(timeout=200)[0]
        assert launch.returncode == 0, output
        assert output.count("No GPU was found") == output.count("Done at step 2") == 1
        assert "warn" not in output.lower()
        assert case.error(f"{run}/model") < 1e-5
        assert sorted(name for name in os.listdir(f"{run}/logs") if name[0] != ".") == [
            "preview.txt",
            "rank-0.log",
            "rank-1.log",
        ]


@pytest.mark.long
def test_it_works_under_the_users_own_torchrun(cases):
    case = cases["classification"]
    subprocess.run([*torchrun(2), "-m", "samestep", "train", case.file()], check=True, timeout=200)
    assert case.error() < 1e-5


@pytest.mark.long
def test_a_refusal_by_the_ranks_is_shown_once_with_status_2(cases):
    result = cli("train", cases["classification"].file("data.input=txt"), "--gpus", 2)
    assert (result.returncode, result.stderr.count("bad rows")) == (2, 1)
    assert "Traceback" not in result.stderr + result.stdout


@pytest.mark.parametrize("words", [["check"], ["train"], ["train", "--debug"], ["eval"], ["predict"]])
def test_a_bad_geometry_is_refused_before_any_launch(cases, words, capsys, monkeypatch):
    monkeypatch.setattr("samestep.launch.local.launch", None)
    assert run_main(*words, cases["classification"].file(), "--gpus", "4", "batch.size=10") == 2
    assert "10 rows would be cut 3+3+2+2. Nearest that work: 8 or 12" in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(("ranks", "passes"), [(1, 4), (2, 2), (4, 1)])
def test_check_derives_the_accumulation(cases, capsys, ranks, passes):
    table = tiny.write_table("even.csv", [{"text": "one length", "label": "ab"[row % 2]} for row in range(14)])
    file = cases["classification"].file("batch.size=8", "batch.micro=2", f"data.train={table}")
    assert run_main("check", file, "--gpus", str(ranks), "--json") == 0
    facts = json.loads(capsys.readouterr().out)["geometry"]["train"]
    assert (facts["micro_batches"], facts["steps"], facts["last_batch"]) == (passes, 2, 6)


def test_debug_rehearses_in_this_process_and_leaves_nothing(cases, capsys, monkeypatch):
    import torch

    from samestep.trainer.tasks.text.classification import Classification

    seen, loss = [], Classification.loss
    monkeypatch.setattr(Classification, "loss", lambda *a: seen.append(torch.is_anomaly_enabled()) or loss(*a))
    file = cases["classification"].file("wandb.mode=offline", "data.workers=2", "eval.best=loss")
    assert run_main("train", file, "--gpus", "4", "--debug") == 0
    output = capsys.readouterr().out
    assert all(part in output for part in ("4 cpu ranks", "step 3/3", "eval at step 3", "Resuming", "Debug passed"))
    assert seen[-1] is True
    assert os.listdir() == ["my.yaml"]
