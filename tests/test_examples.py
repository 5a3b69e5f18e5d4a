"""The manual's examples, run as they are printed."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from support import tiny
from support.ranks import first_then_long, lines, run_main
from support.scripts import DOCS, assert_exported, before_and_after, run_script, under_torchrun

#: For each page, what it draws, and something that is not random to take its place.
DRAWS = {
    "lightning": {},
    "gan": {"torch.randn(len(real), 4, device=real.device)": "(9 * real).sin().repeat(1, 2)"},
    "diffusion": {
        "torch.randn_like(clean)": "(99 * clean).sin()",
        "torch.randint(1000, (len(clean),), device=clean.device)": "(999 * clean[:, 0, 0, 0].abs()).long()",
    },
    "distillation": {".train()": ""},
}


@pytest.fixture
def arguments(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", lambda *_: None)
    torch.save(torch.rand(24, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * 2 - 1, "images.pt")
    Path("texts.txt").write_text("\n".join(f"{'a text ' * (at % 5)}number {at}" for at in range(24)))
    for name, spread in ("teacher", 0.5), ("student", 0.02):
        kind, config = (
            transformers.BertForSequenceClassification,
            transformers.AutoConfig.from_pretrained(tiny.bert(name)),
        )
        config.update({"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1, "initializer_range": spread})
        kind(config).save_pretrained(name)
    return "teacher", "student", "texts.txt"


def without_draws(page, script):
    for draw, fixed in DRAWS[page].items():
        assert draw in script
        script = script.replace(draw, fixed)
    return script


def trained(script, arguments, ranks, run, *overrides):
    under_torchrun(ranks, lambda: bool(run_script(script, *arguments)), f"run.dir={run}", *overrides)
    return load_file(f"{run}/model/model.safetensors")


@pytest.mark.parametrize("page", DRAWS)
@pytest.mark.parametrize(("ranks", "shard"), first_then_long([(2, "none"), (1, "none"), (3, "full")]))
def test_a_script_ends_as_before_and_draws_what_it_does_on_one_rank(arguments, page, ranks, shard):
    before, after = before_and_after(f"examples/{page}.md")
    cut = f"memory.shard={shard}", "batch.micro=5"
    fixed = trained(without_draws(page, after), arguments, ranks, "fixed", *cut)
    assert_exported("fixed", run_script(without_draws(page, before), *arguments)["model"])
    if DRAWS[page]:
        drawn = trained(after, arguments, ranks, "drawn", *cut)
        torch.testing.assert_close(drawn, trained(after, arguments, 1, "alone"), rtol=0, atol=1e-5)
        assert max((drawn[name] - fixed[name]).abs().max() for name in fixed) > 1e-4


@pytest.mark.long
def test_the_tutorial(capsys):
    page = (
        (DOCS / "tutorial.md").read_text("utf-8").replace("sentence-transformers/all-MiniLM-L6-v2", tiny.bert("bert"))
    )
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.S):
        if kind == "yaml":
            with Path("tickets.yaml").open("a") as file:
                file.write(block)
        elif kind == "python":
            run_script(block)
        for words in (shlex.split(line, comments=True) for line in block.splitlines() if line.startswith("samestep ")):
            assert run_main(*(word for word in words[1:] if word != "--submit")) == 0
    assert re.search("'label': '(account|billing|repair|delivery)'", capsys.readouterr().out)
    one, four = (
        [each["train/loss"] for each in lines(f"runs/{run}/metrics.jsonl") if "train/loss" in each]
        for run in ("tickets", "four")
    )
    assert one and four == pytest.approx(one, rel=1e-5)
