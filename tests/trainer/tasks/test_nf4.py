"""LoRA on 4-bit weights, against plain transformers, peft and bitsandbytes."""

import importlib.util
import shutil
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import DistributedSampler

from samestep.configs.errors import Refusal
from samestep.launch.check import check
from support import four_bits
from support.cases import BATCH
from support.ranks import evaluate, first_then_long, run_main, stop_at, train

pytestmark = pytest.mark.usefixtures("untraced")

ADAPTER = "model.lora={rank: 2, merge: false}"
NF4 = "model.frozen_dtype=nf4"


def in_4_bits(case, double=True, **more):
    return case.load(case.settings["model"]["name"], **four_bits.in_4_bits(double, **more))


def adapter(folder="run/model"):
    return torch.cat(
        [tensor.flatten() for _, tensor in sorted(load_file(f"{folder}/adapter_model.safetensors").items())]
    )


def plain_run(case, base, *settings):
    """From the random adapters that samestep starts with. Returns them, and the model after an epoch."""
    train(case.config(ADAPTER, *settings, "optim.lr=0", "run={dir: start, steps: 1}", "data.eval=null"))
    model = peft.PeftModel.from_pretrained(base, "start/model", is_trainable=True)
    model.train()  # in eval mode, bitsandbytes lowers the precision on some processors
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=case.lr)
    order = list(DistributedSampler(case.train, num_replicas=1, rank=0, seed=0))
    for start in range(0, len(order), BATCH):
        optimizer.zero_grad()
        case.mean_loss(model, [case.train[row] for row in order[start : start + BATCH]]).backward()
        optimizer.step()
    model.save_pretrained("plain")
    return model


def error():
    return ((adapter() - adapter("plain")).norm() / (adapter("plain") - adapter("start/model")).norm()).item()


@pytest.mark.parametrize(
    ("name", "ranks", "memory"),
    first_then_long(
        [
            ("plain_text", 3, "shard: full, recompute: true"),
            ("plain_text", 2, "recompute: true, tiles: true"),
            ("answers", 1, "offload: true"),
            ("t5", 2, "shard: optimizer"),
        ]
    ),
)
def test_the_step_and_both_exports_are_those_of_plain_peft(cases, name, ranks, memory):
    case = cases[name]
    model = plain_run(case, in_4_bits(case), NF4)
    loss = case.mean_loss(model, case.eval).item()
    reports = train(case.config(ADAPTER, NF4, f"memory={{{memory}}}", "batch.micro=3"), ranks)
    assert error() < 1e-5
    assert reports[-1].scores["loss"] == pytest.approx(loss, rel=1e-5)
    assert case.mean_loss(case.initial(), case.eval).item() != pytest.approx(loss, rel=1e-4)

    train(merged := case.config("model.lora.rank=2", NF4, "run.dir=merged"))
    assert case.mean_loss(case.load("merged/model"), case.eval).item() == pytest.approx(loss, rel=1e-5)
    assert evaluate(merged)["loss"] == pytest.approx(loss, rel=1e-5)
    shutil.rmtree("merged/checkpoints")  # the export is not quantised again
    assert evaluate(merged)["loss"] == pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(("name", "double"), first_then_long([("plain_text", True), ("answers", False)]))
def test_a_model_that_was_published_in_4_bits_trains_resumes_and_exports(cases, name, double):
    case, published = cases[name], "model.name=published"
    shutil.copytree(case.settings["model"]["name"], "published")
    in_4_bits(case, double).save_pretrained("published")
    model = plain_run(case, case.load("published", device_map={"": "cpu"}), published)
    stop_at(1, case.config(ADAPTER, published), task=None, first=True)
    train(case.config(ADAPTER, published, "memory.shard=full"), 2)
    assert error() < 1e-5
    assert Path("run/base/pretrained-0.safetensors").samefile("published/model.safetensors")

    loss = case.mean_loss(model, case.eval).item()
    train(case.config("model.lora.rank=2", published, "run.dir=merged"))
    assert case.mean_loss(case.load("merged/model"), case.eval).item() == pytest.approx(loss, rel=1e-5)
    on_adapter = case.config("model.name=run/model", "run.dir=unused")
    assert evaluate(on_adapter)["loss"] == pytest.approx(loss, rel=1e-5)
    with pytest.raises(Refusal, match="cannot train.*model.lora.rank"):
        train(case.config(published, "run.dir=whole"))


def test_what_cannot_work_is_refused_at_the_start(cases, monkeypatch):
    case = cases["plain_text"]
    with pytest.raises(Refusal, match="no frozen linear layer"):
        check(case.config(NF4), 1, 1)
    shutil.copytree(case.settings["model"]["name"], "fp4")
    in_4_bits(case, bnb_4bit_quant_type="fp4").save_pretrained("fp4")
    with pytest.raises(Refusal, match="not as NF4"):
        check(case.config(ADAPTER, "model.name=fp4"), 1, 1)

    train(case.config(ADAPTER, NF4, "run.steps=1", "data.eval=null"))
    with pytest.raises(Refusal, match="model.frozen_dtype: 'nf4' then, 'auto' now"):
        train(case.config(ADAPTER, "data.eval=null"))
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *more: None if name == "bitsandbytes" else find(name, *more)
    )
    with pytest.raises(Refusal, match="pip install bitsandbytes"):
        check(case.config(ADAPTER, NF4, "run.dir=other"), 1, 1)
    assert run_main("export", "run", "--to", "elsewhere") == 2
