"""What is tried before step 1."""

import os
import random
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep
from samestep.configs.errors import Refusal
from samestep.launch.check import check
from samestep.launch.debug import debug
from samestep.trainer.checks import schedule
from samestep.trainer.run import commands
from support import tiny
from support.cases import assert_is_reference
from support.ranks import lines, on_ranks, predict, train
from support.toy import Net, Toy, is_planned, toy


class Sequences(samestep.Task):
    def dataset(self, split):
        return [torch.randn(length, 4) for length in (1, 2, 3, 4, 5, 6)]

    def model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Tanh())

    def collate(self, examples):
        return nn.utils.rnn.pad_sequence(examples, batch_first=True)

    def loss(self, model, batch):
        return model(batch.sum(dim=1)).square().sum()


def with_loss(loss):
    return type("Faulty", (Sequences,), {"loss": lambda self, model, batch: loss(model, batch)})


def penalised(model, points):
    return torch.autograd.grad(model(points).sum(), points, create_graph=True)[0].square().mean()


def from_numpy(rows):
    return torch.from_numpy(np.random.randn(rows, 4)).float()


def mixed_up(points):
    return points.lerp(points[torch.randperm(len(points))], np.random.beta(2, 2))


FOLD = with_loss(lambda model, batch: model(batch.sum(dim=1)).view(-1, 3, 4).prod(dim=1).sum())
MEAN = with_loss(lambda model, batch: model(batch.sum(dim=1)).square().mean())
FAULTS = [
    (MEAN, "a mean, but has to be a sum"),
    (with_loss(lambda model, batch: model(batch.sum(dim=1).cumsum(dim=0)).square().sum()), "mixes examples"),
    (with_loss(lambda model, batch: model(batch.sum(dim=1)).sum() * np.random.default_rng().random()), "each time"),
    (with_loss(lambda model, batch: (model(batch.sum(dim=1)) - torch.randn(len(batch), 4)).square().mean()), "a mean"),
    (with_loss(lambda model, batch: (model(batch.sum(dim=1)) - from_numpy(len(batch))).square().mean()), "a mean"),
    (with_loss(lambda model, batch: model(mixed_up(batch.sum(dim=1))).square().sum()), "mixes examples"),
    (
        with_loss(lambda model, batch: penalised(model, batch.sum(dim=1).requires_grad_())),
        "a mean, but has to be a sum",
    ),
]


@pytest.fixture
def named(monkeypatch):
    def config(task, *overrides):
        monkeypatch.setattr("support.toy.Named", task, raising=False)
        return toy("task=support.toy:Named", *overrides)

    return config


def verified(config):
    return check(config, 1, 1, verified=True)["verified"]


@pytest.mark.parametrize(("task", "said"), [*FAULTS, (FOLD, "set batch.group")])
def test_verify_names_what_breaks_the_promise(named, task, said):
    with pytest.raises(Refusal, match=said):
        verified(named(task))


@pytest.mark.parametrize(("task", "said"), FAULTS)
def test_a_run_refuses_it_before_step_1(task, said):
    with pytest.raises(Refusal, match=f"would depend on how the batch is cut.*{said}"):
        train(toy("run.steps=1"), 1, task)
    assert not list(Path("run").glob("checkpoints/*"))


def test_so_does_a_sharded_run_and_debug_mode(named):
    with pytest.raises(Refusal, match="a mean, but has to be a sum"):
        train(toy("run.steps=1", "memory.shard=full"), 2, MEAN)
    with pytest.raises(Refusal, match="a mean, but has to be a sum"):
        debug(named(MEAN), gpus=1)


def test_a_capacity_that_only_a_full_pass_reaches_is_refused():
    class Full(Toy):
        size = samestep.Task.size

        def loss(self, model, batch):
            return super().loss(model, {name: value[:20] for name, value in batch.items()})

    with pytest.raises(Refusal, match="mixes examples"):
        train(toy("batch.size=24"), 1, Full)


