import os
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from samestep.configs.errors import Refusal
from support import tiny
from support.cases import vector
from support.ranks import cli, evaluate, first_then_long, train

pytestmark = pytest.mark.usefixtures("untraced")

TASKS = ["classification", "answers", "t5", "ctc_group_norm", "image_lm", "preference", "token_classification"]
TASKS += ["image_classification", "whisper", "vision_lm", "balanced_experts"]


@pytest.mark.parametrize("name", first_then_long(TASKS))
def test_the_merged_model_and_the_adapter_are_what_was_trained(cases, name):
    case = cases[name]
    merged = case.config("model.lora.rank=2", "data.max_rows.eval=4")
    adapter = case.config("model.lora={rank: 2, merge: false}", "data.max_rows.eval=4", "run.dir=adapter")
    loss = train(merged)[-1].scores["loss"]
    assert train(adapter, ranks=2)[-1].scores["loss"] == pytest.approx(loss, rel=1e-5)
    assert evaluate(adapter)["loss"] == pytest.approx(loss, rel=1e-5)

    model = case.load("run/model")
    assert case.mean_loss(model, case.eval[:4]).item() == pytest.approx(loss, rel=1e-5)
    assert case.mean_loss(case.initial().eval(), case.eval[:4]).item() != pytest.approx(loss, rel=1e-4)
    assert not Path("adapter/model/model.safetensors").exists()
    assert any("lora_A" in key for key in load_file("adapter/model/adapter_model.safetensors"))
    config = transformers.AutoConfig.from_pretrained("adapter/model")
    base = case.load(case.settings["model"]["name"], config=config, ignore_mismatched_sizes=True)
    loaded = peft.PeftModel.from_pretrained(base, "adapter/model")
    assert case.mean_loss(loaded, case.eval[:4]).item() == pytest.approx(loss, rel=1e-5)


def test_only_the_named_layers_change(cases):
    case = cases["plain_text"]
    train(case.config("model.lora={rank: 2, targets: [q_proj]}"))
    before, after = case.initial(), case.load("run/model")
    changed = [
        n
        for n, module in before.named_modules()
        if n.endswith("_proj") and not vector(module).equal(vector(after.get_submodule(n)))
    ]
    assert changed == [f"model.layers.{layer}.self_attn.q_proj" for layer in (0, 1)]
    with pytest.raises(Refusal, match="can adapt only down_proj, gate_proj"):
        train(case.config("model.lora={rank: 2, targets: [query]}", "run.dir=other"))


@pytest.mark.parametrize(("name", "ranks"), first_then_long([("plain_text", 1), ("capped_logits", 2)]))
def test_the_output_layer_and_the_embeddings_take_pefts_step(cases, name, ranks):
    case, lora = cases[name], "model.lora={rank: 2, targets: [q_proj, lm_head, embed_tokens], merge: false}"
    settings = lora, "model.config.tie_word_embeddings=false", "batch.size=14", "data.eval=null"
    train(case.config(*settings, "optim.lr=0", "run.dir=start"))
    base = case.initial()
    base.lm_head.weight, base.config.tie_word_embeddings = torch.nn.Parameter(base.lm_head.weight.clone()), False
    start, expected = vector(base), peft.PeftModel.from_pretrained(base, "start/model", is_trainable=True)
    case.mean_loss(expected, case.train).backward()
    torch.optim.SGD(expected.parameters(), 5).step()
    train(
        case.config(
            *settings, "optim.lr=5", "model.lora.merge=true", f"memory.shard={'full' if ranks > 1 else 'none'}"
        ),
        ranks,
    )
    merged, exported = expected.merge_and_unload(), case.load("run/model")
    assert (vector(exported) - vector(merged)).norm() < 1e-4 * (vector(merged) - start).norm()
    for layer in "lm_head", "model.embed_tokens":
        assert not vector(exported.get_submodule(layer)).equal(vector(case.initial().get_submodule(layer)))


def test_tied_layers_and_adapters_that_are_never_called_are_refused(cases):
    with pytest.raises(Refusal, match="lm_head is tied to transformer.wte.*tie_word_embeddings=false"):
        train(cases["answers"].config("model.lora={rank: 2, targets: [lm_head]}"))
    settings = f"model.name={tiny.speech('wavlm', transformers.WavLMConfig)}", "model.lora.rank=2"
    with pytest.raises(Refusal, match="adapters on k_proj, out_proj, q_proj, v_proj would get no gradient") as refusal:
        train(cases["ctc_group_norm"].config(*settings))
    assert len(train(cases["ctc_group_norm"].config(*settings, str(refusal.value).rpartition("Set ")[2][:-1]))) == 2


@pytest.mark.long
def test_adapters_ask_the_hub_for_no_kernel(cases):
    """bitsandbytes, which peft imports, asks for one on a processor with bf16."""
    pytest.importorskip("bitsandbytes")
    Path("sitecustomize.py").write_text(
        "import pathlib, kernels\nkernels.get_kernel = lambda *_, **__: pathlib.Path('asked').touch()\n"
    )
    env = os.environ | {"PYTHONPATH": os.pathsep.join([".", os.environ["PYTHONPATH"]])}
    result = cli("train", cases["classification"].file("model.lora.rank=2", "run.steps=1"), env=env)
    assert (result.returncode, Path("asked").exists()) == (0, False)
