"""Ranks that are slower than the others, or that compute something else."""

import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.configs.errors import HardwareFault
from samestep.data.cut import Limits, cut
from samestep.data.sources.examples import Examples
from samestep.trainer.checkpoint import manifest
from samestep.trainer.run import commands
from samestep.trainer.step import pace
from support.ranks import on_ranks, train
from support.toy import Toy, distance, is_planned, toy


class Timed(Toy):
    """A pass takes time by its rows, and rank 1 takes `options.shift` times as long again."""

    rows = 0

    def size(self, example):
        return super().size(example)._replace(length=100)

    def model(self):
        model = super().model()
        model.blocks[0][0].register_forward_pre_hook(self.work)
        return model

    def work(self, layer, inputs):
        if is_planned() and layer.training and dist.is_initialized():
            time.sleep(0.004 * len(inputs[0]) * (1 + self.options.shift * dist.get_rank()))
            self.rows += len(inputs[0])

    def after_step(self, model, step):
        if dist.is_initialized():
            with open(f"rows-{dist.get_rank()}", "a") as file:
                file.write(f"{self.rows}\n")
        self.rows = 0


SETTINGS = "options={rows: 240, dropout: 0.2}", "batch.size=24", "run.steps=20", "optim.name=sgd", "log.every=100"


@pytest.mark.long
@pytest.mark.parametrize("shard", ["none", "full"])
def test_a_rank_at_half_speed_is_named_and_gets_a_third_of_the_rows(monkeypatch, shard):
    monkeypatch.setattr(pace, "_LEAST_SECONDS", 0.2)
    train(toy(*SETTINGS, "options.shift=1", f"memory.shard={shard}"), 2, Timed)
    assert "Rank 1 on" in Path("run/logs/rank-0.log").read_text()
    assert 6 <= int(Path("rows-1").read_text().split()[-1]) <= 9
    train(toy(*SETTINGS, "options.shift=1", "run.dir=straight"), 1, Timed)
    assert distance("run", "straight") < 1e-5


def test_even_ranks_keep_their_cut(monkeypatch):
    monkeypatch.setattr(pace, "_LEAST_SECONDS", 0.2)
    train(toy(*SETTINGS), 2, Timed)
    assert set(Path("rows-1").read_text().split()[1:]) == {"12"}


def test_a_share_that_costs_more_than_planned_or_a_passing_delay_is_no_slow_rank():
    costs = np.ones((2, 8))
    in_turns, passing = np.array([[2, 1] * 4, [1, 2] * 4]), np.array([[1] * 8, [1, 1, 1, 5, 5, 5, 5, 1]])
    assert pace.new_speeds(in_turns, costs, ()) is pace.new_speeds(passing, costs, ()) is None
    assert pace.new_speeds(costs, costs, (1, 0.5)) == ()


@given(
    st.lists(st.integers(20, 100), min_size=60, max_size=90),
    st.lists(st.floats(0.3, 1), min_size=2, max_size=4),
    st.booleans(),
)
def test_ranks_get_work_by_their_speeds_and_each_row_once(lengths, speeds, packs):
    examples = Examples(np.arange(len(lengths)), np.array([[length, 1, 0] for length in lengths]))
    shares = cut(examples, len(speeds), Limits(10**6, 10**6, 8, packs=packs, speeds=tuple(speeds)))
    assert sorted(np.concatenate([piece for share in shares for piece in share])) == list(range(len(lengths)))
    work = [
        sum(examples.take(p).lengths.sum() if packs else examples.take(p).padded for p in share) for share in shares
    ]
    assert max(np.divide(work, speeds)) < 1.3 * sum(work) / sum(speeds)


class WrongProducts(TorchDispatchMode):
    """A card that gets one value of each matrix product wrong."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default) and result.numel():
            result.view(-1)[0] += 1
        return result


@pytest.mark.parametrize(("ranks", "wrong"), [(2, 1), (3, 2)])
def test_a_card_that_computes_wrongly_is_named_before_step_1(ranks, wrong):
    def run(place):
        with WrongProducts() if place.rank == wrong else torch.enable_grad():
            list(commands.train(toy("options.dropout=0.2"), place, Toy))

    with pytest.raises(HardwareFault, match=rf"^Rank {wrong} on \S+ computes another gradient"):
        on_ranks(ranks, run)
    assert not Path("run/metrics.jsonl").exists()


class Drifting(Toy):
    def after_step(self, model, step):
        if step == 3 and dist.get_rank() == 1:
            local = getattr(model.first.weight.data, "to_local", lambda: model.first.weight.data)()
            local[0, 0] += 1e-2


@pytest.mark.parametrize(
    ("ranks", "setting", "named"),
    [
        (3, "memory.shard=none", r"Rank 1 on \S+ has"),
        (4, "memory={shard: full, within_node: true}", r"The ranks disagree: rank 1 on \S+ and rank 3 on \S+ have"),
    ],
)
def test_copies_that_have_drifted_apart_are_named_and_not_saved(ranks, setting, named):
    with pytest.raises(HardwareFault, match=f"^{named} other values of first.weight"):
        train(toy("checkpoint.every=2", setting), ranks, Drifting, per_node=2 if ranks == 4 else None)
    assert manifest.saved_steps(Path("run")) == [2]
