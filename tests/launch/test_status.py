import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

import samestep
from samestep.configs import Refusal
from samestep.launch import runs
from samestep.trainer.logs import status
from support.faults import Faulty
from support.ranks import SAMESTEP, lines, run_main, stop_at, train, wait_for
from support.toy import Toy, toy, toy_file


def shown(capsys, *folders):
    capsys.readouterr()
    assert run_main("status", *folders, "--json") == 0
    return {each.pop("run"): each for each in json.loads(capsys.readouterr().out)}


def now(run="run"):
    return runs.statuses([Path(run)])[0]


def test_each_state_with_its_step_its_metrics_and_its_cause(capsys):
    began = time.time()
    train(toy("run.dir=runs/a/done", "eval.best=accuracy"), 1, Toy)
    stop_at(4, toy("run.dir=runs/paused"))
    with pytest.raises(RuntimeError, match="a bug in the task"):
        train(toy("run.dir=runs/crashed", "options={fault: raise, call: 12}"), 2, Faulty)
    with pytest.raises(Refusal):
        train(toy("run.dir=runs/refused", "eval.best=acuracy", "task=classification"))
    found = shown(capsys)
    assert {name: each["state"] for name, each in found.items()} == {
        "runs/a/done": "finished",
        "runs/crashed": "failed",
        "runs/paused": "stopped",
        "runs/refused": "failed",
    }
    records = lines("runs/a/done/metrics.jsonl")
    assert all(began < record["time"] < time.time() for record in records)
    best = max((record for record in records if "eval/loss" in record), key=lambda record: record["eval/accuracy"])
    done = found["runs/a/done"]
    assert (done["step"], done["steps"], done["metrics"]["loss"]) == (15, 15, records[-1]["eval/loss"])
    assert (done["best"]["value"], done["best"]["step"]) == (best["eval/accuracy"], best["step"])
    assert found["runs/paused"]["step"] == 4
    assert "Traceback" in Path("runs/crashed/logs/rank-1.log").read_text()
    assert run_main("status") == 0
    assert "\n    Rank 1 of 2 failed: ValueError: a bug in the task\n" in capsys.readouterr().out


def test_a_finished_run_stays_so_when_a_resume_is_refused_and_a_failed_one_recovers():
    train(toy(), 1, Toy)
    with pytest.raises(Refusal, match="other settings"):
        train(toy("seed=1"), 1, Toy)
    assert now().state == "finished"
    config = toy("run.dir=other", "options={fault: raise, rank: 0, call: 12}")
    with pytest.raises(ValueError, match="a bug"):
        train(config, 1, Faulty)
    assert now("other").state == "failed"
    train(config, 1, Faulty)
    assert (now("other").state, now("other").reason) == ("finished", None)


@pytest.mark.long
def test_a_live_run_is_told_from_a_killed_one_and_stops_on_request():
    Path("hold").touch()
    command = [*SAMESTEP, "train", toy_file("options.paused_by=hold", "run.steps=1000")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: Path("run").exists() and now().step)
            assert (now().state, 100 < now().seconds_left < 2000) == ("running", True)
            with pytest.raises(Refusal, match="Another run"):
                train(toy("task=support.faults:Faulty", "options.paused_by=hold", "run.steps=1000"))
            assert now().state == "running"
            assert run_main("stop", "run") == 0
            assert process.wait(30) == 75
        finally:
            process.kill()
    stopped = now()
    assert (stopped.state, stopped.step) == ("stopped", lines("run/metrics.jsonl")[-1]["step"])
    assert Path(f"run/checkpoints/step-{stopped.step:08}").is_dir()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: now().step > stopped.step + 1)  # the old request does not reach it
        finally:
            process.kill()
    assert (now().state, now().reason) == ("failed", "It was killed, or its machine has gone.")


@pytest.mark.parametrize(("age", "state"), [(5, "running"), (120, "failed")])
def test_a_run_on_another_machine_is_judged_by_its_last_word(monkeypatch, age, state):
    status.write(toy(), status.Status(process="elsewhere/1 7 1.00"))
    later = time.time() + age
    monkeypatch.setattr(time, "time", lambda: later)
    assert now().state == state


