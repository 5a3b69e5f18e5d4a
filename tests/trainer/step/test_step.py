from pathlib import Path

import pytest
import torch
import transformers

from samestep.configs.errors import Failure
from samestep.configs.schema import Optim
from samestep.data.sources.examples import Size
from samestep.trainer.run.optim import learning_rate
from samestep.trainer.tasks.model import create_model
from support.cases import vector
from support.ranks import lines, train
from support.toy import Toy, distance, toy, weights


def test_schedules():
    def rates(**settings):
        return [learning_rate(Optim(lr=1.0, **settings), step, 6) for step in range(1, 7)]

    assert rates(warmup=2) == rates(warmup=0.3) == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates(schedule="constant") == [1] * 6
    assert rates(schedule="cosine")[::3] == pytest.approx([1, 0.5])
    assert rates(warmup=12)[-1] == 0.5


@pytest.mark.parametrize("name", ["adamw", "adafactor", "sgd"])
def test_optimizer_clipping_and_decay_match_a_plain_loop(name):
    from transformers import Adafactor

    config = toy(f"optim={{name: {name}, clip: 0.1, weight_decay: 0.1, schedule: constant}}", "batch.micro=2")
    reports, task = train(config, 2, Toy), Toy(config)
    model, rows = create_model(task), task.dataset("train")
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer = {
        "adamw": lambda: torch.optim.AdamW(groups, 0.01),
        "sgd": lambda: torch.optim.SGD(groups, 0.01),
        "adafactor": lambda: Adafactor(groups, 0.01, scale_parameter=False, relative_step=False),
    }[name]()
    for report in reports:
        optimizer.zero_grad()
        (task.loss(model, task.collate([rows[row] for row in report.rows])) / len(report.rows)).backward()
        assert report.grad_norm == pytest.approx(
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item(), rel=1e-4
        )
        optimizer.step()
    assert torch.allclose(weights(), torch.cat([p.flatten() for _, p in sorted(model.state_dict().items())]), atol=2e-6)


def test_a_rank_whose_rows_have_no_target_does_no_harm():
    class Masked(Toy):
        def size(self, example):
            return Size(terms=int(example["row"] % 12 == 3))

        def loss(self, model, batch):
            keep = batch["row"] % 12 == 3
            return super().loss(model, {name: value[keep] for name, value in batch.items()})

    settings = "optim={name: sgd, lr: 0.5, clip: null}", "data.shuffle=false", "batch.micro=1"
    reports = train(toy(*settings), 2, Masked)
    train(toy(*settings, "batch.micro=12", "run.dir=one"), 1, Masked)
    assert not any(report.skipped for report in reports)
    assert distance("run", "one") < 1e-5


def test_the_same_cut_repeats_bit_for_bit_with_dropout():
    for run, dropout in ("a", 0.3), ("b", 0.3), ("c", 0):
        train(toy(f"options.dropout={dropout}", f"run.dir={run}"), 2, Toy)
    assert torch.equal(weights("a"), weights("b"))
    assert not torch.equal(weights("a"), weights("c"))


class Poisoned(Toy):
    """Row 17 has a loss like any other, but its gradient is NaN."""

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        return loss + (0 * loss).sqrt() if model.training and 17 in batch["row"] else loss


def test_a_step_whose_gradient_is_not_finite_is_skipped_on_all_ranks_and_counted():
    reports = train(toy(), 2, Poisoned)
    assert [report.skipped for report in reports] == [17 in report.rows for report in reports]
    assert [record for record in lines("run/metrics.jsonl") if "train/lr" in record][-1]["train/skipped"] == 3
    assert weights().isfinite().all()


def test_a_run_of_such_steps_ends_with_the_rows_and_saves_no_model():
    with pytest.raises(Failure, match=r"(?s)5 steps in a row.*row 0, row 1.*optim.lr"):
        train(toy("batch.size=50", "run.epochs=9"), 2, Poisoned)
    assert not Path("run/model").exists()


def test_weights_that_overflow_are_not_saved():
    class Steep(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * 1e6

    with pytest.raises(Failure, match="nothing was saved"):
        train(toy("optim={name: sgd, lr: 1e38, clip: null}", "run.steps=1"), 1, Steep)
    assert not list(Path("run").glob("checkpoints/step-*"))


@pytest.mark.parametrize(("kind", "within"), [("bf16", 0.05), ("fp16", 0.005)])
def test_mixed_precision_is_close_to_the_reference(cases, kind, within):
    case = cases["answers"]
    train(case.config(f"precision={kind}"), ranks=2)
    assert 1e-5 < case.error() < within


def test_a_half_precision_checkpoint_trains_in_fp32(cases):
    case = cases["answers"]
    case.initial().to(torch.bfloat16).save_pretrained("half")
    for file in Path(case.settings["model"]["name"]).glob("tokenizer*"):
        Path("half", file.name).write_bytes(file.read_bytes())
    start = transformers.AutoModelForCausalLM.from_pretrained("half", dtype=torch.float32)
    (report,) = train(case.config("model.name=half", "run.steps=1", "batch.size=14"))
    (loss := case.mean_loss(start, case.train)).backward()
    expected = torch.cat(
        [(p - case.lr * p.grad).detach().double().flatten() for _, p in sorted(start.named_parameters())]
    )
    assert report.loss == pytest.approx(loss.item(), rel=1e-6)
    assert (vector(case.load("run/model")) - expected).norm() < 1e-5 * (expected - vector(start)).norm()