def test_if_padding_leaks_each_row_gets_a_pass_to_itself(capsys):
    leaking = with_loss(lambda model, batch: model(batch.mean(dim=1)).square().sum())
    losses = [train(toy("run.steps=1", f"run.dir=r{ranks}"), ranks, leaking)[0].loss for ranks in (1, 3)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    assert "changes when it is padded" in capsys.readouterr().out


def test_an_embedding_that_rescales_itself_is_refused_on_several_ranks():
    class Rescaling(Toy):
        def model(self):
            model = Net(0)
            model.table = nn.Embedding(3, 3, max_norm=1.0)
            return model

    with pytest.raises(Refusal, match="'table' has a max_norm"):
        train(toy(), 2, Rescaling)


def test_a_mean_is_refused_even_if_rows_go_together():
    with pytest.raises(Refusal, match="a mean, but has to be a sum"):
        train(toy("batch.together=3"), 1, MEAN)


def test_a_loss_that_fails_on_a_single_row_is_checked_all_the_same(named):
    def squeezed(reduction):
        def loss(model, batch):
            scores = model(batch.sum(dim=1))[:, :1].squeeze()
            return F.binary_cross_entropy_with_logits(scores, torch.ones(len(batch)), reduction=reduction)

        return named(with_loss(loss))

    assert verified(squeezed("sum")) < 1e-5
    with pytest.raises(Refusal, match="would depend on how the batch is cut"):
        verified(squeezed("mean"))


def test_verify_passes_what_keeps_the_promise(named, cases):
    assert 0 < verified(named(Sequences)) < 1e-5
    assert verified(named(FOLD, "batch.group=3")) < 1e-5
    assert all(
        0 < verified(cases[name].config()) < 1e-5 for name in ("classification", "t5", "ctc_group_norm", "audio_visual")
    )


def waves(gain, leak=0.0, factor=lambda batch: 1):
    """A task that amplifies rounding by `gain`, and whose inputs are rounded differently beside other rows."""

    class Waves(Sequences):
        def dataset(self, split):
            rows = [F.pad(row[:, 1:], (1, 0), value=0.5) for row in super().dataset(split)]
            return rows if split == "train" else None

        def model(self):
            return nn.Linear(4, 256)

        def loss(self, model, batch):
            points = batch.sum(dim=1) * (1 + 2**-23 * (len(batch) > 1))
            return (gain * model(points)).sin().sum() * (1 + leak * (len(batch) > 1)) * factor(batch)

    return Waves


@pytest.mark.parametrize(("ranks", "setting"), [(1, "batch.group=1"), (2, "memory.shard=full")])
def test_rounding_that_a_model_amplifies_is_no_fault_and_the_log_gives_it(ranks, setting):
    train(toy("run.steps=1", setting), ranks, waves(gain=3000))
    log = Path("run/logs/rank-0.log").read_text()
    assert "This model amplifies rounding" in log


def test_so_is_that_of_a_model_whose_inputs_are_tokens():
    class Words(samestep.Task):
        def dataset(self, split):
            return list(torch.arange(24).view(6, 4)) if split == "train" else None

        def model(self):
            return nn.Embedding(24, 256)

        def loss(self, model, batch):
            return (1000 * model(batch) * (1 + 2**-23 * (len(batch) > 1))).sin().sum()

    train(toy("run.steps=1"), 1, Words)
    assert "This model amplifies rounding" in Path("run/logs/rank-0.log").read_text()


@pytest.mark.parametrize(
    "task",
    [
        pytest.param(waves(gain=1, leak=3e-4), id="a leak"),
        pytest.param(waves(gain=300, leak=5e-4), id="a leak in a noisy model"),
        pytest.param(waves(gain=1e5), id="too much noise"),
        pytest.param(waves(gain=1, factor=lambda _: 1 + 1e-2 * np.random.default_rng().random()), id="randomness"),
        pytest.param(waves(gain=1, leak=3e-4, factor=lambda batch: batch[0, 0, 0] >= 0.5), id="a threshold"),
        pytest.param(waves(gain=1, leak=3e-4, factor=lambda batch: {0.5: 1}[float(batch[0, 0, 0])]), id="a look-up"),
    ],
)
def test_other_differences_are_not_taken_for_rounding(named, task):
    with pytest.raises(Refusal, match="would depend on how the batch is cut"):
        verified(named(task))


def test_verify_reports_no_success_where_it_compared_nothing(named, cases, capsys):
    assert verified(cases["ctc_unpadded"].config()) is None
    assert "Verified" not in capsys.readouterr().out
    with pytest.raises(Refusal, match="Nothing could be verified.*two groups"):
        verified(named(MEAN, "data.max_rows.train=1"))
    with pytest.raises(Refusal, match="Nothing could be verified.*is 0"):
        verified(named(with_loss(lambda model, batch: model(batch).sum() * 0)))


def test_a_task_that_cannot_run_in_eval_mode_trains_sharded():
    class OnlyInTrainMode(Toy):
        def model(self):
            model = Net(0)
            model.blocks[1].register_forward_hook(lambda block, *_: None if block.training else 1 / 0)
            return model

        def dataset(self, split):
            return super().dataset(split) if split == "train" else None

    assert len(train(toy("memory.shard=full"), 2, OnlyInTrainMode)) == 15


def test_a_shape_error_in_debug_mode_shows_the_micro_batch(named):
    with pytest.raises(RuntimeError, match=r"(?s)of 3 rows: row \d.*shapes: \[3, \d, 4\].*batch.group \(now 1\)"):
        debug(named(with_loss(lambda model, batch: model(batch[..., :3]).sum()), "batch.size=4"), gpus=1)


def test_a_breakpoint_only_stops_on_real_tensors(named, monkeypatch):
    def loss(model, batch):
        breakpoint(batch)
        return model(batch.sum(dim=1)).sum()

    stops = []
    monkeypatch.setattr("sys.breakpointhook", lambda batch: stops.append(type(batch)))
    debug(named(with_loss(loss)), gpus=1)
    assert set(stops) == {torch.Tensor}


@pytest.fixture
def leaky(cases, monkeypatch):
    """BERT, made to ignore its attention mask."""
    from transformers import BertModel

    def forward(self, input_ids, attention_mask=None, **more):
        return plain(self, input_ids, **more)

    plain = BertModel.forward
    monkeypatch.setattr(BertModel, "forward", forward)
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    return cases["classification"]


@pytest.mark.parametrize(("ranks", "setting"), [(1, "batch.group=1"), (2, "memory.shard=full")])
def test_a_model_that_leaks_padding_takes_the_plain_path_also_after_a_resume(leaky, ranks, setting):
    first = train(leaky.config(setting, "run.steps=1"), ranks)
    assert_is_reference(leaky, first + train(leaky.config(setting), ranks))


def test_it_predicts_each_row_alone_too(leaky, monkeypatch):
    monkeypatch.setattr("samestep.trainer.tasks.text.targets.OneClass.decide", lambda _, logits: logits.tolist())
    together, apart = (predict(leaky.config(setting)) for setting in ("batch={group: 11, size: 11}", "batch.micro=1"))
    assert together == apart


def test_a_verdict_on_rows_of_one_length_is_not_taken_for_others(leaky):
    file = tiny.write_table("even.csv", [{"text": "cat", "label": label} for label in "abc"])
    train(leaky.config(f"data={{train: {file}, eval: null}}", "run.dir=even"))
    assert_is_reference(leaky, train(leaky.config()))


def test_one_rank_may_run_out_of_memory_in_the_check():
    class Tight(Toy):
        def loss(self, model, batch):
            if torch.distributed.get_rank() == 1 and not is_planned() and not Path("struck").exists():
                Path("struck").touch()
                raise torch.OutOfMemoryError("injected")
            return super().loss(model, batch)

    assert (len(train(toy(), 2, Tight)), Path("struck").exists()) == (15, True)


def test_the_verdict_is_remembered(cases, monkeypatch):
    train(cases["answers"].config("run.dir=first"))
    monkeypatch.setattr("samestep.trainer.checks.schedule.examine", None)
    assert len(train(cases["answers"].config())) == 2


def test_it_is_not_taken_for_other_weights(cases, monkeypatch):
    case, examined = cases["answers"], mock.Mock(wraps=schedule.examine)
    train(case.config("run.dir=first"))
    monkeypatch.setattr(schedule, "examine", examined)
    train(case.config("model.name=first/model"))
    assert examined.call_count == 1


def test_parameters_that_get_no_gradient_are_named_and_no_others(cases, capsys):
    class Spare(Toy):
        def model(self):
            model = Net(0)
            model.spare, model.in_training = nn.Linear(2, 2, bias=False), nn.Parameter(torch.ones(1))
            del model.rare
            nn.init.zeros_(model.head.weight)  # so the layers before it have a gradient of 0 at first
            return model

        def loss(self, model, batch):
            loss = super().loss(model, batch | {"row": batch["row"] + 1})
            return loss * model.in_training if model.training else loss

        evaluate, metrics = samestep.Task.evaluate, samestep.Task.metrics

    train(toy("run.steps=1"), 1, Spare)
    output = capsys.readouterr().out
    assert "Training 501 of 501 parameters" in output
    assert "got no gradient from the rows that were tried: spare.weight." in output
    train(cases["plain_text"].config("model.lora.rank=2", "run.dir=lora"))
    assert "no gradient" not in capsys.readouterr().out


def test_an_export_that_would_fail_fails_before_step_1():
    class Broken(Toy):
        def export(self, model, folder):
            model.save_pretrained(folder)

    with pytest.raises(AttributeError, match="(?s)save_pretrained.*a trial of the export"):
        next(samestep.steps({"run": {"dir": "run"}}, task=Broken))
    assert not list(Path("run").glob("*.partial"))


def on_two_nodes(config, task=None):
    def work(place):
        os.chdir(f"node{place.rank}")
        return list(commands.train(config(place.rank), place, task))

    return on_ranks(2, work, per_node=1)


@pytest.mark.parametrize(
    ("stale", "said"),
    [
        ("rows", "other rows in data.train"),
        ("fewer rows", "other rows in data.train"),
        ("weights", "other weights"),
        ("tokenizer", "another model config or tokenizer"),
        ("config", "another config than rank 0, in optim.lr"),
    ],
)
def test_a_node_with_a_stale_copy_is_refused(cases, stale, said):
    case, run = cases["answers"], Path("run").absolute()
    for node in "node0", "node1":
        shutil.copytree(case.settings["model"]["name"], f"{node}/given")
        tiny.write_table(f"{node}/train.csv", case.train)
    if "rows" in stale:
        tiny.write_table("node1/train.csv", case.train[::-1] if stale == "rows" else case.train[:5])
    if stale == "weights":
        case.reference[0].save_pretrained("node1/given")
    if stale == "tokenizer":
        tiny.tokenizer("<s> $A").save_pretrained("node1/given")
    settings = "model.name=given", "data.train=train.csv", f"run.dir={run}"
    with pytest.raises(Refusal, match=f"Rank 1 on .* has {said}"):
        on_two_nodes(lambda rank: case.config(*settings, f"optim.lr={rank if stale == 'config' else 1}"))


def test_a_model_from_an_unseeded_generator_still_trains_under_ddp():
    class Unseeded(Toy):
        def model(self):
            model = Net(0)
            model.head.bias.data = torch.tensor(np.random.default_rng().random(2), dtype=torch.float32)
            return model

    assert len(train(toy(), 2, Unseeded)) == 15


def test_loss_terms_are_counted_on_the_examples_as_they_are_loaded():
    class Masking(list):
        def __getitem__(self, row):
            return (torch.rand(16) < 0.5).float()

    class Masked(samestep.Task):
        def dataset(self, split):
            return Masking(range(24))

        def model(self):
            model = nn.Linear(1, 1, bias=False)
            nn.init.ones_(model.weight)
            return model

        def size(self, example):
            return samestep.Size(16, int(example.sum()))

        def loss(self, model, batch):
            return model(batch[..., None]).sum()  # the weight, for each masked position

    reports = train(toy("optim={name: sgd, lr: 0.125, clip: null, schedule: constant}", "run.epochs=2"), 2, Masked)
    assert [report.loss for report in reports] == pytest.approx([1, 0.875, 0.75, 0.625])
    assert [report.grad_norm for report in reports] == pytest.approx([1] * 4)
    assert lines("run/metrics.jsonl")[-1]["eval/loss"] == pytest.approx(0.5)


def test_the_callers_random_streams_go_on_as_if_nothing_had_run():
    def draw():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def draws(between):
        random.seed(5), np.random.seed(5), torch.manual_seed(5)
        return [draw() for _ in between()]

    def calls():
        settings = {"run": {"steps": 2}, "wandb": {"mode": "disabled"}}
        yield from samestep.steps(settings, task=Toy)
        for function in samestep.train, samestep.evaluate, samestep.predict:
            yield function(settings, task=Toy)

    assert draws(calls) == draws(lambda: range(5))
