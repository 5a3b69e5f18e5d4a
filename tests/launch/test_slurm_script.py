import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from samestep.configs.errors import Refusal
from samestep.configs.load import load
from samestep.launch import srun
from samestep.launch.local import ONE_NODE
from samestep.launch.slurm import write_array, write_job
from samestep.trainer.step.mesh import Mesh, srun_mesh
from samestep.trainer.step.rendezvous import choose_device
from support.ranks import run_main
from support.toy import toy, toy_file

SETUP = 'export NOTE="${HOME:-none} and $USER"'


def in_step(monkeypatch, **more):
    variables = {
        "JOB_ID": 7,
        "STEP_ID": 0,
        "PROCID": 0,
        "LOCALID": 0,
        "NTASKS": 4,
        "NNODES": 2,
        "JOB_NODELIST": "n[1-2]",
    }
    for name, value in (variables | more).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


def test_the_script_has_the_settings_and_a_frozen_config(capsys):
    Path("my.yaml").write_text(
        "task: support.toy:Toy\nrun: {dir: my runs/a}\nslurm:\n  partition: big\n  time: 12:00:00\n  memory: 64 GB\n"
        f"  gpu_type: a100\n  setup: ['{SETUP}']\n"
        "  options: {exclusive: true, mail_type: END, comment: 'a \"b\" $c'}\n"
    )
    assert run_main("slurm", "my.yaml", "--nodes", "2", "--gpus", "4", "optim.lr=0.5") == 0
    script = capsys.readouterr().out
    assert script.startswith("#!/bin/bash\n")
    for line in "--partition=big", "--time=12:00:00", "--mem=64G", "--nodes=2", "--ntasks-per-node=1", "--exclusive":
        assert f"#SBATCH {line}\n" in script
    assert all(part in script for part in ("--gpus-per-node=a100:4", '--comment="a \\"b\\" $c"', f"\n{SETUP}\n"))
    (frozen,) = Path("my runs/a/slurm").glob("*.yaml")
    assert f"'{frozen.absolute()}'" in script
    assert load(frozen) == load("my.yaml", ["optim.lr=0.5", "device=cuda"])
    assert "gpus-per-node" not in write_job(toy(), range(2, 3), 2).read_text()


@pytest.mark.skipif(not shutil.which("shellcheck"), reason="needs shellcheck")
def test_the_scripts_pass_shellcheck():
    example = Path(__file__).parents[2] / "docs/example.sbatch"
    config = toy("run.dir=it's here")
    jobs = [write_job(config, nodes, 2) for nodes in (range(2, 3), range(1, 4))]
    array = write_array(config, Path("it's here").absolute(), range(1, 2), 2, jobs, 2)
    subprocess.run(["shellcheck", *jobs, array, example], check=True)


@pytest.mark.parametrize("override", ['slurm.partition="a\\nrm x"', "slurm.options.ntasks=8", "batch.size=6"])
def test_what_cannot_work_is_refused_before_submission(override):
    assert run_main("slurm", toy_file(), override, "--nodes", "2", "--gpus", "2") == 2
    assert not list(Path().rglob("*.sbatch"))


def test_a_clash_of_tasks_and_gpus_is_refused_at_once(monkeypatch, capsys):
    in_step(monkeypatch, GPUS_ON_NODE=4)
    assert srun_mesh() == Mesh(4, 2, 0, 0, "srun's tasks")
    assert run_main("train", toy_file(), "--gpus", "2") == run_main("train", toy_file("device=auto")) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "--ntasks-per-node=1" in first
    assert "--ntasks-per-node=4" in second


@pytest.mark.parametrize("step", [{"STEP_ID": 0xFFFFFFFA}, {"STEP_NUM_TASKS": 1}], ids=["salloc", "srun -n1"])
def test_a_shell_in_an_allocation_of_four_tasks_starts_its_own_ranks(monkeypatch, step):
    launches = []
    in_step(monkeypatch, NNODES=1, **step)
    monkeypatch.setattr("samestep.launch.local.launch", lambda words, *rest, **_: launches.append(rest) or 0)
    assert run_main("train", toy_file(), "--gpus", "4") == 0
    assert [(ranks, rendezvous) for ranks, _, rendezvous in launches] == [(4, ONE_NODE)]


def test_a_job_with_gpus_does_not_fall_back_to_the_cpu(monkeypatch):
    in_step(monkeypatch, GPUS_ON_NODE=2)
    with pytest.raises(Refusal, match="SLURM gave this job 2 GPUs"):
        choose_device("auto", 2)


def test_a_missing_node_and_a_taken_port_are_named(monkeypatch):
    in_step(monkeypatch, NTASKS=2)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: subprocess.CompletedProcess([], 0, "n1\nn2\n"))
    with socket.create_server(("127.0.0.1", 0)) as held:
        monkeypatch.setenv("MASTER_PORT", str(held.getsockname()[1]))
        with pytest.raises(Refusal, match="is taken on n1"):
            srun.rendezvous(srun_mesh(), toy())
    with pytest.raises(Refusal, match="no sign of task 1 on n2"):
        srun.rendezvous(srun_mesh(), toy("run.hang_timeout=1"))
    monkeypatch.delenv("MASTER_PORT")
    in_step(monkeypatch, NTASKS=2, PROCID=1)
    assert "--rdzv-endpoint=n1:20007" in srun.rendezvous(srun_mesh(), toy())
