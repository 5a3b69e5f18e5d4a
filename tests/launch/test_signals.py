"""Signals, crashes and hangs, under the real launcher and torchrun."""

import functools
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import transformers

from samestep.trainer.checkpoint import manifest
from samestep.trainer.run import commands
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.watchdog import hang_message, watching
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.rendezvous import join
from support.faults import Faulty
from support.ranks import SAMESTEP, cli, on_ranks, train, wait_for
from support.toy import Toy, toy, toy_file, weights

ENDLESS = "options.pause=0.02", "run.steps=100000"


class Launch:
    def __init__(self, *overrides, ranks=2):
        self.output = Path("output")
        with self.output.open("w") as file:
            command = [*SAMESTEP, "train", toy_file(*overrides), "--gpus", str(ranks)]
            self.process = psutil.Popen(command, stdout=file, stderr=file)

    def __enter__(self):
        wait_for(lambda: "\nstep " in self.output.read_text() or self.process.poll() is not None)
        self.family = self.process.children(recursive=True)
        return self

    def __exit__(self, *_):
        if self.process.poll() is None:
            self.process.kill()

    def end(self):
        status = self.process.wait(timeout=100)
        assert not [p for p in psutil.wait_procs(self.family, timeout=5)[1] if p.status() != psutil.STATUS_ZOMBIE]
        assert "Traceback" not in self.output.read_text()
        return status


@pytest.mark.long
def test_a_signal_to_the_launcher_or_to_one_worker_saves_and_exits_75():
    saved = [0]
    for ranks, target, number in (
        (2, "launcher", signal.SIGINT),
        (2, "worker", signal.SIGUSR1),
        (1, "all", signal.SIGTERM),
    ):
        with Launch(*ENDLESS, "data.workers=1", ranks=ranks) as launch:
            workers = launch.process.children()[0].children()
            for process in {
                "launcher": [launch.process],
                "worker": workers[-1:],
                "all": [launch.process, *launch.family],
            }[target]:
                process.send_signal(number)
            assert launch.end() == 75
        saved.append(manifest.saved_steps(Path("run"))[0])
        assert launch.output.read_text().count(f"Stopped and saved at step {saved[-1]}.") == 1
        assert saved[-1] > saved[-2]


@pytest.mark.long
def test_torchrun_is_not_told_of_a_term_and_a_second_ctrl_c_stops_at_once():
    with Launch("options={fault: hang, call: 12}") as launch:
        wait_for(Path("struck").exists)
        for number in signal.SIGTERM, signal.SIGINT:
            launch.process.send_signal(number)
        wait_for(lambda: "Stopping" in launch.output.read_text())
        time.sleep(0.5)
        assert (
            "signal"
            not in next(Path(file.path) for file in launch.family[0].open_files() if file.fd == 2).read_text().lower()
        )
        launch.process.send_signal(signal.SIGINT)
        assert launch.end() == 130


@pytest.mark.long
def test_a_bug_is_shown_once_with_its_rank_and_rows_and_is_not_retried():
    result = cli("train", toy_file("options={fault: raise, always: true}"), "--gpus", 2)
    output = result.stdout + result.stderr
    assert (result.returncode, output.count("Traceback")) == (1, 1)
    assert all(part in output for part in ("Rank 1 of 2 failed", "a bug in the task", "rows: row "))
    assert len(Path("struck").read_text().split()) == 1


@pytest.mark.long
def test_restarts_are_bounded():
    result = cli("train", toy_file("options={fault: die, always: true}", "run.restarts=1"), "--gpus", 2)
    assert (result.returncode, len(Path("struck").read_text().split())) == (1, 2)
    assert "Rank 1 died" in result.stderr
    assert "no restarts are left" in result.stderr


@pytest.mark.long
def test_a_rank_that_aborts_has_its_stderr_shown_and_kept_in_its_log():
    result = cli("train", toy_file("options={fault: abort}", "run.restarts=0"), "--gpus", 2)
    assert result.returncode == 1
    assert all(part in result.stderr for part in ("Rank 1 died in native code", "Aborted", "faults.py", "srcIndex <"))
    assert "host memory" not in result.stderr
    assert "Assertion `srcIndex < srcSelectDimSize` failed.\n" in Path("run/logs/rank-1.log").read_text()


