"""The optimizer's settings, the moving average and batch norm, each against plain PyTorch."""

import math
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DistributedSampler

from samestep.configs import Refusal
from samestep.configs.schema import Optim
from samestep.trainer.run.optim import learning_rate
from support.ranks import evaluate, first_then_long, lines, stop_at, train
from support.scripts import assert_exported
from support.toy import Net, Toy, toy


def initial(kind=Toy):
    """The run's own first weights: an export after a step at rate 0."""
    train(toy("optim={name: sgd, lr: 0}", "run={dir: start, steps: 1}", "model.batch_norm=frozen"), 1, kind)
    model = kind(toy()).model()
    model.load_state_dict(load_file("start/model/model.safetensors"))
    return model


def plain_steps(model, optimizer, kind=Toy):
    """Toy's 15 steps. It yields after each."""
    task = kind(toy())
    rows = task.dataset("train")
    sampler = DistributedSampler(rows, num_replicas=1, rank=0)
    for epoch in range(3):
        sampler.set_epoch(epoch)
        for batch in torch.utils.data.DataLoader(rows, 12, sampler=sampler):
            model.zero_grad()
            (Toy.loss(task, model, batch) / len(batch["y"])).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            yield


def eval_loss(model):
    task = Toy(toy())
    return task.loss(model, task.collate(task.dataset("eval"))).item() / 11


def test_the_schedules_fall_as_torchs_and_transformers_do():
    def theirs(make):
        scheduler = make(optimizer := torch.optim.SGD([nn.Parameter(torch.ones(1))], 0.5))
        return [(optimizer.param_groups[0]["lr"], optimizer.step(), scheduler.step())[0] for _ in range(10)]

    def ours(**settings):
        return pytest.approx([learning_rate(Optim(lr=0.5, min_lr=0.1, **settings), step, 10) for step in range(1, 11)])

    assert ours(schedule="cosine") == theirs(lambda each: torch.optim.lr_scheduler.CosineAnnealingLR(each, 10, 0.1))
    assert ours() == theirs(lambda each: torch.optim.lr_scheduler.LinearLR(each, 1, 0.2, 10))
    wsd = {
        "num_warmup_steps": 0,
        "num_decay_steps": 4,
        "num_stable_steps": 6,
        "decay_type": "linear",
        "min_lr_ratio": 0.2,
    }
    for decay in 4, 0.4:
        assert ours(schedule="wsd", decay=decay) == theirs(lambda each: transformers.get_wsd_schedule(each, **wsd))


@pytest.mark.parametrize(
    ("settings", "kind", "arguments"),
    [
        ("betas: [0.8, 0.95], eps: 1e-4", torch.optim.AdamW, {"betas": (0.8, 0.95), "eps": 1e-4}),
        ("name: sgd, momentum: 0.9", torch.optim.SGD, {"momentum": 0.9}),
    ],
)
def test_betas_eps_momentum_and_factors_by_pattern_across_a_resume(settings, kind, arguments):
    factors = "lr_factors: {head.bias: 0, head: 3, 'blocks.?.0': 0.5}"
    config = toy(f"optim={{{settings}, {factors}, schedule: constant, weight_decay: 0.1}}")
    stop_at(4, config)
    train(config, 2, Toy)
    model = initial()

    def group(name, parameter):
        factor = {"head.bias": 0, "head.weight": 3}.get(name, 0.5 if name.startswith("blocks") else 1)
        return {"params": [parameter], "lr": 0.01 * factor, "weight_decay": 0.1 if parameter.ndim > 1 else 0}

    list(plain_steps(model, kind([group(*pair) for pair in model.named_parameters()], **arguments)))
    assert_exported("run", model)


