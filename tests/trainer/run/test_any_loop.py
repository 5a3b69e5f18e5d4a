"""Loops of many kinds, each against plain PyTorch: on several ranks, sharded, and stopped and resumed."""

import json
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, load_model
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset, WeightedRandomSampler

import samestep
from support import tiny
from support.ranks import first_then_long, lines, run_main
from support.scripts import assert_exported, under_torchrun

POINTS = torch.randn(24, 4, generator=torch.Generator().manual_seed(0))
ROWS = TensorDataset(POINTS, (POINTS[:, 0] > 0).long())
STEPS, PAUSE = 12, 7  # three epochs


@pytest.fixture(autouse=True)
def _own_excepthook(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", lambda *_: None)


def layers(outputs):
    return nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.Tanh()), nn.Linear(8, outputs))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum")


class PlainStep:
    """What `samestep.Loop` gives for a step, in plain PyTorch."""

    def __init__(self, model, number, batch):
        self.model, self.number, self.batch = model, number, batch

    def backward(self, loss):
        self.model.zero_grad()
        sums = sums if isinstance(sums := loss(self.model, self.batch), dict) else {"loss": sums}
        (sums["loss"] / sums.get("terms", len(self.batch[0]))).backward()


class Script:
    ema = None

    def __init__(self):
        torch.manual_seed(0)
        self.model = self.build()

    def build(self):
        return layers(2)

    def sampler(self):
        return None

    def optimizers(self):
        return [torch.optim.SGD(self.model.parameters(), 0.2, momentum=0.9, weight_decay=0.01)]

    def body(self, step, optimizer):
        step.backward(cross_entropy)
        optimizer.step()

    def plain(self):
        optimizers, loader = self.optimizers(), DataLoader(ROWS, 6, sampler=self.sampler())
        average = AveragedModel(self.model, multi_avg_fn=get_ema_multi_avg_fn(self.ema or 0))
        batches = (batch for _ in range(STEPS) for batch in loader)
        for number, batch in zip(range(1, STEPS + 1), batches, strict=False):
            self.body(PlainStep(self.model, number, batch), *optimizers)
            average.update_parameters(self.model)
        return average.module

    def run(self, pause=None):
        given = {"shuffle": False, "sampler": self.sampler(), "settings": {"optim.ema": self.ema}}
        loop = samestep.Loop(self.model, ROWS, 6, steps=STEPS, dir=type(self).__name__, **given)
        optimizers = self.optimizers()
        loop.keep(**{f"optimizer{at}": each for at, each in enumerate(optimizers)})
        for step in loop:
            self.body(step, *optimizers)
            if step.number == pause:
                loop.stop()
        return loop.evaluate(ROWS, self.score)

    score = staticmethod(cross_entropy)


class Adversarial(Script):
    """The critic takes two updates, and is frozen for the generator's."""

    def build(self):
        return nn.ModuleDict({"generator": layers(4), "critic": layers(1)})

    def optimizers(self):
        return [torch.optim.SGD(self.model[name].parameters(), 0.1, momentum=0.5) for name in ("critic", "generator")]

    def body(self, step, of_critic, of_generator):
        def critic_loss(model, batch):
            fake = model.generator(batch[0].sin()).detach()
            return (F.softplus(-model.critic(batch[0])) + F.softplus(model.critic(fake))).sum()

        for _ in range(2):
            step.backward(critic_loss)
            of_critic.step()
        self.model.critic.requires_grad_(False)
        step.backward(self.score)
        of_generator.step()
        self.model.critic.requires_grad_(True)

    def score(self, model, batch):
        return F.softplus(-model.critic(model.generator(batch[0].sin()))).sum()


class Unfreezing(Script):
    """Its changes come in single steps, so a resume has to know of them. It has a moving average too."""

    ema = 0.8

    def build(self):
        model = layers(2)
        model[0].requires_grad_(False)
        return model

    def optimizers(self):
        return [torch.optim.SGD(self.model[1].parameters(), 0.2, momentum=0.9, weight_decay=0.01)]

    def body(self, step, optimizer):
        if step.number == 3:
            optimizer.add_param_group({"params": self.model[0].requires_grad_(True).parameters(), "lr": 0.05})
        if step.number in (6, 10):
            self.model[1].requires_grad_(step.number == 10)
        super().body(step, optimizer)