@pytest.mark.long
def test_a_hang_names_the_rank_and_the_run_recovers():
    result = cli(
        "train", toy_file("options={fault: hang, call: 12}", "run.hang_timeout=2", "checkpoint.every=2"), "--gpus", 2
    )
    assert (result.returncode, result.stderr.count("Rank 1 is stuck in a pass over train rows at step ")) == (0, 1), (
        result.stderr
    )
    assert "in wait_for_ever" in result.stderr
    train(toy("run.dir=straight"), 2, Toy)
    assert torch.equal(weights(), weights("straight"))


@pytest.mark.long
def test_slow_phases_do_not_count_as_a_hang():
    class Slow(Faulty):
        def model(self):
            time.sleep(1.5 * (torch.distributed.get_rank() == 0 and torch.get_default_device().type == "cpu"))
            return super().model()

        def predict(self, model, batch):
            time.sleep(0.3 * torch.distributed.get_rank())
            return super().predict(model, batch)

    def work(place):
        hangs = []
        list(
            commands.train(
                toy("run={steps: 1, hang_timeout: 1}", "batch.micro=1"), place, Slow, StopRequest(on_hang=hangs.append)
            )
        )
        return hangs

    assert on_ranks(2, work) == [[], []]


def test_a_rank_that_falls_silent_is_the_stuck_one():
    state = {"marks": 5, "phase": "a train pass", "step": 3, "patient": False, "collectives": 7, "stack": "here"}
    earlier, now = (
        [state | {"beat": 1, "collectives": 6}, state | {"beat": 1}],
        [state | {"beat": 6, "collectives": 6}, state | {"beat": 1}],
    )
    assert hang_message(earlier, now, 10).startswith("Rank 1 is stuck in a train pass at step 3")


@pytest.mark.long
def test_a_few_rounds_of_chaos():
    script = Path(__file__).parents[2] / "bench/chaos.py"
    result = subprocess.run(
        [sys.executable, script, "--kills=2", "--seed=5"], capture_output=True, text=True, timeout=230
    )
    assert "1  runs that ended bit for bit" in result.stdout, result.stderr


def test_a_slow_phase_excuses_only_the_rank_that_the_others_wait_for():
    def hangs(patient, more=0):
        state = {"marks": 5, "phase": "a save", "step": 3, "stack": "", "beat": 1}
        earlier = [state | {"collectives": 7 + rank, "patient": rank == patient} for rank in range(2)]
        return hang_message(
            earlier, [each | {"beat": 6, "collectives": each["collectives"] + more} for each in earlier], 10
        )

    assert (hangs(patient=0), hangs(patient=None, more=1)) == (None, None)
    assert hangs(patient=1).startswith("Rank 0 is stuck")


def test_a_pass_over_a_long_row_has_the_timeout_several_times():
    mesh, found = Mesh(), []
    mesh.activity.patience = 3
    mesh.activity.mark("a pass")
    Path("logs").mkdir()
    began = time.monotonic()
    with watching(mesh, Path(), 0.3, lambda message: found.append((time.monotonic() - began, message))):
        wait_for(lambda: found, 15)
    assert found[0][0] >= 0.9 and "nothing has moved for 0.9 s" in found[0][1]


def test_ranks_that_wait_for_each_other_in_a_slow_phase_hang():
    def work(place):
        mesh, found = join(place, "cpu"), Path("found")
        mesh.activity.mark("a save", patient=True)
        Path("logs").mkdir(exist_ok=True)

        def wait():
            with watching(mesh, Path(), 1, found.write_text):
                mesh.gather(0, [mesh.host_group, mesh.background_group][place.rank])

        threading.Thread(target=wait, daemon=True).start()
        wait_for(lambda: found.exists() and found.read_text(), 15)
        return found.read_text()

    assert "is stuck in a save" in on_ranks(2, work)[0]


@pytest.mark.long
def test_slow_generation_is_no_hang(cases, untraced, monkeypatch):
    forward, hangs = transformers.T5ForConditionalGeneration.forward, []

    @functools.wraps(forward)
    def slow(*arguments, **options):
        time.sleep(0.4 * bool(options.get("use_cache")))
        return forward(*arguments, **options)

    monkeypatch.setattr(transformers.T5ForConditionalGeneration, "forward", slow)
    config = cases["t5"].config("run.hang_timeout=2", "data={max_target_length: 10, max_rows: {test: 1}}")
    began = time.monotonic()
    commands.predict(config, Mesh(), stop=StopRequest(on_hang=hangs.append))
    assert (time.monotonic() - began > 3, hangs) == (True, [])
