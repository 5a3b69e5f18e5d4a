"""AdamW with moments in 8 bits."""

from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from samestep.trainer.checkpoint import shards
from samestep.trainer.models import nf4
from samestep.trainer.run.adamw8bit import AdamW8bit
from samestep.trainer.step.parallel import local
from samestep.trainer.step.parallel.sharded import device_mesh
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.rendezvous import join
from support.long_rows import with_a_long_row
from support.ranks import on_ranks, stop_at, train

SHAPES = [(7, 576), (2, 256), (5, 3, 50), (9, 16), (300,)]


def after_five_steps(create, shapes=SHAPES, grid=None):
    draws = torch.Generator().manual_seed(0)
    model = nn.ParameterDict({str(at): torch.randn(shape, generator=draws) for at, shape in enumerate(shapes)})
    holder = nn.Sequential(model)
    start = torch.cat([parameter.detach().flatten() for parameter in model.values()])
    if grid:
        fully_shard(holder, mesh=grid)
    optimizer = create([{"params": list(model.values()), "lr": 0.01, "weight_decay": 0.1}], betas=(0.9, 0.99), eps=1e-8)
    for _ in range(5):
        for parameter in model.values():
            whole, parameter.grad = torch.randn(parameter.shape, generator=draws), torch.zeros_like(parameter)
            if local(parameter).numel():
                local(parameter.grad).copy_(whole.chunk(grid.size())[grid.get_rank()] if grid else whole)
        optimizer.step()
    return torch.cat([(each.full_tensor() if grid else each).detach().flatten() for each in model.values()]) - start


def test_the_update_is_the_same_on_three_sharded_ranks_and_near_adamws():
    def sharded(place):
        with device_mesh(join(place, "cpu"), Plan(shard="full")) as grid:
            return after_five_steps(AdamW8bit, grid=grid).tolist()

    alone, exact = after_five_steps(AdamW8bit), after_five_steps(torch.optim.AdamW)
    assert torch.dist(torch.tensor(on_ranks(3, sharded)[0]), alone) < 1e-6 * alone.norm()
    assert 0 < torch.dist(alone, exact) < 0.05 * exact.norm()
    torch.testing.assert_close(alone[-444:], exact[-444:])  # these keep their moments in fp32


def test_rows_of_whole_blocks_get_bitsandbytes_own_update():
    nf4.library()
    from bitsandbytes.optim import AdamW8bit as Theirs

    assert torch.equal(*(after_five_steps(kind, [(20, 512)]) for kind in (AdamW8bit, Theirs)))


@pytest.mark.long
def test_it_resumes_on_other_ranks_with_its_moments():
    case = with_a_long_row(50, intermediate_size=300)
    settings = "optim={name: adamw8bit, lr: 0.001, eps: 1e-3}", "run.steps=3", "data.eval=null"
    train(case.config(*settings, "run.dir=straight"))
    stop_at(1, case.config(*settings, "memory.shard=full"), 3, None, first=True)
    index = shards.read_index(Path("run/checkpoints/step-00000001"))
    stored = next(entry for name, entry in index.items() if name.endswith("down_proj.weight/exp_avg"))
    assert (stored["dtype"], stored["shape"], len(stored["parts"])) == ("uint8", [32, 512], 3)
    stop_at(2, case.config(*settings), 1, None, first=True)
    train(case.config(*settings, "memory.shard=optimizer"), 2)
    assert case.error(expected=case.load("straight/model")) < 1e-3  # rounding may tip a moment into the next code