class FrozenLate(Script):
    """It freezes after making its Loop, and unfreezes before the pause."""

    def optimizers(self):
        self.model[0].requires_grad_(False)
        return super().optimizers()

    def body(self, step, optimizer):
        if step.number == 3:
            self.model.requires_grad_(True)
        super().body(step, optimizer)


class Sampled(Script):
    def sampler(self):
        return WeightedRandomSampler(POINTS[:, 1].abs(), 20, generator=torch.Generator().manual_seed(1))


class Counting(Script):
    """Which rows count depends on the model."""

    def body(self, step, optimizer):
        step.backward(self.score)
        optimizer.step()

    def score(self, model, batch):
        each = F.cross_entropy(logits := model(batch[0]), batch[1], reduction="none")
        is_hard = (logits[:, 0].abs() < 0.4) | (batch[0][:, 2] > 0)
        return {"loss": (each * is_hard).sum(), "terms": is_hard.sum()}


SCRIPTS = [Adversarial, Unfreezing, FrozenLate, Sampled, Counting]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        pytest.param((2, "none"), (3, "full"), marks=pytest.mark.long),
        pytest.param((3, "full"), (2, "none"), marks=pytest.mark.long),
        pytest.param((1, "none"), (2, "optimizer"), marks=pytest.mark.long),
        pytest.param((2, "optimizer"), (1, "none"), marks=pytest.mark.exhaustive),
        pytest.param((3, "none"), (3, "none"), marks=pytest.mark.exhaustive),
    ],
)
def test_each_ends_as_in_plain_pytorch_although_it_resumes_on_other_ranks(first, second):
    for (ranks, shard), pause in (first, PAUSE), (second, None):
        run = lambda pause=pause: [kind().run(pause) for kind in SCRIPTS]  # noqa: E731
        scores, *_ = under_torchrun(ranks, run, f"memory.shard={shard}", "batch.micro=2")
    for kind, score in zip(SCRIPTS, scores, strict=True):
        assert_exported(kind.__name__, model := (script := kind()).plain())
        sums = sums if isinstance(sums := script.score(model, ROWS[:]), dict) else {"loss": sums, "terms": len(ROWS)}
        score = score["loss"] if isinstance(score, dict) else score
        assert score == pytest.approx((sums["loss"] / sums["terms"]).item(), rel=1e-5)
    assert {"train/loss", "train/loss_2", "train/loss_3"} < set().union(*lines("Adversarial/metrics.jsonl"))


def started(model=None, rows=ROWS, **more):
    settings = {"wandb.mode": "disabled"} | more.pop("settings", {})
    loop = samestep.Loop(model := model or layers(2), rows, 6, dir="run", settings=settings, **{"steps": 2} | more)
    return loop, torch.optim.SGD(model.parameters(), 0.1)


def test_each_call_draws_other_numbers_for_the_same_rows():
    loop, optimizer = started(steps=1)
    for step in loop:
        noise = []
        for _ in range(2):
            noise.append(
                step.backward(lambda m, b: {"loss": cross_entropy(m, b), "noise": torch.rand(len(b[0])).sum()})
            )
            optimizer.step()
    assert abs(noise[0]["noise"] - noise[1]["noise"]) > 1e-3


def test_a_second_loss_is_checked_too_and_a_half_taken_step_is_not_saved():
    def scored(reduce, model, batch):
        return reduce(model(batch[0]))

    loop, optimizer = started(steps=6)
    with pytest.raises(samestep.Refusal, match="a mean, but has to be a sum"):
        for step in loop:
            step.backward(partial(scored, torch.sum))
            optimizer.step()
            if step.number == 5:
                step.backward(partial(scored, torch.mean))
    assert not list(Path("run").glob("checkpoints/*"))


