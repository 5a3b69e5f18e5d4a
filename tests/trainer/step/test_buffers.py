"""Batch norm, other buffers, bad rows and unused weights, against plain PyTorch with the whole batch in one pass."""

import copy
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep
from samestep import Failure, Refusal
from samestep.data.cut import Limits
from samestep.data.loader import Loader, Share
from samestep.data.passes import Traits
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.mixture import Mixture
from samestep.trainer.step.passes import Collator
from support.normed import IMAGES, Normed, config, plain
from support.ranks import first_then_long, lines, train
from support.scripts import assert_exported, under_torchrun
from support.toy import is_planned

pytestmark = pytest.mark.usefixtures("untraced")


@pytest.mark.parametrize(
    ("ranks", "setting"),
    [
        (1, "seed=0"),
        (3, "memory.recompute=true"),  # in the last step, two ranks have one row and the third has none
        (2, "memory.shard=full"),
        *(pytest.param(ranks, "batch.uneven=true", marks=pytest.mark.exhaustive) for ranks in (2, 3)),
        pytest.param(5, "batch.uneven=true", marks=pytest.mark.long),
        pytest.param(3, "memory={shard: full, recompute: true}", marks=pytest.mark.long),
        pytest.param(3, "memory={shard: optimizer, offload: true}", marks=pytest.mark.long),
        pytest.param(2, "run.compile=true", marks=pytest.mark.long),
    ],
)
def test_batch_norm_ends_with_the_whole_batchs_weights_and_statistics(ranks, setting):
    train(config(setting), ranks, Normed)
    assert_exported("run", plain(Normed))


def test_so_does_a_model_that_was_converted_to_sync_batch_norm():
    class Synced(Normed):
        def model(self):
            return nn.SyncBatchNorm.convert_sync_batchnorm(super().model())

    train(config(), 2, Synced)
    assert_exported("run", plain(Normed))


@pytest.mark.parametrize("skipping", [slice(12, 18), slice(18, 24)], ids=["seen before step 1", "seen in step 2"])
def test_so_does_one_whose_batch_norm_only_some_ranks_rows_reach(skipping):
    class Branching(Normed):
        def model(self):
            return nn.ModuleList([nn.Linear(32, 2), nn.BatchNorm1d(2, eps=0.1)])

        def loss(self, model, batch):
            states, has_part = model[0](batch.flatten(1)), ~torch.isin(batch[:, 0, 0, 0], IMAGES[skipping, 0, 0, 0])
            states = states.index_put((has_part,), model[1](states[has_part])) if has_part.any() else states
            return states.tanh().square().sum() / 10

    train(config(), 2, Branching)
    assert_exported("run", plain(Branching))


def test_batch_norm_that_begins_to_train_in_mid_run_takes_the_whole_batch():
    def trained(backward_of):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Flatten(), nn.Linear(32, 2), Centre(), nn.BatchNorm1d(2, eps=0.1))
        model.register_buffer("large", torch.tensor([2**61 - 1]))
        for at, backward in enumerate(backward_of(model)):
            model[3].train(at > 0)
            backward(lambda model, batch: model(batch).sin().sum())
            torch.optim.SGD(model.parameters(), 0.1).step()
            model.zero_grad()
        return model

    def in_a_loop(model):
        return (step.backward for step in samestep.Loop(model, IMAGES[:24], 12, epochs=1, shuffle=False, dir="run"))

    under_torchrun(2, lambda: trained(in_a_loop) and None)
    steps = IMAGES[:24].split(12)
    assert_exported(
        "run", trained(lambda model: (lambda loss, rows=rows: (loss(model, rows) / 12).backward() for rows in steps))
    )


def test_logging_a_mixture_does_not_cut_the_pass_that_batch_norm_needs():
    parts = {name: DatasetSource(range(8), "train", 4) for name in "ab"}
    mixture = Mixture(None, "train", 4, parts=parts, weights=[1, 1])
    for rank in range(4):
        loader = Loader(mixture, Collator(list), rank, 4, apart_every=1)
        share = Share(0, mixture.next({})[0].as_step(), {})
        (only,) = loader.filled(share, Limits(9, 1, 0, traits=Traits(batch_norm="step"))).passes
        assert (len(only.rows), only.filler) == (1, False)


