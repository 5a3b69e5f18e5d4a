import os
import signal
import subprocess
from pathlib import Path

import pytest

from samestep.configs import Refusal
from samestep.launch import runs
from samestep.launch.sweep import pools
from samestep.launch.sweep.grid import points_of
from samestep.trainer.logs import status
from support.ranks import SAMESTEP, cli, lines, train, wait_for
from support.toy import Toy, distance, toy, toy_file


def test_the_grid_parts_values_at_commas_outside_brackets_and_quotes():
    words = ["optim.betas=[0.9,0.99],[0.8,0.9]", "data.prefix='a, b: ',../c", "seed=3", "optim.lr_factors={a: 1, b: 2}"]
    folder, points = points_of(toy_file(), words)
    assert [(point.config.optim.betas, point.config.data.prefix, point.config.seed) for point in points] == [
        (betas, prefix, 3) for betas in ([0.9, 0.99], [0.8, 0.9]) for prefix in ("a, b: ", "../c")
    ]
    assert {point.run.parent for point in points} == {folder} == {Path("run")}
    assert len({point.run for point in points}) == 4


def test_a_point_has_one_folder_however_it_is_spelt():
    spellings = ["optim.lr=1e-2,0.1", "seed=0,1"], ["seed=1,0", "optim.lr=0.010,1e-1,.1"]
    first, second = (sorted(point.name for point in points_of(toy_file(), words)[1]) for words in spellings)
    assert first == second == [f"optim.lr={lr},seed={seed}" for lr in (0.01, 0.1) for seed in (0, 1)]


@pytest.mark.parametrize("word", ["optim.lr=0.1", "optim.lr=0.1,fast", "optim.rl=1,2", "run.dir=a,b"])
def test_a_bad_grid_is_refused_before_any_run(word):
    with pytest.raises(Refusal):
        points_of(toy_file(), [word])


def test_runs_get_the_free_gpus_each_to_itself(monkeypatch):
    class Pool(pools.ProcessPoolExecutor):
        def submit(self, _):
            return super().submit(list, "02347")

    monkeypatch.setattr(pools, "ProcessPoolExecutor", Pool)
    slots = pools._slots(toy("device=auto"), 2, runs=9, at_once=None)
    assert sorted(slot["CUDA_VISIBLE_DEVICES"] for slot in slots) == ["0,2", "3,4"]
    with pytest.raises(Refusal, match="but 5 are free"):
        pools._slots(toy("device=auto"), 6, runs=9, at_once=None)


@pytest.mark.long
def test_it_goes_on_past_stopped_killed_and_refused_runs_and_resumes_them():
    Path("hold").touch()
    file, rates = toy_file("options.paused_by=hold", "run.steps=120", "optim.name=sgd"), [0.003, 0.03, 0.3]
    command = [*SAMESTEP, "sweep", file, f"optim.lr={','.join(map(str, rates))}", "--jobs", "2"]
    folders = [Path(f"run/optim.lr={rate}") for rate in rates]

    def states():
        return [(each.state, each.step > 0) for each in runs.statuses(folders)]

    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sweep:
        try:
            wait_for(lambda: states() == [("running", True), ("running", True), ("queued", False)], 60)
            assert cli("stop", folders[0]).returncode == 0
            os.kill(int(status.recorded(folders[1]).process.split()[1]), signal.SIGKILL)
            Path("hold").unlink()
            table = sweep.communicate(timeout=100)[0]
        finally:
            sweep.kill()
    assert (sweep.returncode, [state for state, _ in states()]) == (1, ["stopped", "failed", "finished"])
    assert "It was killed" in table

    again = cli(*command[len(SAMESTEP) :])
    assert again.returncode == 0, again.stdout + again.stderr
    assert [len(lines(folder / "starts.jsonl")) for folder in folders] == [2, 2, 1]
    ranked = sorted(folders, key=lambda folder: lines(folder / "metrics.jsonl")[-1]["eval/loss"])
    assert [line.split()[0] for line in again.stdout.splitlines() if " finished " in line] == [
        run.name for run in ranked
    ]
    train(toy("run.dir=straight", "run.steps=120", "optim={name: sgd, lr: 0.003}"), 1, Toy)
    assert distance(folders[0], "straight") < 1e-6
    page = Path("run/report.html").read_text()
    assert ("<th>optim.lr</th>" in page, "<th>seed</th>" in page, page.count("<td>finished</td>")) == (True, False, 3)

    changed = cli(*command[len(SAMESTEP) :], "seed=1")
    assert (changed.returncode, "seed: 0 then, 1 now" in changed.stderr) == (2, True)
    assert (Path("run/report.html").read_text(), {state for state, _ in states()}) == (page, {"finished"})


def test_a_signal_while_a_run_is_starting_leaves_all_stopped():
    with subprocess.Popen([*SAMESTEP, "sweep", toy_file(), "seed=0,1", "--jobs", "1"]) as sweep:
        try:
            wait_for(lambda: runs.statuses([Path("run/seed=0")])[0].state == "running")
            sweep.terminate()
            assert sweep.wait(60) == 75
        finally:
            sweep.kill()
    assert [each.state for each in runs.statuses(list(runs.find(Path("run"))))] == ["stopped"] * 2
