"""A GPU draws the CPU's masks, and takes batch norm's statistics over all ranks."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from samestep.configs.load import load
from samestep.data.passes import Pass
from samestep.trainer.step import devices
from samestep.trainer.step.passes import under_way
from samestep.trainer.step.randomness.draws import Drawers, Draws
from support import gpu
from support.cases import vector
from support.jobs import JOBS
from support.normed import Normed, config, plain
from support.ranks import first_then_long, train
from support.scripts import assert_exported

ON_GPU = "device=cuda", "precision=fp32"


@pytest.mark.parametrize(
    ("task", "family", "count", "setting"),
    first_then_long(
        [
            ("classification", "bert", 1, "seed=0"),
            ("classification", "bert", 2, "memory.shard=full"),
            ("seq2seq", "t5", 1, "memory.recompute=true"),
            ("causal_lm", "gpt2", 1, "memory.offload=true"),
            ("ctc", "wav2vec2", 1, "seed=0"),
        ]
    ),
)
def test_with_dropout_a_gpu_takes_the_cpus_step(gpus, task, family, count, setting):
    if task == "ctc":
        pytest.importorskip("av")
    job = JOBS[task](family, dropout=True)
    job.lr = 0.1
    train(load(job.settings(), ["data.eval=null", "run.dir=cpu", "batch.micro=1"]))
    gpus.train(load(job.settings(), ["data.eval=null", *ON_GPU, setting]), count)
    start, want, got = (vector(job.load(folder)) for folder in ("given", "cpu/model", "run/model"))
    assert torch.dist(got, want) < 1e-5 * torch.dist(want, start)


@pytest.mark.parametrize("precision", first_then_long(["bf16", "fp16"]))
def test_in_half_precision_it_is_near_that_step(gpus, precision):
    job = JOBS["classification"]("bert", dropout=True)
    job.lr = 0.1
    train(load(job.settings(), ["data.eval=null", "run.dir=cpu"]))
    gpus.train(load(job.settings(), ["data.eval=null", "device=cuda", f"precision={precision}"]))
    start, want, got = (vector(job.load(folder)) for folder in ("given", "cpu/model", "run/model"))
    assert torch.dist(got, want) < gpu.NEAR[precision] * torch.dist(want, start)


def kept_by_attention(place):
    device, micro = devices.gpu(0), Pass(np.zeros(1, int), np.zeros(1, int), watched=True)
    states = torch.randn(1, 2, 400, 8, device=device, requires_grad=True)
    with under_way(Draws(micro, Drawers(), device)):
        before = devices.allocated_bytes(device)
        output = F.scaled_dot_product_attention(states, states, states, dropout_p=0.1)
        return output.requires_grad and devices.allocated_bytes(device) - before


def test_attention_keeps_no_matrix_of_length_x_length(gpus):
    assert 0 < gpus.run(1, kept_by_attention)[0] < 400**2 + gpus.workspace_bytes


@pytest.mark.parametrize(("count", "precision"), first_then_long([(2, "fp32"), (1, "fp32"), (3, "bf16")]))
def test_batch_norm_takes_the_whole_batch(gpus, count, precision):
    gpus.train(config("device=cuda", f"precision={precision}", "run.steps=2"), count, Normed)
    assert_exported("run", plain(Normed, count=2), within=1e-5 if precision == "fp32" else 0.02)