def test_a_scripted_module_may_have_buffers():
    class Scripted(Normed):
        def model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(32, 2), torch.jit.script(nn.BatchNorm1d(2).eval()))

        def loss(self, model, batch):
            model[2].eval()
            return super().loss(model, batch)

    train(config(), 1, Scripted)
    assert_exported("run", plain(Scripted))


def test_a_last_batch_of_one_row_is_trained():
    train(config("data.max_rows.train=25", "run.epochs=1"), 2, Normed)
    assert all(math.isfinite(record["train/loss"]) for record in lines("run/metrics.jsonl"))
    assert len(lines("run/metrics.jsonl")) == 3


@pytest.mark.parametrize(
    ("ranks", "setting"), first_then_long([(2, "memory.shard=full"), (1, "seed=0"), (3, "seed=0")])
)
def test_rows_that_go_together_are_the_same_on_any_ranks(ranks, setting):
    train(config("batch.together=5", setting), ranks, Normed)
    assert_exported("run", plain(Normed, together=5))


def test_batch_norm_over_padding_takes_the_whole_step_in_one_pass():
    class Padded(Normed):
        def dataset(self, split):
            return [image.flatten(1).T[: 3 + at % 7] for at, image in enumerate(IMAGES)] if split == "train" else None

        def model(self):
            return nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3))

        def collate(self, examples):
            return nn.utils.rnn.pad_sequence(examples, batch_first=True).mT

        def loss(self, model, batch):
            return (model(batch).sin() * (batch[:, :1] != 0)).sum() / 10

    train(config(), 2, Padded)
    assert_exported("run", plain(Padded))


def test_a_step_that_cannot_be_one_pass_is_refused_with_the_choices():
    class Large(Normed):
        def loss(self, model, batch):
            if len(batch) > 8:
                raise torch.OutOfMemoryError
            return super().loss(model, batch)

    for settings, task in (["batch.micro=4"], Normed), ([], Large):
        with pytest.raises(Refusal, match=r"(?s)batch.together=N.*model.batch_norm=frozen"):
            train(config(*settings), 1, task)


class Codebook(nn.Module):
    def __init__(self):
        super().__init__()
        self.encode = nn.Linear(32, 2)
        self.register_buffer("book", torch.randn(4, 2))

    def forward(self, images):
        states = self.encode(images.flatten(1))
        chosen = torch.cdist(states, self.book).argmin(dim=1)
        nearest = self.book[chosen]
        self.book = self.book.index_reduce(0, chosen, states.detach(), "mean")
        return (states - nearest).square() / 100


class Quantised(Normed):
    def model(self):
        return nn.Sequential(Codebook())

    def loss(self, model, batch):
        return model(batch).sum()


def test_a_moving_codebook_is_refused_unless_rows_go_together():
    with pytest.raises(Refusal, match="moving codebook.*batch.together"):
        train(config(), 1, Quantised)
    train(config("batch.together=4", "memory.recompute=true"), 2, Quantised)
    assert_exported("run", plain(Quantised, together=4))


