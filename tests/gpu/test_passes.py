"""What reaches the device in a pass, and what the host waits for."""

import os
import re
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

import samestep
from samestep.trainer.run import commands
from support.cases import assert_is_reference
from support.gpu import waits_of_three_steps
from support.ranks import first_then_long, train
from support.toy import Net, Toy, distance, toy

ON_GPU = "device=cuda", "precision=fp32"
SGD = "optim={name: sgd, lr: 0.2}"
OURS = re.compile(r"/samestep/(configs|data|launch|trainer)/")


@pytest.mark.parametrize(
    ("name", "setting"),
    first_then_long(
        [
            ("classification", "precision=bf16"),
            ("answers", "precision=fp16"),
            ("plain_text", "model.lora.rank=2"),
            ("t5", "memory.recompute=true"),
            ("ctc_group_norm", "model.train_only=[lm_head]"),
            ("image_lm", "optim.name=sgd"),
            ("audio_visual", "precision=fp32"),
        ]
    ),
)
def test_samestep_waits_for_the_device_once_a_step(stand_ins, cases, name, setting):
    case = cases[name]
    settings = (
        "optim={name: adamw, lr: 1e-4, clip: 1}",
        "run.steps=5",
        "data.eval=null",
        f"batch.micro={4 * case.group}",
    )
    (waits,) = stand_ins.run(1, waits_of_three_steps, case.config("device=cuda", *settings, setting))
    ours = Counter({place: count for place, count in waits.items() if OURS.search(place)})
    assert ours.total() == 3, ours


@pytest.mark.long
def test_offload_waits_once_a_micro_batch_and_not_for_each_parameter(stand_ins, cases):
    settings = "memory.offload=true", "run.steps=6", "data.eval=null", "batch={size: 7, micro: 1}"
    (waits,) = stand_ins.run(1, waits_of_three_steps, cases["classification"].config(*ON_GPU, *settings))
    assert sum(count for place, count in waits.items() if "/fsdp/" in place) == 3 * 7, waits


class Block(nn.Sequential):
    def forward(self, *, hidden):
        return super().forward(hidden)


class ByKeyword(Toy):
    def model(self):
        return nn.ModuleList([nn.Linear(7, 13), Block(nn.Linear(13, 13), nn.Dropout(), nn.Linear(13, 2))])

    def loss(self, model, batch):
        return model[1](hidden=model[0](batch["x"])).square().sum()

    evaluate, metrics = samestep.Task.evaluate, samestep.Task.metrics


@pytest.mark.parametrize("precision", first_then_long(["fp32", "bf16"]))
def test_recomputation_repeats_the_dropout_of_a_block_that_is_called_by_keyword(gpus, precision):
    def norms(recompute):
        settings = f"precision={precision}", f"memory.recompute={recompute}", f"run.dir=run-{recompute}", "run.steps=2"
        return [report.grad_norm for report in gpus.train(toy("device=cuda", *settings), 1, ByKeyword)]

    assert norms("true") == pytest.approx(norms("false"), rel=1e-6)


class Returning:
    def __init__(self, fields):
        self.fields = fields

    def to(self, device):
        return Returning({name: tensor.to(device) for name, tensor in self.fields.items()})


class InPlace(Returning):
    def to(self, device):
        self.fields = super().to(device).fields


class OwnBatches(Toy):
    def collate(self, examples):
        batch = super().collate(examples)
        packed = nn.utils.rnn.pack_sequence(list(batch["x"][:, None]))  # its batch sizes must stay on the host
        return packed, Returning({"y": batch["y"]}), [InPlace({"row": batch["row"]})], transformers.BatchEncoding(batch)

    def loss(self, model, batch):
        packed, returning, (in_place,), encoding = batch
        assert packed.batch_sizes.is_cpu
        return super().loss(model, {"x": (packed.data + encoding.x) / 2} | returning.fields | in_place.fields)

    evaluate, metrics = samestep.Task.evaluate, samestep.Task.metrics


