"""On a GPU: frozen weights in half precision or in 4 bits, and what sharded ranks exchange."""

import importlib.util
import shutil
from collections import Counter

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.configs.errors import Refusal
from samestep.trainer.run import commands
from samestep.trainer.tasks.text.causal_lm import CausalLM
from support.cases import vector
from support.gpu import NEAR
from support.ranks import train

LORA = "model.lora.rank=2"
CUDA = "device=cuda", "precision=bf16"


class Casts(TorchDispatchMode):
    def __init__(self, model):
        super().__init__()
        self.frozen, self.count = {p.data_ptr() for p in model.parameters() if not p.requires_grad}, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += func is torch.ops.aten._to_copy.default and args[0].data_ptr() in self.frozen
        return func(*args, **kwargs or {})


class Watched(CausalLM):
    """Notes how the weights are held in training, and how often frozen ones are cast in a pass."""

    def loss(self, model, batch):
        if (
            not model.training
            or not torch.is_autocast_enabled(batch[1]["ids"].device.type)
            or type(batch[1]["ids"]) is not torch.Tensor
        ):
            return super().loss(model, batch)
        with Casts(model) as casts:
            loss = super().loss(model, batch)
        Watched.seen = {(p.requires_grad, p.ndim, p.dtype) for p in model.parameters()}, casts.count
        return loss


def watch(config, place):
    list(commands.train(config, place, Watched))
    return Watched.seen


def test_frozen_matrices_are_held_in_the_runs_precision_and_never_cast(gpus, cases):
    ((kinds, casts),) = gpus.run(1, watch, cases["plain_text"].config(LORA, *CUDA, "data.eval=null"))
    assert kinds == {(True, 2, torch.float32), (False, 2, torch.bfloat16), (False, 1, torch.float32)}
    assert casts == 0


def error_of(case, run):
    """Of its update, relative to that in fp32 on the CPU."""
    start, exact, got = (vector(case.load(f"{folder}/model")) for folder in ("start", "exact", run))
    return (got - exact).norm() / (exact - start).norm()


def train_exactly(case, *settings):
    train(case.config(*settings, "run={dir: start, steps: 1}", "optim.lr=0"))
    train(case.config(*settings, "run.dir=exact"))


@pytest.mark.parametrize(
    ("name", "ranks", "memory", "precision"),
    [
        pytest.param("plain_text", 2, "{shard: full, recompute: true}", "bf16", marks=pytest.mark.long),
        pytest.param("classification", 2, "{shard: none}", "fp16", marks=pytest.mark.long),
        pytest.param("plain_text", 1, "{}", "bf16", marks=pytest.mark.exhaustive),
        pytest.param("ctc_group_norm", 1, "{recompute: true}", "bf16", marks=pytest.mark.exhaustive),
    ],
)
def test_the_update_is_as_near_as_with_weights_that_are_held_in_fp32(
    gpus, cases, name, ranks, memory, precision, capfd
):
    case, mixed = cases[name], (LORA, "device=cuda", f"precision={precision}", "data.eval=null")
    train_exactly(case, LORA, "data.eval=null")
    gpus.train(case.config(*mixed, f"memory={memory}"), ranks)
    gpus.train(case.config(*mixed, "model.frozen_dtype=fp32", "run.dir=wide"))
    assert 1e-5 < error_of(case, "run") < 1.5 * error_of(case, "wide")
    assert "each row goes alone" not in capfd.readouterr().out


@pytest.mark.long
def test_a_dense_model_stored_in_bf16_takes_the_same_step_however_it_is_held(gpus, cases, capfd):
    """One in fp32 does not, since autocast alone leaves its embeddings unrounded."""
    case = cases["t5"]
    shutil.copytree(case.settings["model"]["name"], "given")
    case.initial().bfloat16().save_pretrained("given")
    settings = "model.name=given", LORA, "data.eval=null"
    train_exactly(case, *settings)
    gpus.train(case.config(*settings, *CUDA, "memory.offload=true", "model.frozen_dtype=bf16"))
    gpus.train(case.config(*settings, *CUDA, "model.frozen_dtype=fp32", "run.dir=wide"))
    assert 1e-5 < error_of(case, "run") < NEAR["bf16"]
    start, wide, got = (vector(case.load(f"{folder}/model")) for folder in ("start", "wide", "run"))
    assert (got - wide).norm() < 1e-4 * (wide - start).norm()
    assert "each row goes alone" not in capfd.readouterr().out


@pytest.mark.long
def test_4_bit_weights_compute_in_bf16(gpus, cases):
    if not importlib.util.find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    case, settings = cases["answers"], (LORA, "model.frozen_dtype=nf4", "data.max_rows.eval=2")
    train_exactly(case, *settings)
    gpus.train(case.config(*settings, *CUDA, "memory.recompute=true"), min(gpus.count, 2))
    assert 1e-5 < error_of(case, "run") < 0.1


def exchanges(config, command, place):
    """The bytes of each kind of FSDP's collectives, and their dtypes, after the checks before step 1."""
    counts = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func.namespace == "c10d" and "base" in func.__name__:
                counts[func.__name__.split("_")[1], args[1].dtype] += 1
            return func(*args, **kwargs or {})

    if command == "predict":
        with Counting():
            commands.predict(config, place)
    else:
        next(reports := commands.train(config, place))
        with Counting():
            next(reports)
        list(reports)
    dist.barrier()
    return counts


@pytest.mark.long
def test_sharded_ranks_gather_weights_in_bf16_and_reduce_gradients_in_fp32(gpus, cases):
    config = cases["plain_text"].config(*CUDA, "memory.shard=full", "data.eval=null")
    assert set(gpus.run(2, exchanges, config, "train")[0]) == {("allgather", torch.bfloat16), ("reduce", torch.float32)}


@pytest.mark.long
def test_generating_more_tokens_gathers_no_more_weights(gpus, cases):
    def gathers(tokens):
        settings = "memory.shard=full", "data.max_rows.test=2", f"data.max_target_length={tokens}"
        return gpus.run(2, exchanges, cases["plain_text"].config(*CUDA, *settings), "predict")[0][
            "allgather", torch.bfloat16
        ]

    assert 0 < gathers(2) == gathers(12)


def without_host_memory(config, place):
    from samestep.trainer.memory import usage

    usage.host_room = lambda: 10_000
    return list(commands.train(config, place))


@pytest.mark.long
def test_a_plan_that_does_not_fit_the_host_is_refused(gpus, cases):
    with pytest.raises(Refusal, match="does not fit in host memory.*has 9.8 KiB"):
        gpus.run(1, without_host_memory, cases["plain_text"].config(*CUDA, "memory.offload=true"))
