"""The balancing loss of a mixture of experts, against transformers with the whole step in one pass."""

import pytest
import torch
import transformers

from samestep import Refusal
from support import tiny
from support.cases import vector
from support.families import PAIRS, TOO_BIG_OR_BROKEN, config_of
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
def test_it_is_the_models_own_or_the_run_is_refused(cases, family):
    case, config = cases["plain_text"], config_of("causal_lm", family)
    config.update({"output_router_logits": True, "router_aux_loss_coef": 0.5, "aux_loss_coef": 0.5})
    words = tiny.tokenizer("<s> $A")
    expected = KIND.from_pretrained(tiny.save("given", KIND, config, words), use_kernels=False)
    settings = case.config("model.name=given", "batch={size: 14, micro: 3}", "data.max_rows={eval: 2, test: 2}")
    inputs = words([row["text"] + "</s>" for row in case.train], padding=True, return_tensors="pt")
    output = expected(**inputs, labels=inputs.input_ids.masked_fill(inputs.attention_mask == 0, -100))
    has_none = getattr(output, "aux_loss", None) is None or family == "doge"
    if has_none:
        with pytest.raises(Refusal, match="no load-balancing loss would be trained"):
            train(settings)
        return
    train(settings)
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