def test_batch_objects_with_a_to_method_are_moved(gpus):
    gpus.train(toy(*ON_GPU, SGD), 1, OwnBatches)
    train(toy(SGD, "run.dir=plain"), 1, Toy)
    assert distance("run", "plain") < 1e-5


def train_and_note_downloads(config, task, place):
    """transformers has no kernels for the stand-in, so the call that would fetch them is recorded instead."""
    from transformers import modeling_utils

    def kernelize(model, *_, **__):
        calls.append(model.training)
        model._use_kernels = True

    calls, modeling_utils.kernelize = [], kernelize
    if task:
        task.early = transformers.AutoModelForCausalLM.from_pretrained(config.model.name)
        calls.clear()
    return list(commands.train(config, place, task)), calls, os.environ.get("USE_HUB_KERNELS")


class LoadedEarlier(Toy):
    def model(self):
        model = Net(0)
        model.unused = self.early
        return model


class LoadedByTheTask(Toy):
    def model(self):
        model = Net(0)
        model.unused = transformers.AutoModelForCausalLM.from_pretrained(self.config.model.name)
        return model


needs_kernels = pytest.mark.skipif(not transformers.utils.is_kernels_available(), reason="needs the kernels package")


@needs_kernels
@pytest.mark.parametrize("env", first_then_long([{}, {"USE_HUB_KERNELS": "YES"}]))
def test_no_layer_of_a_built_in_task_is_replaced_by_a_kernel_from_the_hub(gpus, cases, env):
    case = cases["plain_text"]
    ((reports, calls, switch),) = gpus.run(1, train_and_note_downloads, case.config(*ON_GPU), None, **env)
    assert (calls, switch) == ([], env.get("USE_HUB_KERNELS"))
    assert_is_reference(case, reports)


@needs_kernels
@pytest.mark.parametrize("task", [LoadedEarlier, LoadedByTheTask])
def test_nor_is_one_of_a_users_task(gpus, cases, task):
    config = toy(*ON_GPU, "run.steps=1", f"model.name={cases['plain_text'].settings['model']['name']}")
    assert gpus.run(1, train_and_note_downloads, config, task)[0][1] == []


class NotesItsMode(Net):
    def train(self, mode=True):
        self.mode = mode
        return super().train(mode)

    def forward(self, x, rows):
        with Path("modes").open("a") as file:
            file.write(f"{self.training == self.mode}\n")
        return super().forward(x, rows)


class WithModes(Toy):
    def model(self):
        return NotesItsMode(0)


def test_after_an_evaluation_the_model_is_told_that_it_trains_again():
    """Kernels from the hub, where the user has asked for them, have a mode of their own."""
    train(toy("run.steps=2", "eval.every=1"), 1, WithModes)
    assert set(Path("modes").read_text().split()) == {"True"}


def selected_card(config, place):
    from standin import card

    list(commands.train(config, place, Toy))
    return card.selected


def test_each_rank_selects_its_own_card(stand_ins):
    assert stand_ins.run(3, selected_card, toy("device=cuda", "run.steps=1")) == [0, 1, 2]


def misuse(place):
    on_card, errors = torch.ones(2, device="gpu"), []
    for attempt in (
        lambda: on_card + torch.ones(2),
        on_card.numpy,
        lambda: torch.ones(2, device="gpu:1"),
        lambda: torch.empty(2**20, device="gpu"),
    ):
        with pytest.raises((RuntimeError, TypeError)) as caught:
            attempt()
        errors.append(str(caught.value))
    return errors


def test_the_stand_in_is_strict(stand_ins):
    (errors,) = stand_ins.run(1, misuse, STANDIN_BYTES="1000")
    expected = "same device", "numpy", "selected card 0", "out of memory"
    assert all(words in error for words, error in zip(expected, errors, strict=True)), errors