def test_a_loop_in_a_folder_of_its_own_shows_its_crash():
    Path("train.py").write_text(
        "import samestep, torch\n"
        "quiet = {'wandb.mode': 'disabled'}\n"
        "loop = samestep.Loop(torch.nn.Linear(1, 1), torch.ones(8, 1), 2, dir='mine', settings=quiet)\n"
        "for step in loop:\n"
        "    step.backward(lambda model, batch: model(batch).sum())\n"
        "    1 / (3 - step.number)\n"
    )
    assert subprocess.run([sys.executable, "train.py"], capture_output=True, timeout=100).returncode == 1
    assert (now("mine").state, now("mine").step) == ("failed", 2)
    assert runs.short_reason(now("mine").reason) == "ZeroDivisionError: division by zero"


def test_runs_of_earlier_releases_are_listed_and_torch_is_not_imported():
    for number in 1, 2:
        shutil.copytree(Path(__file__).parents[1] / f"format_{number}/run", f"old/{number}")
    code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); "
    code += "import samestep.launch.cli as c; c.main()"
    output = subprocess.run(
        [sys.executable, "-c", code, "status", "old", "--json"], capture_output=True, text=True
    ).stdout
    listed, has_torch = output.splitlines()
    assert ([(each["state"], each["step"]) for each in json.loads(listed)], has_torch) == (
        [("stopped", 2), ("stopped", 3)],
        "False",
    )


def test_names_and_causes_stay_text_on_a_terminal(capsys):
    config = toy('run.dir="runs/a\\e[2J\\nb"')
    status.write(config, status.Status("stopped"))
    status.note_failure("bad \x1b]0;title\x07 row", config.run.folder)
    assert run_main("status") == 0
    output = capsys.readouterr().out
    assert ("\x1b" in output, "\x07" in output, len(output.splitlines())) == (False, False, 3)


def test_eval_and_predict_take_a_runs_folder_from_anywhere_and_keep_columns(cases, monkeypatch):
    case = cases["classification"]
    rows = [{"id": 7 * at, "text": text, "meta": {"from": "é"}} for at, text in enumerate(["red cat", "", "a dog"])]
    Path("test.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    train(case.config("data.test=test.jsonl", "data.skip_bad=true"))
    wanted = samestep.evaluate("run")
    assert wanted["loss"] == pytest.approx(lines("run/metrics.jsonl")[-2]["eval/loss"], rel=1e-5)
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert run_main("predict", "../run", "data.keep=[id,text,meta.from]") == 0
    found = lines("../run/predictions.jsonl")
    assert [(row["id"], row["text"], row["meta.from"]) for row in found] == [
        (0, "red cat", "é"),
        (7, "", "é"),
        (14, "a dog", "é"),
    ]
    assert [row["prediction"] is None for row in found] == [False, True, False]
    with pytest.raises(Refusal, match="Did you mean text"):
        samestep.predict("../run", "data.keep=txet")
    assert lines("../run/predictions.jsonl") == found


@pytest.mark.parametrize(
    ("state", "role", "then"), [("queued", "process", "stopped"), ("running", "launcher", "failed")]
)
def test_a_sweep_or_a_launcher_is_seen_from_another_machine_only_while_it_lives(monkeypatch, state, role, then):
    status.write(toy(), status.Status(state, **{"process": "", role: status.process_name()}))
    with status.present([Path("run")]):
        monkeypatch.setattr(status, "_machine", lambda: "elsewhere")
        if state == "running":
            status.note_failure("Rank 1 died, and the launcher restarts it.", Path("run"))
        assert now().state == state
    assert now().state == then


def test_a_finished_run_waits_in_a_queue_and_is_finished_again_if_taken_out():
    train(toy(), 1, Toy)
    status.queue(toy())
    assert now().state == "queued"
    assert (run_main("stop", "run"), now().state) == (0, "finished")


def test_a_rank_0_that_has_only_lost_a_peer_has_failed():
    with pytest.raises(ConnectionError), status.Heartbeat(toy(), 0, []).beating():
        raise ConnectionError
    assert (now().state, now().reason) == ("failed", "Another rank, or its machine, has gone.")


def test_eval_rows_on_the_command_line_win_over_a_holdout(cases):
    rows = (config := cases["classification"].config("data={eval: null, holdout: 2}")).data.train
    train(config)
    assert samestep.evaluate("run")["count"] == 2 < samestep.evaluate("run", f"data.eval={rows}")["count"]
