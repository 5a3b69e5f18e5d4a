"""One allocation fails on one rank, at any point of a run. It ends with the undisturbed weights, and never hangs."""

import random
import sys
import threading
import traceback
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from samestep.configs.errors import Refusal, Restart
from samestep.trainer.checks import schedule
from samestep.trainer.run import commands
from support.long_rows import with_a_long_row
from support.toy import toy, weights

COMMON = "device=cuda", "precision=fp32", "run.steps=2", "checkpoint.every=1", "eval.every=1", "data.workers=0"
TOY = "task=support.toy:Toy", "options={dropout: 0.1, rows: 12}", "batch={size: 6, micro: 2}"
#: The model, the ranks, their settings, and how many points each phase gets.
MODES = {
    "ddp": ("toy", 2, "memory.shard=none", 6),
    "optimizer": ("toy", 2, "memory.shard=optimizer", 5),
    "full": ("toy", 2, "memory.shard=full", 6),
    "offload": ("toy", 1, "memory.offload=true", 9),
    "alone": ("toy", 1, "memory.shard=none", 3),
    "recompute": ("toy", 1, "memory.recompute=true", 3),
    "llama ddp": ("answers", 2, "memory.shard=none", 1),
    "llama full": ("answers", 2, "memory.shard=full", 2),
    "llama offload": ("answers", 1, "memory.offload=true", 2),
    "llama host": ("answers", 1, "memory={recompute: true, tiles: true, offload_activations: true}", 2),
    "llama split": ("answers", 2, "memory={shard: none, context_parallel: 2}", 1),
    "4 bits": ("answers", 2, "memory.shard=full; model={frozen_dtype: nf4, lora: {rank: 2}}", 2),
    "8 bits": ("wide", 2, "memory.shard=full; optim={name: adamw8bit, lr: 0.001, eps: 0.001}", 2),
}
#: Each by a function that is on the stack. The first that is there counts, and the last is there always.
PHASES = {
    "loading": "set_up",
    "checks": "check",
    "trial": "try_worst",
    "evaluation": "evaluate",
    "saving and export": "save finish",
    "step": "backward",
    "elsewhere": "_attempts",
}


def disturbed(config, rank, number, place):
    """The phase of each of this rank's allocations."""
    from standin import card

    schedule.cache = SimpleNamespace(recall=lambda _: None, remember=lambda *_: None)
    phases, allocate = [], card.allocate

    def noted(size):
        if size:
            frame = sys._current_frames()[threading.main_thread().ident]
            stack = {each.f_code.co_name for each, _ in traceback.walk_stack(frame)}
            phases.append(next(name for name, marks in PHASES.items() if stack & {*marks.split()}))
        allocate(size)

    card.allocate, card.failing = allocate if number else noted, number if place.rank == rank else None
    list(commands.train(config, place))
    assert card.allocations >= (card.failing or 0)
    return phases


@pytest.fixture(scope="module")
def undisturbed():
    return {}


def points():
    for mode, (model, *_, count) in MODES.items():
        for at, phase in enumerate(PHASES):
            is_on_host = "offload" in mode and phase in ("loading", "saving and export", "elsewhere")
            is_empty = is_on_host or (model, phase) == ("answers", "elsewhere")  # its SGD has no state
            for draw in range(0 if is_empty else count):
                is_in_ci = not draw and (mode == "full" or (mode in ("ddp", "offload") and phase == "step"))
                is_in_ci |= not draw and mode in ("llama host", "llama split", "4 bits", "8 bits") and phase == "step"
                marks = pytest.mark.long if is_in_ci else pytest.mark.exhaustive
                yield pytest.param(mode, phase, 100 * at + draw, marks=marks)


@pytest.mark.parametrize(("mode", "phase", "seed"), list(points()))
def test_a_failed_allocation_changes_no_weight(stand_ins, cases, undisturbed, mode, phase, seed):
    model, ranks, setting, _ = MODES[mode]
    if model == "toy":
        config = toy(*COMMON, *TOY, "optim={name: sgd, lr: 0.2, momentum: 0.9}", setting)
    else:
        case = with_a_long_row(20, intermediate_size=300) if model == "wide" else cases[model]
        config = case.config(*COMMON, "batch.size=4", *setting.split("; "))
    if mode not in undisturbed:
        straight = replace(config, run=replace(config.run, dir="straight"))
        undisturbed[mode] = stand_ins.run(ranks, disturbed, straight, 0, 0), weights("straight")
    phases, expected = undisturbed[mode]

    draws = random.Random(f"{mode} {seed}")
    rank = draws.randrange(ranks)
    number = draws.choice([at + 1 for at, each in enumerate(phases[rank]) if each == phase])
    try:
        stand_ins.run(ranks, disturbed, config, rank, number)
    except (Restart, Refusal) as ending:
        assert "ran out of memory" in str(ending)
        stand_ins.run(ranks, disturbed, config, None, 1)
    assert torch.dist(weights(), expected) < 1e-6 * expected.norm()
