import re
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from support.ranks import lines, train
from support.toy import Net, Toy, toy

CARD = Path("run/model/README.md")


def loaded_as_the_card_says(**names):
    (code,) = re.findall(r"```python\n(.*?)```", CARD.read_text(), re.S)
    exec(code.replace("folder = ...", "folder = 'run/model'"), names)
    return names["model"]


@pytest.mark.parametrize("settings", [[], ["model.lora={rank: 2, merge: false}"]], ids=["whole", "adapter"])
def test_it_has_the_task_the_settings_and_the_metrics_and_its_code_loads_the_model(cases, settings):
    config = cases["classification"].config("data.prefix=private words ", *settings)
    train(config)
    card, text = ModelCard.load(CARD), CARD.read_text()
    assert card.data.pipeline_tag == "text-classification"
    assert f"| `loss` | {lines('run/metrics.jsonl')[-1]['eval/loss']:.6g} |" in text
    assert f"| `optim.lr` | {config.optim.lr} |" in text
    assert not re.search(rf"private|/tmp|{Path(config.data.train).name}|{Path(config.model.name).name}/", text)
    own = loaded_as_the_card_says().state_dict().values()
    for tensor in load_file(next(CARD.parent.glob("*.safetensors"))).values():
        assert any(torch.equal(tensor, each) for each in own)


def test_a_users_own_card_stays_and_ours_follows_the_export():
    train(toy("run.steps=2"), 1, Toy)
    assert torch.equal(
        loaded_as_the_card_says(model=Net(0)).head.bias, load_file("run/model/model.safetensors")["head.bias"]
    )
    train(toy("run.steps=3"), 1, Toy)
    assert "step 3 of 3" in CARD.read_text()
    CARD.write_text("Mine")
    for steps in 4, 5:
        train(toy(f"run.steps={steps}"), 1, Toy)
    assert (CARD.read_text(), len(list(CARD.parent.glob("README*")))) == ("Mine", 1)