@pytest.mark.long
@pytest.mark.parametrize(("first", "second"), first_then_long([("none", "full"), ("optimizer", "none")]))
def test_the_moving_average_is_scored_resumed_and_exported(first, second):
    settings = "optim={name: sgd, lr: 0.2, schedule: constant, ema: 0.8}", "eval.at_start=true"
    stop_at(7, toy(*settings, f"memory.shard={first}"), 2)
    stopped = evaluate(toy(*settings), 1, Toy)["loss"]
    train(toy(*settings, f"memory.shard={second}"), 3, Toy)
    model = initial()
    average, expected = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.8)), [eval_loss(model)]
    for _ in plain_steps(model, torch.optim.SGD(model.parameters(), 0.2)):
        average.update_parameters(model)
        expected.append(eval_loss(average))
    scored = {record["step"]: record["eval/loss"] for record in lines("run/metrics.jsonl") if "eval/loss" in record}
    assert scored == pytest.approx({step: expected[step] for step in (0, 5, 7, 10, 15)}, rel=1e-5)
    assert stopped == pytest.approx(expected[7], rel=1e-5)
    assert_exported("run", average.module)


class Opinionated(Toy):
    """It has its own optimizer, clamps a weight, and anneals a value that it keeps."""

    heat = 1.0

    def create_optimizer(self, model):
        groups = [
            {"params": [*model.first.parameters(), *model.blocks.parameters()]},
            {"params": model.head.parameters(), "lr": 0.03},
        ]
        return torch.optim.NAdam(groups, 0.01, eps=1e-4)

    def after_step(self, model, step):
        with torch.no_grad():
            model.head.weight.clamp_(-0.3, 0.3)
        self.heat *= 0.9

    def loss(self, model, batch):
        return {"loss": super().loss(model, batch), "heat": self.heat * len(batch["y"])}

    def state_dict(self):
        return {"heat": self.heat}

    def load_state_dict(self, state):
        self.heat = state["heat"]

    def export(self, model, folder):
        super().export(model, folder)
        (folder / "heat").write_text(str(self.heat))


def test_a_tasks_own_optimizer_hook_sums_and_state_across_a_resume():
    stop_at(7, toy("optim.schedule=cosine"), 1, Opinionated)
    train(toy("optim.schedule=cosine", "memory.shard=full"), 2, Opinionated)
    model, task = initial(), Opinionated(toy())
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer := task.create_optimizer(model), 15)
    for _ in plain_steps(model, optimizer):
        scheduler.step()
        task.after_step(model, 0)
    assert_exported("run", model)
    heats = [record["train/heat"] for record in lines("run/metrics.jsonl") if "train/heat" in record]
    assert heats == pytest.approx([0.9**step for step in range(15)])
    assert float(Path("run/model/heat").read_text()) == pytest.approx(0.9**15)
    assert evaluate(toy(), 1, Opinionated)["heat"] == pytest.approx(0.9**15)


class Normed(Toy):
    def model(self):
        model = Net(0)
        model.blocks[0].append(norm := nn.BatchNorm1d(13))
        norm.running_mean += 0.3
        return model


def test_frozen_batch_norm_keeps_the_promise_and_the_other_choice_says_that_it_does_not(capsys):
    train(toy("optim={name: sgd, lr: 0.2, schedule: constant}", "model.batch_norm=frozen", "batch.micro=2"), 2, Normed)
    model = initial(Normed).eval()
    list(plain_steps(model, torch.optim.SGD(model.parameters(), 0.2)))
    assert_exported("run", model)
    assert "atch norm" not in Path("run/logs/rank-0.log").read_text()

    class Even(Normed):
        size = staticmethod(lambda example: (1, 1, 0))

    capsys.readouterr()
    train(toy("model.batch_norm=micro_batch", "run={dir: other, steps: 2}"), 1, Even)
    output = capsys.readouterr().out
    assert ("Batch norm takes its statistics from each micro-batch" in output, "Warning" in output) == (True, False)
    assert not math.isclose(load_file("other/model/model.safetensors")["blocks.0.3.running_mean"][0], 0.3, rel_tol=1e-3)


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("optim.betas=[0.9]", "two numbers"),
        ("optim.momentum=0.9", "unless optim.name=sgd"),
        ("optim.decay=5", "unless optim.schedule=wsd"),
        ("optim.min_lr=1", "above the peak"),
        ("optim.lr_factors={haed: 2}", "no parameter matches 'haed'. Did you mean head"),
    ],
)
def test_a_setting_that_would_do_nothing_is_refused(override, said):
    with pytest.raises(Refusal, match=said):
        train(toy(override), 1, Toy)
