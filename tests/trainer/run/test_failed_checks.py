"""A pass of the checks that fails leaves sharded ranks in step, and a run that learns nothing ends."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from samestep.configs.errors import Refusal, Restart
from samestep.trainer.checkpoint import manifest
from samestep.trainer.step.out_of_memory import is_out_of_memory
from samestep.trainer.step.passes import running
from support.ranks import first_then_long, on_ranks, train
from support.toy import Toy, distance, is_planned, toy

pytestmark = pytest.mark.usefixtures("untraced")
SETTINGS = "optim={name: sgd, lr: 0.2}", "run.steps=3"


class FailsInBackward(Toy):
    """Once, when the head and the blocks have their gradients."""

    error, ranks = ValueError, (0, 1)

    def loss(self, model, batch):
        mark = Path(f"struck {dist.get_rank()}")
        if torch.is_grad_enabled() and not is_planned() and dist.get_rank() in self.ranks and not mark.exists():
            mark.touch()
            self.hook = model.first.weight.register_hook(self.fail)
        return super().loss(model, batch)

    def fail(self, _):
        self.hook.remove()
        raise self.error("injected")


@pytest.mark.parametrize("shard", first_then_long(["full", "optimizer"]))
def test_after_an_error_on_all_ranks_the_checks_go_on_without_its_gradients(shard):
    class Retried(FailsInBackward):
        error = RuntimeError  # which the check takes for a loss that needs several rows

    train(toy(*SETTINGS, "run.dir=straight"), 1, Toy)
    reports = train(toy(*SETTINGS, f"memory.shard={shard}"), 2, Retried)
    assert Path("struck 0").exists()
    assert min(report.grad_norm for report in reports) > 0
    assert distance("run", "straight") < 1e-5
    assert "pass to itself" not in Path("run/logs/rank-0.log").read_text()


def test_one_sharded_rank_that_runs_out_of_memory_restarts_all_with_shallower_checks():
    class Tight(FailsInBackward):
        error, ranks = torch.OutOfMemoryError, (1,)

    train(toy(*SETTINGS, "run.dir=straight"), 1, Toy)
    with pytest.raises(Restart, match="Rank 1 ran out of memory in the checks.*checks that take less"):
        train(config := toy(*SETTINGS, "memory.shard=full"), 2, Tight)
    assert '"depth": 1' in Path("run/logs/plan-train.json").read_text()
    train(config, 2, Tight)
    assert distance("run", "straight") < 1e-5
    assert '"depth": 2' in Path("run/logs/plan-train.json").read_text()


def test_if_no_comparison_fits_each_row_has_a_pass_to_itself():
    class OneRow(Toy):
        def loss(self, model, batch):
            if type(batch["row"]) is torch.Tensor and len(batch["row"].unique()) > 1:
                raise torch.OutOfMemoryError("injected")
            return super().loss(model, batch)

    train(toy(*SETTINGS, "run.dir=straight"), 1, Toy)
    train(toy(*SETTINGS), 1, OneRow)
    assert "not enough memory to compare" in Path("run/logs/rank-0.log").read_text()
    assert distance("run", "straight") < 1e-5


def test_nccls_own_error_is_one_of_memory():
    said = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error\nLast error:\nFailed to CUDA calloc 6291456 bytes"
    assert is_out_of_memory(dist.DistBackendError(said))


def test_steps_without_a_gradient_end_the_run_after_a_save():
    class Dying(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * (running().micro.step < 3)

    with pytest.raises(Refusal, match="exactly 0 in 5 steps in a row, up to step 7.*run.dead_steps=null"):
        train(toy(), 2, Dying)
    assert manifest.saved_steps(Path("run"))[0] == 7
    assert train(toy("run.dead_steps=null"), 1, Dying)[-1].step == 15


@pytest.mark.parametrize(
    "collective",
    [
        lambda rank: dist.all_reduce(torch.ones(2 + rank)),
        lambda rank: dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank])),
        lambda rank: dist.all_reduce(torch.ones(2)) if rank else dist.broadcast(torch.ones(2), 0),
    ],
)
def test_in_these_tests_ranks_that_break_nccls_rules_fail_at_once(collective):
    def work(place):
        dist.init_process_group("gloo", rank=place.rank, world_size=2)
        collective(place.rank)

    with pytest.raises(RuntimeError, match="where another has called"):
        on_ranks(2, work, seconds=20)
