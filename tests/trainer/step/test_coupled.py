"""A loss over the whole step, against plain PyTorch with the whole batch in one pass."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DistributedSampler

from samestep import Refusal, Size, Task
from samestep.trainer.step import loss
from samestep.trainer.tasks.model import create_model
from support.ranks import first_then_long, train
from support.scripts import assert_exported, before_and_after, run_script, under_torchrun
from support.toy import toy

pytestmark = pytest.mark.usefixtures("untraced")

ROWS = torch.randn(14, 2, 6, generator=torch.Generator().manual_seed(0))


class Towers(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        self.log_scale = nn.Parameter(torch.tensor([1.0]))
        self.register_buffer("passes", torch.zeros(1))

    def forward(self, x):
        self.passes += self.training
        return self.blocks[1](self.blocks[0](x))


def listwise(model, vectors):
    """It has a parameter of its own, and depends on the order of the rows."""
    scores = model.log_scale.exp() * vectors[:, 0] @ vectors[:, 1].T
    return F.cross_entropy(scores, torch.arange(len(scores)).roll(1))


class Contrastive(Task):
    @dataclass
    class Options:
        dropout: float = 0.0

    def dataset(self, split):
        return list(enumerate(ROWS))

    def size(self, example):
        return Size(1 + example[0] % 4 * 30)

    def model(self):
        return Towers(self.options.dropout)

    def outputs(self, model, batch):
        return {"rows": batch[0], "vectors": model(batch[1])}

    def step_loss(self, model, outputs):
        return {"loss": listwise(model, outputs["vectors"]), "row_sum": outputs["rows"].sum()}


def config(*overrides):
    return toy("optim={name: sgd, lr: 0.5, clip: null, schedule: constant}", "run.epochs=1", *overrides)


def assert_is_plain(reports, eval_size=12):
    model, order = create_model(Contrastive(config())), list(DistributedSampler(ROWS, num_replicas=1, rank=0))
    for report, rows in zip(reports, (order[:12], order[12:]), strict=True):
        model.zero_grad()
        (loss := listwise(model, model(ROWS[rows]))).backward()
        torch.optim.SGD(model.parameters(), 0.5).step()
        assert report.loss == pytest.approx(loss.item(), rel=1e-5)
    assert_exported("run", model, within=1e-6)
    losses = [listwise(model.eval(), model(part)).item() * len(part) for part in ROWS.split(eval_size)]
    assert reports[-1].scores["loss"] == pytest.approx(sum(losses) / 14, rel=1e-5)
    return model.passes


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (3, "batch.micro=1"),  # the last step has two rows, so one rank has none
        (3, "memory={shard: full, recompute: true}"),
        *(pytest.param(ranks, "seed=0", marks=pytest.mark.long) for ranks in (2, 4)),
        pytest.param(5, "batch={uneven: true, micro: 2}", marks=pytest.mark.long),
        pytest.param(2, "memory={shard: optimizer, offload: true}", marks=pytest.mark.long),
    ],
)
def test_the_step_and_the_eval_loss_are_those_of_the_whole_batch(ranks, settings):
    assert_is_plain(train(config(settings), ranks, Contrastive))


def test_a_pass_without_a_graph_leaves_no_trace_in_buffers():
    assert assert_is_plain(train(config("batch={micro: 2, eval_size: 5}"), 1, Contrastive), eval_size=5) == 2


class Watched(Contrastive):
    """It writes down the outputs that each step's loss saw, and those that were differentiated."""

    fails_at = None

    def dataset(self, split):
        return list(enumerate(ROWS.repeat(2, 1, 1)))

    def outputs(self, model, batch):
        outputs = super().outputs(model, batch)
        if model.training and hasattr(self, "seen"):
            self.calls.append((torch.is_grad_enabled(), len(batch[0])))
            if len(self.calls) == self.fails_at:
                raise torch.OutOfMemoryError
            if torch.is_grad_enabled():
                self.latest = dict(zip(batch[0].tolist(), outputs["vectors"].tolist(), strict=True))
                self.differentiated |= self.latest
        return outputs

    def step_loss(self, model, outputs):
        if model.training and hasattr(self, "seen"):
            self.seen = dict(zip(outputs["rows"].tolist(), outputs["vectors"].tolist(), strict=True))
            self.differentiated = dict(self.latest)  # a step that is repeated begins here again
        return super().step_loss(model, outputs)

    def size(self, example):
        return Size(10)

    def after_step(self, model, step):
        if step == 2:
            torch.save((self.calls, self.seen, self.differentiated), f"rank-{os.getpid()}.pt")
        self.calls, self.seen, self.differentiated = [], {}, {}


