"""Real out-of-memory errors of the device, and the plan that should prevent them."""

import gc
import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from samestep.configs.errors import Restart
from samestep.data.sources.examples import Size
from samestep.launch.check import check
from samestep.trainer.run import commands
from support.ranks import first_then_long, train
from support.toy import Toy, distance, is_planned, toy

ON_GPU = "device=cuda", "precision=fp32"
SGD = "optim={name: sgd, lr: 0.2, clip: null}"


class Hungry(Toy):
    """Takes memory for each row where the memory plan cannot see it."""

    @dataclass
    class Options(Toy.Options):
        mebibytes: int = 200
        start: int = 1  # from this pass of a process on

    passes = 0

    def size(self, example):
        return Size(10)

    def model(self):
        if torch.get_default_device().type != "meta":
            with Path("loads").open("a") as file:
                file.write(".")
        return super().model()

    def loss(self, model, batch):
        rows = batch["x"]
        if is_planned() and model.training:
            self.passes += 1
            if self.passes >= self.options.start:
                torch.empty(len(rows), self.options.mebibytes, 2**20, dtype=torch.uint8, device=rows.device)
        return super().loss(model, batch)


LIMIT = "memory.limit=1.5GiB"  # of which tensors may take 936 MiB


@pytest.mark.parametrize("ranks", first_then_long([1, 2]))
def test_running_out_of_memory_in_mid_run_leads_to_the_same_weights(gpus, ranks):
    reports = gpus.train(toy(*ON_GPU, SGD, LIMIT, "options.start=4"), ranks, Hungry)
    assert reports[0].peak_bytes < 200 * 2**20 < reports[-1].peak_bytes
    assert "Out of memory: train micro-batches now hold at most 30 tokens" in Path("run/logs/rank-0.log").read_text()
    train(toy(SGD, "run.dir=straight"), 1, Toy)
    assert distance("run", "straight") < 1e-5


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "memory"), [(1, "memory.offload=true"), (2, "memory.shard=full")])
def test_under_fsdp_going_from_16_rows_to_1_reloads_the_model_once(gpus, ranks, memory):
    settings = SGD, f"batch.size={16 * ranks}", "run.steps=2"
    config = toy(*ON_GPU, *settings, LIMIT, memory, "options.mebibytes=600")
    if ranks > 1:  # it is the launcher that restarts several ranks
        with pytest.raises(Restart, match="ran out of memory"):
            gpus.train(config, ranks, Hungry)
    gpus.train(config, ranks, Hungry)
    assert len(Path("loads").read_text()) == 2 * ranks + 3  # and for the export and each attempt's trial of it
    train(toy(*settings, "run.dir=straight"), 1, Toy)
    assert distance("run", "straight") < 1e-5


def train_on_a_card_that_is_too_small(first, second, place):
    from standin import card

    held = [card.allocated for _ in commands.train(first, place)][0]  # noqa: RUF015  (the run has to end)
    room = torch.gpu.mem_get_info()
    torch.gpu.mem_get_info = lambda *_: room  # as if another process took the rest after the plan was made
    os.environ["STANDIN_BYTES"] = str(int(held + 0.7 * (card.peak - held)))
    gc.collect()
    list(commands.train(second, place))


@pytest.mark.parametrize(
    "name", first_then_long(["classification", "answers", "t5", "ctc_group_norm", "image_lm", "audio_visual"])
)
def test_every_task_recovers_when_the_card_has_less_than_was_planned_for(stand_ins, cases, name):
    case, settings = cases[name], (*ON_GPU, "memory.limit=16GiB", "data.eval=null")
    stand_ins.run(1, train_on_a_card_that_is_too_small, case.config(*settings, "run.dir=roomy"), case.config(*settings))
    assert "Out of memory" in Path("run/logs/rank-0.log").read_text()
    assert case.error() < 1e-5


def planned_and_measured(config, place):
    plan = check(config, 1, 1)
    return plan, max(report.peak_bytes for report in commands.train(config, place))


def test_a_stated_limit_is_planned_for_and_kept(gpus):
    """In one pass the batch would need over 1 GiB."""
    config = toy(*ON_GPU, "task=support.toy:Wide", "batch.size=64", "run.steps=1", "memory.limit=1GiB")
    ((plan, peak),) = gpus.run(1, planned_and_measured, config)
    assert plan["geometry"]["train"]["micro_batches"] > 2
    assert "Out of memory" not in Path("run/logs/rank-0.log").read_text()
    assert peak == pytest.approx(plan["peak_bytes"] - plan["memory"]["runtime"], rel=0.15, abs=gpus.workspace_bytes)