def test_a_loss_of_only_some_steps_is_logged_as_its_own_mean():
    (loop, optimizer), means = started(steps=4, settings={"log.every": 4}), []
    for step in loop:
        for _ in range(2 - step.number % 2):
            means.append(step.backward(cross_entropy))
            optimizer.step()
    assert lines("run/metrics.jsonl")[-1]["train/loss_2"] == pytest.approx((means[2] + means[5]) / 2)


def test_the_average_that_is_exported_as_the_best_is_the_one_that_was_scored():
    loop, optimizer = started(steps=4, settings={"optim.ema": 0.5, "eval.best": "loss"})
    scores = []
    for step in loop:
        step.backward(cross_entropy)
        optimizer.step()
        scores.append(loop.evaluate(ROWS, cross_entropy))
    load_model(model := layers(2), "run/model/model.safetensors")
    assert cross_entropy(model, ROWS[:]).item() / len(ROWS) == pytest.approx(min(scores), rel=1e-6)


def test_a_save_at_the_top_of_a_step_leaves_out_the_group_that_this_step_has_added():
    def script(last):
        script, given = Unfreezing(), {"eval.best": "loss", "wandb.mode": "disabled"}
        loop = samestep.Loop(script.model, ROWS, 6, steps=4, dir="run", shuffle=False, settings=given)
        loop.keep(optimizer=(optimizer := script.optimizers()[0]))
        for step in loop:
            if step.number == 3:
                optimizer.add_param_group({"params": script.model[0].requires_grad_(True).parameters()})
                loop.evaluate(ROWS, cross_entropy)
            if step.number == last:
                break
            Script.body(script, step, optimizer)
        return len(optimizer.param_groups), step.number

    assert [script(3), script(None)] == [(2, 3), (2, 4)]


def test_a_reentrant_checkpoint_may_come_to_train_in_mid_run():
    class Recomputed(nn.Sequential):
        def forward(self, points):
            return self[2](checkpoint(self[1], self[0](points), use_reentrant=True))

    class Late(FrozenLate):
        optimizers = Script.optimizers

        def build(self):
            model = Recomputed(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 2)).requires_grad_(False)
            model[2].requires_grad_(True)
            return model

    under_torchrun(2, lambda: Late().run(), "batch.micro=2")
    assert_exported("Late", Late().plain())


def test_a_sampler_without_a_generator_follows_the_seed_and_repeats_are_augmented_apart():
    class Noisy(TensorDataset):
        def __getitem__(self, row):
            return torch.rand(4), row

    def drawn():
        seen, sampler = {}, WeightedRandomSampler([1, 1, 0, 0], 12)

        def noted(model, batch):
            seen.update(dict(zip(batch[0][:, 0].tolist(), batch[1].tolist(), strict=True)))
            return model(batch[0]).sum()

        for step in samestep.Loop(layers(2), Noisy(POINTS[:4]), 6, epochs=2, sampler=sampler):
            step.backward(noted)
            if step.number == 1:  # and the checks
                seen.clear()
        return seen

    (alone,) = under_torchrun(1, drawn, "run.dir=alone")
    first, second = under_torchrun(2, drawn, "run.dir=both")
    assert (len(alone), set(alone.values())) == (18, {0, 1})
    assert first | second == alone


@pytest.mark.parametrize(
    ("sampler", "said"),
    [
        (DistributedSampler(ROWS, num_replicas=2, rank=0), "num_replicas=1"),
        (torch.utils.data.BatchSampler(range(24), 6, False), "single rows"),
        ([0, 24], "from 0 to 23"),
        (iter([0]), "__len__"),
    ],
)
def test_a_sampler_that_cannot_work_is_refused(sampler, said):
    with pytest.raises(samestep.Refusal, match=said):
        started(sampler=sampler)