def watched(ranks, *overrides, fails_at=None):
    """Of the second step, from each rank."""
    task = type("Failing", (Watched,), {"fails_at": fails_at})
    train(config("options.dropout=0.4", f"batch.size={6 * ranks}", "run.steps=2", *overrides), ranks, task)
    return [torch.load(path) for path in Path().glob("rank*.pt")]


def assert_same_masks(records):
    differentiated = {row: vector for *_, own in records for row, vector in own.items()}
    assert len(differentiated) == 6 * len(records)
    assert (torch.tensor(list(differentiated.values())) == 0).float().mean() > 0.2
    for _, seen, _ in records:
        torch.testing.assert_close(seen, differentiated, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("ranks", "settings"),
    first_then_long([(1, "memory.recompute=true"), (2, "seed=0"), (2, "memory.shard=full"), (1, "run.compile=true")]),
)
def test_both_passes_draw_the_same_masks(ranks, settings):
    records = watched(ranks, "batch.micro=1", settings)
    assert_same_masks(records)
    assert records[0][0] == [(False, 1)] * 5 + [(True, 1)] * 6


def test_a_single_micro_batch_runs_once():
    assert watched(1)[0][0] == [(True, 6)]


@pytest.mark.parametrize(("ranks", "call"), first_then_long([(1, 3), (1, 1), (1, 2), (2, 1), (2, 3)]))
def test_after_running_out_of_memory_the_masks_still_agree(ranks, call):
    records = watched(ranks, "batch.micro=3", fails_at=call)
    assert_same_masks(records)
    assert records[0][0][-1] == (True, 1)


@pytest.mark.parametrize("ranks", first_then_long([2, 1]))
def test_a_finer_cut_on_one_rank_takes_the_same_step(ranks):
    class Failing(Contrastive):
        def size(self, example):
            return Size(10)

        def step_loss(self, model, outputs):
            self.has_met = len(outputs["rows"]) == 12
            return super().step_loss(model, outputs)

        def outputs(self, model, batch):
            if getattr(self, "has_met", False) and len(batch[0]) == 3 and not Path("struck").exists():
                Path("struck").touch()
                raise torch.OutOfMemoryError
            return super().outputs(model, batch)

    assert_is_plain(train(config("batch.micro=3"), ranks, Failing))
    assert Path("struck").exists()


def test_a_rank_that_runs_out_of_memory_just_after_the_exchange_does_not_repeat_that(monkeypatch):
    def joined(*arguments):
        if torch.distributed.get_rank() and not Path("struck").exists():
            Path("struck").touch()
            raise torch.OutOfMemoryError
        return loss.joined(*arguments)

    monkeypatch.setattr("samestep.trainer.step.coupled.joined", joined)
    assert_is_plain(train(config(), 2, Contrastive))
    assert Path("struck").exists()


@pytest.mark.parametrize(
    ("outputs", "said"),
    [
        (lambda vectors: vectors.sum(), "must be tensors with an entry for each row"),
        (lambda vectors: vectors.flatten(0, 1), "rows has outputs of .* entries"),
        (lambda vectors: vectors[..., : len(vectors)], "in one micro-batch and .* in another"),
    ],
)
def test_outputs_of_the_wrong_shape_are_refused(outputs, said):
    class Wrong(Contrastive):
        def outputs(self, model, batch):
            return outputs(model(batch[1]))

    with pytest.raises(Refusal, match=said):
        train(config("batch.micro=5"), 1, Wrong)


def test_outputs_that_mix_rows_are_refused_and_a_temperature_is_not_taken_for_unused(capsys):
    class Centred(Contrastive):
        def outputs(self, model, batch):
            return super().outputs(model, (batch[0], batch[1] - batch[1].mean(dim=0)))

    with pytest.raises(Refusal, match="mixes examples"):
        train(config(), 1, Centred)
    train(config(), 1, Contrastive)
    assert "got no gradient" not in capsys.readouterr().out


@pytest.mark.parametrize(("ranks", "settings"), first_then_long([(2, "batch.micro=7"), (3, "memory.shard=full")]))
def test_the_manuals_loop_is_the_plain_one(ranks, settings):
    (script,) = before_and_after("step-loss.md")
    under_torchrun(ranks, lambda: run_script(script) and None, settings)
    plain = run_script(script.partition("loop = ")[0])
    model = plain["model"]
    for batch in 2 * list(torch.utils.data.DataLoader(plain["dataset"], 48)):
        model.zero_grad()
        plain["contrastive"](model, plain["embed"](model, batch)).backward()
        torch.optim.SGD(model.parameters(), 0.1).step()
    assert_exported("runs/towers", model, within=1e-6)
