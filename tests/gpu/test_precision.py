"""Choosing a precision, the loss scale of fp16, and the chunked loss under autocast."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.configs.errors import Refusal
from samestep.trainer.models.token_loss import token_loss, token_targets
from samestep.trainer.run import commands
from samestep.trainer.step import devices
from samestep.trainer.step.passes import running, under_way
from samestep.trainer.step.precision import autocast
from support import gpu
from support.ranks import first_then_long, lines, train
from support.toy import Speaker, Toy, distance, toy

SGD = "optim={name: sgd, lr: 0.2, clip: null}"


@pytest.mark.parametrize(("old_cards", "precision"), first_then_long([("", "bf16"), ("0", "fp16"), ("1", "fp16")]))
def test_all_ranks_take_the_precision_that_every_card_has(stand_ins, cases, old_cards, precision):
    case = cases["answers"]
    stand_ins.train(case.config("device=auto"), 2, STANDIN_OLD=old_cards)
    assert lines("run/starts.jsonl")[0]["hardware"] == f"2 cuda ranks, {precision}"
    assert case.error() < 0.05


def test_a_family_that_overflows_in_fp16_takes_fp32_on_an_old_card(stand_ins, cases):
    stand_ins.train(cases["t5"].config("device=auto", "data.eval=null"), 1, STANDIN_OLD="0")
    assert lines("run/starts.jsonl")[0]["hardware"] == "1 cuda rank, fp32"
    assert cases["t5"].error() < 1e-5


def train_without_a_gpu_on_rank_1(config, place):
    os.environ["STANDIN_COUNT"] = "0" if place.rank else "2"
    gpu.train(config, Toy, place)


def test_a_rank_without_a_gpu_among_ranks_with_one_is_named(stand_ins):
    with pytest.raises(Refusal, match="Rank 1 on .* sees no GPU, but rank 0 does"):
        stand_ins.run(2, train_without_a_gpu_on_rank_1, toy("device=auto"))


@pytest.mark.parametrize(("count", "device", "said"), [("0", "cuda", "sees no GPU"), ("1", "auto", "has 1")])
def test_gpus_that_are_not_there_are_refused(stand_ins, count, device, said):
    with pytest.raises(Refusal, match=said):
        stand_ins.train(toy(f"device={device}"), 2, Toy, STANDIN_COUNT=count)


def kernel_switches():
    backends = torch.backends
    return backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32, backends.cuda.cudnn_sdp_enabled()


def switches_around_a_run(config, place):
    before = kernel_switches()
    during = {
        (*kernel_switches(), os.environ.get("PYTORCH_CUDA_ALLOC_CONF")) for _ in commands.train(config, place, Toy)
    }
    return before, during, kernel_switches()


@pytest.mark.parametrize(
    ("precision", "env", "expected"),
    [
        ("fp32", {}, (False, False, False, "expandable_segments:True")),
        ("tf32", {"PYTORCH_ALLOC_CONF": "max_split_size_mb:512"}, (True, True, False, None)),
    ],
)
def test_tf32_is_asked_for_by_name_and_cudnn_attention_is_off_for_the_run_alone(gpus, precision, env, expected):
    config = toy("device=cuda", f"precision={precision}", "run.steps=1")
    ((before, during, after),) = gpus.run(1, switches_around_a_run, config, **env)
    assert (during, after) == ({expected}, before)


class Steep(Toy):
    """Its gradients overflow fp16 at the first loss scale."""

    def model(self):
        model = super().model()
        model.blocks[0].append(nn.BatchNorm1d(13, affine=False))
        return model

    def size(self, example):
        return super().size({"row": 0})

    def loss(self, model, batch):
        return super().loss(model, batch) * 200


def test_an_fp16_overflow_takes_the_same_step_again(gpus):
    settings = "optim={name: sgd, lr: 0.001, clip: null}", "run.steps=4"
    reports = gpus.train(toy(*settings, "device=cuda", "precision=fp16"), 1, Steep)
    assert not any(report.skipped for report in reports)
    assert lines("run/metrics.jsonl")[0]["train/loss_scale"] < 2**15

    task, rows = Steep(toy()), Steep(toy()).dataset("train")
    model = train_plainly(task, [[rows[row] for row in report.rows] for report in reports], lr=0.001)
    torch.testing.assert_close(load_file("run/model/model.safetensors"), dict(model.state_dict()), rtol=0, atol=2e-3)


def train_plainly(task, batches, lr):
    from samestep.trainer.tasks.model import create_model

    model = create_model(task)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, len(batches))
    for batch in batches:
        optimizer.zero_grad()
        (task.loss(model, task.collate(batch)) / len(batch)).backward()
        optimizer.step()
        schedule.step()
    return model


@pytest.mark.long
def test_ctc_in_fp16_trains_on_every_row(gpus, cases):
    case = cases["ctc_group_norm"]
    reports = gpus.train(case.config("device=cuda", "precision=fp16", "batch.size=2"), min(gpus.count, 2))
    assert lines("run/metrics.jsonl")[-2]["train/loss_scale"] < 2**16
    assert [report.skipped for report in reports] == [False] * 7


class BrokenGradient(Toy):
    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if loss.requires_grad and 17 in batch["row"]:
            loss.register_hook(lambda gradient: gradient * math.nan)
        return loss


def test_a_gradient_that_no_scale_mends_is_skipped_and_leaves_the_scale_alone(gpus):
    reports = gpus.train(toy(SGD, "device=cuda", "precision=fp16", "run.epochs=1"), 1, BrokenGradient)
    assert [report.skipped for report in reports] == [17 in report.rows for report in reports]
    assert lines("run/metrics.jsonl")[-2]["train/loss_scale"] >= 2**14
    train(toy(SGD, "run.epochs=1", "run.dir=fp32"), 1, BrokenGradient)
    assert distance("run", "fp32") < 0.01


class CastsOf(TorchDispatchMode):
    def __init__(self, weight):
        super().__init__()
        self.shape, self.count = weight.shape, 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.count += operator is torch.ops.aten._to_copy.default and arguments[0].shape == self.shape
        return operator(*arguments, **options or {})


def count_casts(place):
    device = devices.gpu(0)
    model, ids = Speaker().to(device), torch.randint(3000, (4, 200), device=device)
    with CastsOf(model.head.weight) as casts, autocast(device, "bf16"):
        token_loss(model, {"ids": ids}, token_targets(ids))
    return casts.count


def test_the_chunked_loss_does_not_cast_the_vocabulary_for_each_chunk(gpus):
    assert gpus.run(1, count_casts) == [2]  # for the model's own projection of one position, and for 50 chunks


def errors_of_small_gradients(place):
    """Of the head's rows that are never a target. In fp16, their probabilities of about 1e-8 round to zero."""
    torch.manual_seed(0)
    device, factor = devices.gpu(0), 2**16 / 800
    model, ids = Speaker(tied=False).to(device), torch.randint(10, (4, 200), device=device)
    model.head.bias.data[10:] = -16

    def gradient(loss):
        return torch.autograd.grad(loss * factor, model.head.weight)[0][10:]

    exact = gradient(F.cross_entropy(model(ids).logits.flatten(0, 1), ids.flatten(), reduction="sum"))
    with torch.autocast(device.type, torch.float16):
        plain = F.cross_entropy(model(ids).logits.flatten(0, 1).float(), ids.flatten(), reduction="sum")
    with autocast(device, "fp16"), under_way(running().draws, factor):
        ours = token_loss(model, {"ids": ids}, token_targets(ids))
    return [((gradient(loss) - exact).norm() / exact.norm()).item() for loss in (plain, ours)]


def test_in_fp16_the_chunked_loss_keeps_small_gradients_as_plain_autocast_does(gpus):
    ((plain, ours),) = gpus.run(1, errors_of_small_gradients)
    assert ours < 1.5 * plain < 0.05
