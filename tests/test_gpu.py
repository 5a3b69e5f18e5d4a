"""The reference, memory and resume tests on this machine's GPUs: `make test-gpu`.

CUDA cannot be forked, so each run is a real launch. `make test-all` runs the same tests on two CPU ranks.
"""

import json
import os
import subprocess
import sys

import pytest

from support.ranks import cli, lines
from support.toy import distance, toy_file

MODES = ["{shard: none}", "{shard: optimizer}", "{shard: full, offload: true, recompute: true}"]
SGD = "optim={name: sgd, lr: 0.2, schedule: constant}"


@pytest.fixture(
    scope="module",
    params=[pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.exhaustive)],
)
def launch(request):
    """Runs a command on up to three ranks, and returns what it printed."""
    env = os.environ | {"CUDA_VISIBLE_DEVICES": os.environ["TEST_GPUS"]}
    if env["CUDA_VISIBLE_DEVICES"] == "all":
        del env["CUDA_VISIBLE_DEVICES"]
    count = [sys.executable, "-c", "import torch; print(torch.cuda.device_count())"]
    most = min(int(subprocess.check_output(count, env=env)), 3) if request.param == "cuda" else 2
    if not most:
        pytest.skip("there is no GPU")

    def run(command, file, *words, ranks=most):
        result = cli(command, file, f"device={request.param}", "precision=fp32", *words, "--gpus", ranks, env=env)
        assert result.returncode == 0, result.stderr
        return result.stdout

    run.device = request.param
    return run


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *zip(["classification", "t5", "ctc_group_norm", "image_lm", "audio_visual"], MODES * 2, strict=False),
        *[("answers", mode) for mode in MODES[::2]],
    ],
)
def test_the_step_is_the_reference(launch, cases, name, mode):
    case = cases[name]
    launch("train", case.file(f"memory={mode}", f"batch.micro={3 * case.group}"))
    assert case.error() < 1e-5
    assert lines("run/metrics.jsonl")[-1]["eval/loss"] == pytest.approx(case.reference[2], rel=1e-5)


@pytest.mark.parametrize(("precision", "mode"), [("bf16", MODES[0]), ("fp16", MODES[2])])
def test_mixed_precision_stays_near_the_reference(launch, cases, precision, mode):
    launch("train", cases["answers"].file(f"memory={mode}"), f"precision={precision}")
    assert 0 < cases["answers"].error() < 0.05


def test_a_run_resumes_on_other_ranks_and_in_another_mode(launch):
    launch("train", toy_file(SGD), "run.dir=straight", ranks=1)
    launch("train", toy_file(SGD), "run.steps=7", f"memory={MODES[2]}")
    assert "Resuming" in launch("train", toy_file(SGD), ranks=1)
    assert distance("run", "straight") < 1e-5


def test_running_out_of_memory_ends_with_the_same_weights(launch):
    launch("train", toy_file(SGD), "run.dir=straight", ranks=1)
    assert "Out of memory" in launch("train", toy_file(SGD, "options={fault: forward, rank: 0}"))
    assert distance("run", "straight") < 1e-5


def test_a_stated_limit_is_planned_for_and_kept(launch):
    """In one pass the batch would need over 4 GiB."""
    file = toy_file("task=support.toy:Wide", "batch.size=256", "run.steps=2", "memory.limit=1.5GiB")
    plan = json.loads(launch("check", file, "--json", ranks=1))
    assert plan["geometry"]["train"]["micro_batches"] > 2
    launch("train", file, ranks=1)
    if launch.device == "cuda":  # on CPU the log has the size of the whole process
        tensors = plan["peak_bytes"] - plan["memory"]["runtime"]
        assert lines("run/metrics.jsonl")[1]["memory/peak_bytes"] == pytest.approx(tensors, rel=0.15)
