"""The sweep over families, in the modes that save memory. The reference is plain transformers on each row alone."""

import copy
import re
import shutil

import peft
import pytest
import torch

import samestep
from samestep.configs.load import load
from samestep.trainer.memory import estimate
from samestep.trainer.run import adamw8bit, commands
from support.cases import vector
from support.families import NO_LORA, REFUSED, TRIED, with_working_targets
from support.four_bits import rounded
from support.jobs import JOBS
from support.ranks import train

IN_CI = {
    "causal_lm": ("qwen3_moe", "gpt2", "falcon", "jamba"),
    "seq2seq": ("t5", "t5gemma"),
    "classification": ("bert", "modernvbert"),
    "ctc": ("wav2vec2",),
}
FAMILIES = [
    pytest.param(task, family, marks=pytest.mark.long if family in IN_CI.get(task, ()) else pytest.mark.exhaustive)
    for task, family in TRIED
    if task in (*IN_CI, "vision_lm") and (task, family) not in REFUSED and family != "squeezebert"  # it is not sharded
]
NO_REFERENCE = NO_LORA | {"longcat_flash"}  # peft cannot load an adapter on its experts
SHARDED = "data.eval=null", "batch.uneven=true", "memory.shard=full"


def with_every_matrix_in_8_bits(config, place):
    """Those of a tiny model are too narrow for it."""
    adamw8bit.blocks_in_row = lambda shape: max(estimate.blocks_in_row(shape), int(len(shape) > 1))
    estimate.Estimator._activations = lambda *_: (0, False, 0)
    list(commands.train(config, place))


@pytest.mark.parametrize(("task", "family"), FAMILIES)
def test_with_block_inputs_on_the_host_and_moments_in_8_bits(gpus, task, family):
    """Moments are rounded after their use, so the first step is AdamW's. A large eps lets the gradient's size show."""
    job = JOBS[task](family)
    job.step(stepped := job.load("given"))
    start, eps = vector(expected := job.load("given")), 1 / job.lr
    for parameter, other in zip(expected.parameters(), stepped.parameters(), strict=True):
        parameter.grad = other.grad
    torch.optim.AdamW(expected.parameters(), lr=1, eps=eps, weight_decay=0).step()
    expected.load_state_dict(dict(stepped.named_buffers()), strict=False)

    optim = f"optim={{name: adamw8bit, lr: 1, eps: {eps}, weight_decay: 0}}"
    on_host = "device=cuda", "precision=fp32", "memory={recompute: true, offload_activations: true}"
    gpus.run(2, with_every_matrix_in_8_bits, load(job.settings(), [*SHARDED, *on_host, optim]))
    assert (vector(job.load("run/model")) - vector(expected)).norm() < 1e-4 * (vector(expected) - start).norm()


@pytest.mark.parametrize(("task", "family"), [pair for pair in FAMILIES if pair.values[1] not in NO_REFERENCE])
def test_with_sharded_weights_in_4_bits(task, family, untraced):
    """Steps at rate 0 export the rounded weights, and the adapter as it starts. From there peft takes its step."""
    job = JOBS[task](family)
    job.lr, lora = 0, {"rank": 2}

    def exported(folder, **more):
        settings = job.settings(lora=lora | more, frozen_dtype="nf4")
        return samestep.train(settings, f"run.dir={folder}", "data.eval=null")

    base = job.load(with_working_targets(lambda: exported("run"), lora))
    shutil.rmtree("run")
    given = job.load("given").state_dict()
    changed = {name: held for name, held in base.state_dict().items() if held.ndim == 2 and not held.equal(given[name])}
    assert changed
    for name, held in changed.items():  # GPT-2's matrices are stored transposed
        assert any(torch.allclose(held, each) for each in (rounded(given[name]), rounded(given[name].T).T)), name
    base.load_state_dict({name: held for name, held in given.items() if name not in changed}, strict=False)

    expected = peft.PeftModel.from_pretrained(base, folder := exported("adapter", merge=False), is_trainable=True)
    stored = peft.load_peft_weights(str(folder))  # of which peft loses some in Laguna and Inkling 2
    expected.load_state_dict({re.sub("weight$", "default.weight", name): stored[name] for name in stored}, False)
    start = vector(copy.deepcopy(expected).merge_and_unload())
    after = vector(job.step(expected).merge_and_unload())
    train(load(job.settings(lora=lora, frozen_dtype="nf4"), SHARDED), 2)
    assert (vector(job.load("run/model")) - after).norm() < 1e-4 * (after - start).norm()
