import json
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from samestep.configs.errors import Refusal, Restart
from samestep.data.sources.examples import Size
from samestep.trainer.memory.trace import Tracker
from samestep.trainer.memory.usage import heap_bytes
from samestep.trainer.run import commands, trainer
from samestep.trainer.run.evaluate import Evaluator
from samestep.trainer.step.mesh import Mesh
from support import tiny
from support.faults import Faulty
from support.ranks import cli, evaluate, first_then_long, train
from support.toy import Toy, distance, toy, toy_file, weights

SGD = "optim={name: sgd, lr: 0.2, clip: null}"


class Even(Faulty):
    """Each of 2 ranks has two micro-batches of 3 rows: calls 2 and 3 are step 1, after the trial."""

    def size(self, example):
        return Size(10)


def straight():
    return train(toy(SGD, "run.dir=straight"), 1, Toy)


def budget():
    return json.loads(sorted(Path("run/checkpoints").glob("*/manifest.json"))[-1].read_text())["plan"]


@pytest.mark.parametrize(
    ("fault", "call", "ranks"),
    first_then_long(
        [
            ("forward", 1, 2),
            ("forward", 4, 2),
            ("forward", 5, 2),
            ("backward", 4, 2),
            ("backward", 5, 1),
            ("eval", 2, 2),
        ]
    ),
)
def test_a_rank_cuts_finer_in_place_and_the_step_is_the_same(fault, call, ranks):
    options = f"options={{fault: {fault}, call: {call}, rank: {ranks - 1}}}"
    scores = train(toy(SGD, options, "batch.micro=3"), ranks, Even)[-1].scores
    assert scores == pytest.approx(straight()[-1].scores, rel=1e-5)
    assert distance("run", "straight") < 1e-5
    assert budget()["eval_budget" if fault == "eval" else "budget"] == int(Path("struck").read_text()) * 10 // 2


@pytest.mark.parametrize(
    ("fault", "call", "shard"), first_then_long([("backward", 5, "none"), ("forward", 14, "full"), ("eval", 2, "full")])
)
def test_with_a_collective_in_flight_the_next_attempt_has_the_lower_limit(fault, call, shard):
    config = toy(
        SGD, f"options={{fault: {fault}, call: {call}}}", "batch.micro=3", f"memory.shard={shard}", "checkpoint.every=1"
    )
    with pytest.raises(Restart, match="Rank 1 ran out of memory"):
        train(config, 2, Even)
    train(config, 2, Even)
    straight()
    assert distance("run", "straight") < 1e-5
    assert budget()["eval_budget" if fault == "eval" else "budget"] <= 15


@pytest.mark.long
def test_the_launcher_makes_that_attempt_by_itself():
    file = toy_file(SGD, "options={fault: forward, call: 14}", "memory.shard=optimizer", "run.restarts=0")
    result = cli("train", file, "--gpus", 2)
    assert (result.returncode, result.stderr.count("Rank 1 ran out of memory")) == (0, 1), result.stderr
    straight()
    assert distance("run", "straight") < 1e-5


def test_when_no_cut_is_left_a_leaner_setting_is_tried_and_then_the_run_is_refused(cases, monkeypatch, capsys):
    from samestep.trainer.tasks.text.classification import Classification

    loss = Classification.loss

    def needs_recompute(self, model, batch):
        real = type(batch[1]) is torch.Tensor
        if real and ("forward" not in vars(model.bert.encoder.layer[0]) or self.config.seed):
            raise torch.OutOfMemoryError("injected")
        return loss(self, model, batch)

    monkeypatch.setattr(Classification, "loss", needs_recompute)
    train(cases["classification"].config())
    assert cases["classification"].error() < 1e-5
    assert "recompute true" in capsys.readouterr().out
    with pytest.raises(Refusal, match=r"(?s)Not even one example at a time fits.*LoRA"):
        train(cases["classification"].config("seed=1", "run.dir=other"))


def test_the_trial_takes_the_longest_rows_and_leaves_no_trace(monkeypatch):
    seen = []

    class Normed(Toy):
        def model(self):
            model = super().model()
            model.blocks[0].append(nn.BatchNorm1d(13))
            return model

        def size(self, example):
            return Size(400 if example["row"] == 47 else 20)

        def loss(self, model, batch):
            if type(batch["x"]) is torch.Tensor and model.training:
                seen.append(batch["row"].tolist())
            return super().loss(model, batch)

    settings = "options.dropout=0.2", "data.shuffle=false", "run.steps=3"
    train(toy(*settings), 1, Normed)
    assert any(rows[0] == 47 for rows in seen)  # no step of this run has that row
    monkeypatch.setattr(trainer, "try_worst", lambda *_: None)
    train(toy(*settings, "run.dir=untried"), 1, Normed)
    assert torch.equal(weights(), weights("untried"))


def test_a_planted_leak_on_one_rank_is_reported_within_50_steps():
    class Leaky(Toy):
        kept = []  # noqa: RUF012

        def loss(self, model, batch):
            if torch.distributed.get_rank() == 1 and model.training:
                self.kept.append(torch.ones(128, 512))
            return super().loss(model, batch)

        def size(self, example):
            return Size()

    train(toy("run.steps=50"), 2, Leaky)
    (warning,) = [line for line in Path("run/logs/rank-0.log").read_text().splitlines() if "grows" in line]
    assert re.search(r"On rank 1: Host memory grows by 2\d\d.\d KiB per step, and will run out near step \d", warning)
    assert "18 x [128, 512] float32" in warning  # of 15 steps, and the three passes of step 32's spot check


@pytest.mark.long
def test_a_healthy_run_of_1000_uneven_steps_raises_no_alarm_and_does_not_grow(cases, capsys):
    texts = [*tiny.sentences(200, 0), "cat " * 120]
    file = tiny.write_table("mixed.csv", [{"text": text, "label": "ab"[at % 2]} for at, text in enumerate(texts)])
    config = cases["classification"].config(
        f"data.train={file}", "batch.size=2", "run.steps=1000", "log.every=100", "optim.lr=0.01"
    )
    heap = [heap_bytes() for report in commands.train(config, Mesh()) if report.step % 10 == 0]
    assert "grows" not in capsys.readouterr().out
    assert min(heap[-10:]) - min(heap[20:30]) < 2 * 2**20


def test_ten_times_the_eval_rows_leave_the_peak_where_it_was(cases, monkeypatch):
    score, peaks = Evaluator.metrics, []

    def tracked(*arguments):
        with Tracker() as tracker:
            scores = score(*arguments)
        peaks.append(tracker.peak)
        return scores

    monkeypatch.setattr(Evaluator, "metrics", tracked)
    for rows in 24, 240:
        file = tiny.write_table(f"{rows}.csv", [{"text": "cat " * 8, "label": "dog " * 8}] * rows)
        assert evaluate(cases["answers"].config(f"data.eval={file}"))["count"] == rows
    assert peaks[0] == peaks[1] > 0
