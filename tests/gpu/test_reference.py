"""The promise on a GPU: every task, however the model is held, in every precision."""

import itertools

import pytest
from torch.utils._pytree import tree_leaves

from support.cases import assert_is_reference
from support.gpu import NEAR
from support.ranks import first_then_long, predict
from support.toy import Toy, distance, toy

TASKS = ["classification", "answers", "t5", "ctc_group_norm", "image_lm", "audio_visual"]
TASKS += ["embedding", "balanced_experts", "preference", "token_classification", "image_classification", "whisper"]
TASKS += ["vision_lm"]
MODES = {
    "one rank": (1, "memory.shard=none"),
    "ddp": (2, "memory.shard=none"),
    "sharded": (2, "memory={shard: full, recompute: true}"),
    "offloaded": (1, "memory.offload=true"),
}


def grid():
    """`make test` takes each mode and precision, CI each task in a mode or two, and `make test-all` the product."""
    precisions = ["fp32", *NEAR]
    for (t, task), (m, mode), precision in itertools.product(enumerate(TASKS), enumerate(MODES), precisions):
        if precision != precisions[(t + m) % 3] or (m != (t + 2) % 4 and (m != t % 4 or t % 2)):
            yield pytest.param(task, mode, precision, marks=pytest.mark.exhaustive)
        else:
            yield pytest.param(
                task, mode, precision, marks=[] if m == (t + 2) % 4 and t in (1, 2, 3, 4) else [pytest.mark.long]
            )


@pytest.mark.parametrize(("name", "mode", "precision"), list(grid()))
def test_the_step_is_the_reference(gpus, cases, name, mode, precision):
    case, (ranks, memory) = cases[name], MODES[mode]
    config = case.config("device=cuda", f"precision={precision}", memory, f"batch.micro={3 * case.group}")
    reports = gpus.train(config, ranks)
    if precision == "fp32":
        assert_is_reference(case, reports)
        return
    _, losses, eval_loss = case.reference
    assert 1e-5 < case.error() < NEAR[precision]
    assert [report.loss for report in reports] == pytest.approx(losses, rel=NEAR[precision] / 5)
    assert reports[-1].scores["loss"] == pytest.approx(eval_loss, rel=NEAR[precision] / 5)


@pytest.mark.parametrize(
    "name", first_then_long(TASKS[:5]) + [pytest.param(name, marks=pytest.mark.exhaustive) for name in TASKS[5:]]
)
def test_a_run_resumes_in_another_mode_and_its_export_scores_and_predicts_as_on_the_cpu(gpus, cases, name):
    case, on_gpu = cases[name], ("device=cuda", "precision=fp32")
    gpus.train(case.config(*on_gpu, "run.steps=1", "memory.offload=true", "data.eval=null"), min(gpus.count, 2))
    assert [report.step for report in gpus.train(case.config(*on_gpu))] == [2]
    assert case.error() < 1e-5
    assert gpus.evaluate(case.config(*on_gpu))["loss"] == pytest.approx(case.reference[2], rel=1e-5)
    few = f"data.max_rows.test={1 if name == 'audio_visual' else 3}", "data.max_target_length=5"
    on_cpu = tree_leaves(predict(case.config(*few)))
    assert tree_leaves(gpus.predict(case.config(*on_gpu, *few))) == pytest.approx(on_cpu, abs=1e-5)


@pytest.mark.long
def test_adamw_and_dropout_resume_bit_for_bit(stand_ins):
    settings = "device=cuda", "options.dropout=0.3", "optim.schedule=constant"
    stand_ins.train(toy(*settings, "run.dir=straight"), 2, Toy)
    stand_ins.train(toy(*settings, "run.steps=7"), 2, Toy)
    stand_ins.train(toy(*settings), 2, Toy)
    assert distance("run", "straight") == 0


@pytest.mark.long
def test_the_launcher_starts_a_rank_for_each_gpu(gpus, cases):
    case, ranks = cases["answers"], min(gpus.count, 2)
    gpus.require(1)
    result = gpus.cli("train", case.file("device=auto", "precision=fp32", "memory.shard=optimizer"), "--gpus", ranks)
    assert result.returncode == 0, result.stderr
    assert f"on {ranks} cuda rank" in result.stdout
    assert case.error() < 1e-5