def test_a_sampler_may_not_change_within_a_run_or_for_its_resume():
    sampler = WeightedRandomSampler(torch.ones(24), 24)
    for step in started(sampler=sampler)[0]:
        step.backward(cross_entropy)
    with pytest.raises(samestep.Refusal, match=r"changed the sampler \(weights\)"):
        for step in started(sampler=sampler, steps=3)[0]:
            sampler.weights[0] = 50
            step.backward(cross_entropy)
    with pytest.raises(samestep.Refusal, match="data.train: other content"):
        started(sampler=sampler, steps=3)


def test_a_loop_that_patience_has_ended_stays_so():
    def script():
        loop, optimizer = started(steps=9, settings={"eval.best": "other/loss", "eval.patience": 2})
        taken = []
        for step in loop:
            step.backward(cross_entropy)
            optimizer.step()
            loop.evaluate(ROWS, lambda model, batch: -cross_entropy(model, batch), name="other")
            taken.append(step.number)
        return taken

    assert [script(), script()] == [[1, 2, 3], []]


@pytest.mark.parametrize(("adapted", "ranks"), first_then_long([(True, 1), (False, 2), (False, 1), (True, 2)]))
def test_a_transformers_or_peft_model_is_exported_as_its_usual_folder(adapted, ranks):
    kind, folder = transformers.AutoModelForCausalLM, tiny.gpt2("gpt2")
    ids = torch.randint(260, (12, 5), generator=torch.Generator().manual_seed(0))

    def build():
        torch.manual_seed(0)
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", fan_in_fan_out=True, modules_to_save=["ln_f"])
        return peft.get_peft_model(kind.from_pretrained(folder), lora) if adapted else kind.from_pretrained(folder)

    def loss(model, batch):
        return model(input_ids=batch, labels=batch).loss * len(batch)

    def script():
        loop, optimizer = started(build(), ids, shuffle=False)
        for step in loop:
            step.backward(loss)
            optimizer.step()

    under_torchrun(ranks, script, "memory.shard=full")
    optimizer = torch.optim.SGD((expected := build()).parameters(), 0.1)
    for batch in ids.split(6):
        (loss(expected, batch) / 6).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert run_main("export", "run", "--to", "again") == 0
    load_model(built := build(), "run/model/model.safetensors")
    loaded = [
        (peft.AutoPeftModelForCausalLM if adapted else kind).from_pretrained(each) for each in ("run/model", "again")
    ]
    for model in built, *loaded, kind.from_pretrained("run/model"):
        torch.testing.assert_close(model(ids).logits, expected(ids).logits, rtol=0, atol=1e-5)
    assert not torch.allclose(build()(ids).logits, expected(ids).logits, atol=1e-4)
    assert run_main("export", "run", "--to", "half", "model.export_dtype=bf16") == 0
    if not adapted:
        assert json.loads(Path("half/config.json").read_text())["dtype"] == "bfloat16"
    assert {tensor.dtype for file in Path("half").glob("*.safetensors") for tensor in load_file(file).values()} == {
        torch.bfloat16
    }


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (peft.PromptTuningConfig, {}),
        (peft.PrefixTuningConfig, {"prefix_projection": True, "encoder_hidden_size": 8}),
        (peft.PromptEncoderConfig, {"encoder_hidden_size": 8}),
    ],
)
def test_a_learnt_prompt_is_exported_as_peft_saves_it(kind, options):
    auto, folder = transformers.AutoModelForCausalLM, tiny.gpt2("gpt2")
    ids = torch.randint(260, (12, 5), generator=torch.Generator().manual_seed(0))
    config = kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)
    model = peft.get_peft_model(auto.from_pretrained(folder), config)
    model.add_adapter("idle", kind(task_type="CAUSAL_LM", num_virtual_tokens=3, **options))
    loop, optimizer = started(model, ids)
    for step in loop:
        step.backward(lambda model, batch: model(input_ids=batch, labels=batch).loss * len(batch))
        optimizer.step()
    loaded = peft.PeftModel.from_pretrained(auto.from_pretrained(folder), "run/model")
    torch.testing.assert_close(loaded(input_ids=ids).logits, model.eval()(input_ids=ids).logits, rtol=0, atol=1e-5)
