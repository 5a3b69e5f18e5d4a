"""Against a real two-node SLURM on this machine. Needs root and Debian: `make test-slurm`."""

import glob
import json
import os
import pty
import re
import shlex
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from samestep.trainer.checkpoint import manifest
from support.ranks import SAMESTEP, cli, lines, train, wait_for
from support.scripts import assert_exported, before_and_after, run_script
from support.toy import Toy, distance, toy, toy_file, weights
from support.wandb_files import offline_files

pytestmark = [pytest.mark.slurm, pytest.mark.timeout(600)]


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    testbed = Path(__file__).parent / "slurm-testbed"
    with tempfile.TemporaryDirectory(prefix="slurm", dir="/tmp") as folder:
        env = os.environ | {"SLURM_TESTBED_CONF": "LaunchParameters=use_interactive_step"}
        subprocess.run([testbed, "up", folder], check=True, env=env)
        os.environ.update(SLURM_CONF=f"{folder}/run/slurm.conf", GLOO_SOCKET_IFNAME="lo")
        yield
        subprocess.run([testbed, "down", folder], check=True)


def slurm(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True, timeout=200).stdout


class Job:
    def __init__(self, *overrides, gpus=2, script=None, nodes=2):
        job = [script, *overrides] if script else [toy_file(*overrides)]
        result = cli("slurm", "--nodes", nodes, "--gpus", gpus, "--submit", *job)
        self.id = re.search(r"Submitted batch job (\d+)", result.stdout + result.stderr)[1]
        Path("toy.yaml").write_text("the job must not read this")

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", self.id))[1]

    def log(self):
        files = glob.glob(f"**/slurm-{self.id}.log", recursive=True)  # Path.rglob fails when the job renames a folder
        return "".join(Path(file).read_text() for file in files)

    def wait_for_steps(self, start):
        """Until the job trains for the `start`-th time."""

        def trains():
            attempts = self.log().split("cpu ranks")
            assert len(attempts) > start or self.field("JobState") not in ("FAILED", "COMPLETED"), self.log()
            return len(attempts) > start and "\nstep " in attempts[start]

        wait_for(trains, 200, pause=0.2)

    def end(self, seconds=200):
        wait_for(lambda: self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED"), seconds, pause=0.5)
        return self.field("JobState")


def test_warned_preempted_and_requeued_it_ends_as_the_straight_run():
    settings = "options.dropout=0.2", "run.steps=90"
    job = Job(*settings, "options.pause=0.05", "wandb.mode=offline", "run.dir=my run's 100%")
    job.wait_for_steps(1)
    slurm("scancel", "--batch", "--signal=USR1", job.id)
    job.wait_for_steps(2)
    slurm("sbatch", "-p", "urgent", "-N2", "--exclusive", "--output=/dev/null", "--wrap", "true")
    job.wait_for_steps(3)
    assert (job.end(), job.field("Restarts")) == ("COMPLETED", "2")
    assert job.log().count("Resuming from") == 2
    assert "Traceback" not in job.log()
    train(toy(*settings, "run.dir=straight"), 4, Toy, per_node=2)
    run = "my run's 100%"
    assert torch.equal(weights(run), weights("straight"))
    assert [record["step"] for record in lines(f"{run}/metrics.jsonl") if "train/lr" in record] == list(range(1, 91))
    assert len({file.name for file in offline_files(run)}) == 3


def test_a_users_loop_is_warned_and_requeued_and_ends_as_the_original():
    before, after = before_and_after("own-loop.md")
    Path("train.py").write_text(f"import sys, time\n{after}    time.sleep(float(sys.argv[1]))\n")
    job = Job("device=cpu", "wandb.mode=disabled", "log.every=1", "--", "0.3", gpus=1, script="train.py")
    job.wait_for_steps(1)
    slurm("scancel", "--batch", "--signal=USR1", job.id)
    assert (job.end(), job.field("Restarts"), job.log().count("Resuming from")) == ("COMPLETED", "1", 1), job.log()
    assert_exported("runs/mine", run_script(before)["model"])


def test_a_cancelled_job_saves_and_stays_stopped():
    job = Job("options.pause=0.05", "run.steps=100000", gpus=1)
    job.wait_for_steps(1)
    slurm("scancel", job.id)
    assert (job.end(), job.field("Restarts")) == ("CANCELLED", "0")
    assert f"Stopped and saved at step {manifest.saved_steps(Path('run'))[0]}" in job.log()


def test_a_worker_that_dies_on_the_second_node_is_restarted():
    job = Job("options={fault: die, call: 12}", "checkpoint.every=2", gpus=1)
    assert (job.end(), job.log().count("Rank 1 died")) == ("COMPLETED", 1), job.log()
    train(toy("run.dir=straight"), 2, Toy)
    assert torch.equal(weights(), weights("straight"))


def test_plain_srun_with_a_task_for_each_rank():
    output = slurm("srun", "-N2", "--ntasks-per-node=2", *SAMESTEP, "train", toy_file())
    assert output.count("on 4 cpu ranks") == 1
    train(toy("run.dir=straight"), 1, Toy)
    assert distance("run", "straight") < 1e-5


@pytest.mark.parametrize("shell", ["salloc -N1 -n4", "srun -N1 -n4 --pty bash"])
def test_a_shell_with_four_tasks_starts_its_own_ranks(shell, monkeypatch):
    monkeypatch.setenv("SHELL", "/bin/bash")  # which salloc starts, and which only a login sets
    typed = shlex.join([*SAMESTEP, "train", toy_file(), "--gpus", "2"])
    terminal, device = pty.openpty()
    with subprocess.Popen(["setsid", "--ctty", "--wait", *shell.split()], stdin=device, stdout=device, stderr=device):
        os.write(terminal, f"{typed} < /dev/null > output 2>&1; exit\n".encode())
    assert "on 2 cpu ranks" in Path("output").read_text()
    assert Path("run/model").is_dir()


def test_a_node_that_needs_over_a_minute_to_start_torchrun_is_waited_for():
    Path("slow").mkdir()
    Path("slow/sitecustomize.py").write_text(
        "import socket, sys, time\n"
        "if socket.gethostname() == 'node1' and 'torch.distributed.run' in sys.orig_argv:\n"
        "    time.sleep(150)\n"
    )
    job = Job(f"slurm.setup=['export PYTHONPATH={Path('slow').absolute()}:$PYTHONPATH']", gpus=1)
    assert job.end(seconds=300) == "COMPLETED", job.log()


def test_a_job_in_a_range_of_nodes_goes_on_without_one_that_fails():
    settings = "options.dropout=0.2", "batch.size=11", "run.steps=150", "optim={name: sgd, lr: 0.1}"
    Path("hold").touch()
    job = Job(*settings, "options.paused_by=hold", "checkpoint.every=3", gpus=2, nodes="1:2")
    job.wait_for_steps(1)
    wait_for(lambda: manifest.saved_steps(Path("run")))
    assert json.loads(cli("status", "run", "--json").stdout)[0]["job"] == job.id
    slurm("scontrol", "update", "nodename=node2", "state=down", "reason=test")
    try:
        job.wait_for_steps(2)
        Path("hold").unlink()
        assert (job.end(), job.field("Restarts")) == ("COMPLETED", "0"), job.log()
    finally:
        slurm("scontrol", "update", "nodename=node2", "state=resume")
    assert [start["hardware"][:5] for start in lines("run/starts.jsonl")] == ["4 cpu", "2 cpu"]
    train(toy(*settings, "run.dir=straight"), 1, Toy)
    found, wanted = (
        [r["train/loss"] for r in lines(f"{run}/metrics.jsonl") if "train/loss" in r] for run in ("run", "straight")
    )
    assert found == pytest.approx(wanted, rel=1e-5)
    assert distance("run", "straight") < 1e-5


def test_a_sweep_is_an_array_whose_tasks_are_stopped_and_requeued_one_by_one():
    def states():
        return [(each["state"], each["step"] > 0) for each in json.loads(cli("status", "run", "--json").stdout)]

    Path("hold").touch()
    file = toy_file("options.paused_by=hold", "run.steps=200", "optim.name=sgd")
    command = [*SAMESTEP, "sweep", file, "optim.lr=0.001,0.01,0.1", "--slurm", "--jobs", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sweep:
        try:
            wait_for(lambda: Path("run").exists() and states() == [("running", True)] * 2 + [("queued", False)], 200, 1)
            second = json.loads(cli("status", "run/optim.lr=0.01", "--json").stdout)[0]["job"]
            assert cli("stop", "run/optim.lr=0.1").returncode == 0
            slurm("scancel", "--batch", "--signal=USR1", second)
            wait_for(lambda: len(lines("run/optim.lr=0.01/starts.jsonl")) == 2, 100, 0.5)
            Path("hold").unlink()
            table = sweep.communicate(timeout=120)[0]
        finally:
            sweep.kill()
    assert (sweep.returncode, [state for state, _ in states()]) == (75, ["finished", "finished", "stopped"])
    assert len(lines("run/optim.lr=0.001/starts.jsonl")) == 1
    best = min(
        ["run/optim.lr=0.001", "run/optim.lr=0.01"], key=lambda run: lines(f"{run}/metrics.jsonl")[-1]["eval/loss"]
    )
    assert f"The best by eval/loss is {best}\n" in table
