"""The balancing loss of a mixture of experts, against transformers with the whole step in one pass."""

import re

import pytest
import torch
import transformers

import samestep
from support import tiny
from support.cases import vector
from support.families import PAIRS, TOO_BIG_OR_BROKEN, config_of
from support.jobs import JOBS
from support.ranks import lines, predict, train

KIND = transformers.AutoModelForCausalLM
FAMILIES = [
    family
    for task, family in PAIRS
    if task == "causal_lm" and family not in TOO_BIG_OR_BROKEN
    if hasattr(transformers.CONFIG_MAPPING[family], "output_router_logits")
]


@pytest.mark.parametrize(
    "family",
    [
        pytest.param(
            family,
            marks={"qwen3_moe": [], "deepseek_v3": [], "jetmoe": pytest.mark.long}.get(family, pytest.mark.exhaustive),
        )
        for family in FAMILIES
    ],
)
def test_it_is_the_models_own_or_a_warning_says_that_there_is_none(cases, family, capsys):
    case, config = cases["plain_text"], config_of("causal_lm", family)
    config.update({"output_router_logits": True, "router_aux_loss_coef": 0.5, "aux_loss_coef": 0.5})
    words = tiny.tokenizer("<s> $A")
    expected = KIND.from_pretrained(tiny.save("given", KIND, config, words), use_kernels=False)
    train(settings := case.config("model.name=given", "batch={size: 14, micro: 3}", "data.max_rows={eval: 2, test: 2}"))
    inputs = words([row["text"] + "</s>" for row in case.train], padding=True, return_tensors="pt")
    output = expected(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100))
    has_none = getattr(output, "aux_loss", None) is None or family == "doge"
    assert ("no load-balancing loss is trained" in capsys.readouterr().out) == has_none
    if has_none:
        return
    start = vector(expected)
    output.loss.backward()
    torch.optim.SGD(expected.parameters(), case.lr).step()
    assert (vector(KIND.from_pretrained("run/model")) - vector(expected)).norm() < 1e-4 * (
        vector(expected) - start
    ).norm()
    record = lines("run/metrics.jsonl")[0]
    assert record["train/balancing_loss"] == pytest.approx(output.aux_loss.item(), rel=1e-5)
    assert record["train/loss"] == pytest.approx(output.loss.item() - 0.5 * output.aux_loss.item(), rel=1e-5)
    assert len(predict(settings)) == 2


@pytest.mark.long
def test_experts_that_drop_tokens_get_a_warning_whose_advice_makes_the_step_exact(capsys):
    job = JOBS["seq2seq"]("nllb-moe")
    expected, stock = job.load("given"), transformers.AutoConfig.from_pretrained("given")
    start = vector(expected)
    job.step(expected)
    stock.update({"expert_capacity": 64, "moe_eval_capacity_token_fraction": 1.0})
    stock.save_pretrained("given")

    def error(run, *overrides):
        samestep.train(job.settings(), "data.eval=null", f"run.dir={run}", *overrides)
        return torch.dist(vector(job.load(f"{run}/model")), vector(expected)) / torch.dist(vector(expected), start)

    assert error("stock") > 1e-3
    said = capsys.readouterr().out
    assert "THE STEP DEPENDS ON HOW THE BATCH IS CUT" in said
    assert error("advised", *re.findall(r"model\.config\.\w+=\d+(?:\.\d)?", said)) < 1e-4
    assert "THE STEP DEPENDS" not in capsys.readouterr().out
