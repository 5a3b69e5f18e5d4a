"""A card that the plan has filled, and a cluster's ways of handing cards out."""

import gc
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from samestep.configs.load import load
from samestep.launch.check import check
from samestep.trainer.checkpoint import manifest
from samestep.trainer.memory import estimate, usage
from samestep.trainer.run import commands, planning
from samestep.trainer.run.trainer import Trainer
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import srun_mesh
from samestep.trainer.step.rendezvous import join
from support.jobs import JOBS
from support.ranks import first_then_long
from support.toy import Toy, toy


def peak_of_the_checks(config, place):
    peaks, checking = [], Trainer.check

    def measured(trainer):
        checking(trainer)
        peaks.append(devices.peak_bytes(trainer.mesh.device))

    Trainer.check = measured
    list(commands.train(config, place))
    return peaks


@pytest.mark.parametrize(
    ("ranks", "setting"),
    first_then_long([(1, "seed=0"), (1, "model.lora.rank=2"), (2, "memory.shard=optimizer"), (2, "memory.shard=full")]),
)
def test_the_checks_fit_within_the_planned_peak_and_packing_stays_on(stand_ins, ranks, setting):
    class Long(JOBS["causal_lm"]):
        texts, lr = tuple((chr(97 + at) * 510, "b") for at in range(8)), 0.1

    settings = (
        Long("llama").settings(),
        ["device=cuda", "precision=bf16", "optim.name=adamw", "data.eval=null", setting],
    )
    one_row = check(load(settings[0], [*settings[1], "batch.micro=1"]), 1, ranks)
    config = load(settings[0], [*settings[1], f"memory={{limit: {one_row['peak_bytes']}, recompute: false}}"])
    for peaks in stand_ins.run(ranks, peak_of_the_checks, config, SAMESTEP_CACHE="cache"):
        assert max(peaks) <= one_row["peak_bytes"] - one_row["memory"]["runtime"]
    log = Path("run/logs/rank-0.log").read_text()
    assert ("Rows are packed" in log, "of memory" in log) == (True, False)


def plan_at_the_end(config, place):
    list(commands.train(config, place))
    return manifest.read(manifest.step_folder(config.run.folder, config.run.steps))["plan"]


@pytest.mark.parametrize("limit", first_then_long(["auto", "2GiB"]))
def test_a_resume_on_a_card_that_has_less_room_plans_anew(stand_ins, limit):
    class Long(JOBS["causal_lm"]):
        texts, lr = tuple((chr(97 + at) * 510, "b") for at in range(8)), 0.1

    settings, common = Long("llama").settings(), ["device=cuda", "data.eval=null", f"memory.limit={limit}"]
    two_rows = check(load(settings, [*common, "batch.micro=2"]), 1, 1)
    (roomy,) = stand_ins.run(1, plan_at_the_end, load(settings, [*common, "run.steps=1"]))
    room = str(two_rows["peak_bytes"] - estimate.CONTEXT)
    (tight,) = stand_ins.run(1, plan_at_the_end, load(settings, [*common, "run.steps=2"]), STANDIN_BYTES=room)
    assert tight["budget"] < roomy["budget"]
    assert "of memory" not in Path("run/logs/rank-0.log").read_text()


def card_of_the_second_task(place):
    slurm = {"SLURM_STEP_ID": "0", "SLURM_PROCID": str(place.rank), "SLURM_LOCALID": str(place.rank)}
    mesh = join(srun_mesh(slurm | {"SLURM_NTASKS": "2", "SLURM_GPUS_PER_TASK": "1"}), "cuda")
    return mesh.device.index


@pytest.mark.parametrize(("seen", "cards"), [("2", [0, 1]), ("1", [0, 0])])
def test_a_task_of_srun_takes_its_own_card_whether_it_is_bound_or_not(stand_ins, seen, cards):
    assert stand_ins.run(2, card_of_the_second_task, STANDIN_COUNT=seen) == cards


def limit_with_buffers(place):
    """NCCL takes 3 MiB for each kind of collective, at its first use."""
    buffers, limits, limit_of = set(), [], usage.limit_of

    def taking_buffers(name, collective):
        def call(*arguments, **options):
            if not torch.is_tensor(arguments[0]) or not arguments[0].is_cpu:
                buffers.add(name)
                os.environ["STANDIN_BYTES"] = str(2**30 - len(buffers) * 3 * 2**20)
            return collective(*arguments, **options)

        return call

    for name in "all_reduce", "all_gather", "reduce_scatter", "broadcast":
        setattr(dist, name, taking_buffers(name, getattr(dist, name)))
    planning.usage.limit_of = lambda *arguments: limits.append(limit_of(*arguments)) or limits[0]
    list(commands.train(toy("device=cuda", "run.steps=1"), place, Toy))
    return limits[0] - estimate.CONTEXT - estimate.NCCL


@pytest.mark.long
def test_the_limit_is_what_nccl_has_left(stand_ins):
    assert stand_ins.run(2, limit_with_buffers, STANDIN_BYTES=str(2**30)) == [2**30 - 12 * 2**20] * 2


def left_for_the_next_run(place):
    gc.disable()
    config = toy("device=cuda", "run.steps=1", "data.workers=0")
    list(commands.train(config, place, Toy))
    usage.limit_of(config.memory, place, devices.gpu(0))
    return devices.allocated_bytes(devices.gpu(0))


def test_an_earlier_runs_model_is_gone_before_the_next_is_planned(stand_ins):
    assert stand_ins.run(1, left_for_the_next_run) == [0]


def pinned_and_planned(config, place):
    from standin import card

    planned, pinned_bytes = [], estimate.Estimator._pinned_bytes
    estimate.Estimator._pinned_bytes = lambda *arguments: planned.append(pinned_bytes(*arguments)) or planned[-1]
    list(commands.train(config, place))
    return card.pinned_peak, planned[-1]


@pytest.mark.long
def test_the_plan_counts_pinned_memory_as_cuda_rounds_it(stand_ins):
    class Wide(JOBS["causal_lm"]):
        lr = 0.1

        def configured(self, family):
            config = super().configured(family)
            config.update({"intermediate_size": 2100})  # just above a power of two
            return config

    job = Wide("llama")
    config = load(job.settings(), ["device=cuda", "memory.offload=true", "data.eval=null", "batch.micro=1"])
    ((peak, planned),) = stand_ins.run(1, pinned_and_planned, config)
    unrounded = 2 * sum(parameter.nbytes for parameter in job.load("given").parameters())
    assert 1.8 * unrounded < peak == pytest.approx(planned, rel=0.05)