class Centre(nn.Module):
    """A moving mean, which the loss reads."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, states):
        centred = states - self.mean
        self.mean = 0.5 * self.mean + 0.5 * states.detach().mean(dim=0)
        return centred


def distilled(make_steps, coupled):
    """A teacher of frozen parameters that the loss moves, and a centre that is no part of the model."""
    torch.manual_seed(0)
    student, centre = nn.Linear(32, 2), Centre()
    model = nn.ModuleDict({"student": student, "teacher": copy.deepcopy(student).requires_grad_(False)})

    def outputs(model, batch):
        model.teacher.weight.data = 0.7 * model.teacher.weight + 0.3 * model.student.weight.detach()
        return model.student(batch.flatten(1)), model.teacher(batch.flatten(1))

    def loss(model, given):
        ours, theirs = given if coupled else outputs(model, given)
        return (ours - centre(theirs)).square().sum() / 100

    optimizer = torch.optim.SGD(student.parameters(), 0.1)
    for backward in make_steps(model, centre, optimizer):
        backward(loss, outputs if coupled else None)
        optimizer.step()
        optimizer.zero_grad()
    return {name: value.tolist() for name, value in (model.state_dict() | centre.state_dict()).items()}


@pytest.mark.parametrize("coupled", [False, True])
def test_what_a_loss_moves_moves_once_a_step_and_alike_on_all_ranks(coupled):
    def plain_steps(model, *_):
        for batch in IMAGES.split(12):
            yield lambda loss, outputs, rows=batch: (
                loss(model, outputs(model, rows)) if outputs else loss(model, rows) / len(rows)
            ).backward()

    def loop_steps(model, centre, optimizer):
        loop = samestep.Loop(model, IMAGES, 12, epochs=1, shuffle=False, dir="run")
        loop.keep(centre=centre, optimizer=optimizer)
        yield from (step.backward for step in loop)

    first, second, third = under_torchrun(3, lambda: distilled(loop_steps, coupled), "batch.micro=3")
    assert first == second == third
    torch.testing.assert_close(first, distilled(plain_steps, coupled), rtol=0, atol=1e-5)


class Holed(Normed):
    images = IMAGES.index_put((torch.tensor([0, 17]), *[torch.tensor(1)] * 3), torch.tensor([math.nan, math.inf]))


def test_a_row_whose_loss_is_not_finite_is_named_and_the_steps_before_it_are_saved():
    class Later(Holed):
        images = Holed.images[1:]

    with pytest.raises(Refusal, match=r"(?s)bad row.*of row 16 is not finite.*data.skip_bad=true.*Step 1 is saved"):
        train(config(), 2, Later)
    assert [report.step for report in train(config("data.skip_bad=true", "run.epochs=1"), 1, Later)] == [2, 3]


@pytest.mark.parametrize(
    ("ranks", "setting"), first_then_long([(2, "memory.shard=full"), (1, "seed=0"), (3, "seed=0")])
)
def test_skipped_it_costs_no_other_row_and_leaves_no_trace(ranks, setting):
    reports = train(config("data.skip_bad=true", setting), ranks, Holed)
    steps = [list(range(1, 12)), [*range(12, 17), *range(18, 24)], [24, 25]] * 2
    assert [(report.rows, report.skipped) for report in reports] == [(rows, False) for rows in steps]
    assert lines("run/metrics.jsonl")[-1]["data/bad_rows"] == 4
    assert_exported("run", plain(Normed, [list(IMAGES[rows]) for rows in steps]))


def test_so_it_is_under_a_loss_that_fails_on_a_single_row():
    class Squeezing(Holed):
        def model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(32, 1))

        def loss(self, model, batch):
            return F.binary_cross_entropy_with_logits(model(batch).squeeze(), torch.ones(len(batch)), reduction="sum")

    assert [len(report.rows) for report in train(config("data.skip_bad=true", "run.epochs=1"), 1, Squeezing)] == [
        11,
        11,
        2,
    ]


def test_rows_are_not_blamed_for_a_model_that_has_diverged():
    class Diverging(Normed):
        factor = 1

        def after_step(self, model, step):
            self.factor = math.nan

        def loss(self, model, batch):
            return super().loss(model, batch) * self.factor

    with pytest.raises(Failure, match="5 steps in a row"):
        train(config("data.skip_bad=true", "checkpoint.every=1"), 1, Diverging)
    assert "bad row" not in Path("run/logs/rank-0.log").read_text()


def test_a_step_that_is_skipped_or_retried_leaves_no_trace_in_buffers():
    class Troubled(Normed):
        calls = 0

        def model(self):
            return nn.Sequential(nn.Flatten(), nn.Linear(32, 2), Centre())

        def loss(self, model, batch):
            loss = super().loss(model, batch)
            self.calls += is_planned()
            if self.calls == 2 and is_planned():  # after the trial
                raise torch.OutOfMemoryError
            return loss + (0 * loss).sqrt() if is_planned() and (batch == IMAGES[15]).any() else loss

    reports = train(config("run.epochs=1"), 1, Troubled)
    assert [report.skipped for report in reports] == [False, True, False]
    assert "Out of memory" in Path("run/logs/rank-0.log").read_text()
    assert_exported("run", plain(Troubled, [list(IMAGES[:12]), list(IMAGES[24:])]))
