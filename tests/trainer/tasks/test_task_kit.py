"""A user's task on samestep.tasks, as the manual prints it."""

import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers

from samestep.configs import Refusal
from samestep.launch.check import check
from samestep.tasks import HuggingFaceTask
from support import tiny
from support.cases import vector
from support.ranks import predict, train
from support.scripts import before_and_after
from support.toy import toy

KIND = transformers.AutoModelForSequenceClassification
TEXTS, TAGS = tiny.sentences(12, 0), ["a", "b;c", "a;c"] * 4


@pytest.fixture
def config(monkeypatch):
    Path("multi_label.py").write_text(before_and_after("task-kit.md")[0])
    monkeypatch.delitem(sys.modules, "multi_label", raising=False)
    file = tiny.write_table("rows.csv", [{"text": text, "label": tags} for text, tags in zip(TEXTS, TAGS, strict=True)])
    settings = "task=multi_label.py:MultiLabel", f"model.name={tiny.bert(Path('given'))}", "run.steps=1"
    data = f"data={{train: {file}, eval: {file}, test: {file}}}"
    return lambda *overrides: toy(*settings, data, "optim={name: sgd, lr: 0.5, clip: null}", *overrides)


def own_loss(model):
    words = transformers.AutoTokenizer.from_pretrained("given")
    targets = torch.tensor([[float(name in tags) for name in "abc"] for tags in TAGS])
    losses = (
        model(**words(text, return_tensors="pt"), labels=row[None]).loss
        for text, row in zip(TEXTS, targets, strict=True)
    )
    return sum(losses) / len(TEXTS)


def test_it_takes_the_models_own_step_and_exports(config):
    (report,) = train(config("eval.best=exact_match"), 2)
    start, expected = (KIND.from_pretrained("given", problem_type="multi_label_classification") for _ in range(2))
    own_loss(expected).backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    exported = KIND.from_pretrained("run/model")
    assert (vector(exported) - vector(expected)).norm() < 1e-5 * (vector(expected) - vector(start)).norm()
    assert report.scores["loss"] == pytest.approx(own_loss(exported).item(), rel=1e-5)
    right = [";".join(guess) == tags for guess, tags in zip(predict(config()), TAGS, strict=True)]
    assert report.scores["exact_match"] == sum(right) / 12


def test_it_takes_lora_and_is_planned_without_its_weights(config):
    (report,) = train(config("model.lora={rank: 2, merge: false}"))
    adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(
        "run/model", problem_type="multi_label_classification"
    )
    assert report.scores["loss"] == pytest.approx(own_loss(adapted).item(), rel=1e-5)
    size = 4 * KIND.from_pretrained("given").num_parameters()
    Path("given/model.safetensors").unlink()
    facts = check(config("run.dir=new"), 1, 1)
    assert (facts["memory"]["gradients"], facts["memory"]["rough"], facts["data"]["train"]["rows"]) == (size, False, 12)


def test_bad_rows_are_named_and_an_edit_of_the_task_encodes_again(config):
    other = tiny.write_table("other.csv", [{"text": "cat", "label": "a"}, {"text": "dog", "label": "z"}])
    with pytest.raises(Refusal, match="other.csv:3 has the tag 'z'"):
        check(config(f"data.eval={other}"), 1, 1)
    task = Path("multi_label.py")
    task.write_text(task.read_text().replace("length=len(ids)", "length=777"))
    del sys.modules["multi_label"]
    assert check(config(), 1, 1)["data"]["train"]["length"]["min"] == 777


@pytest.mark.parametrize("has_head", [True, False])
def test_under_lora_a_language_models_head_trains_only_if_it_is_new(has_head):
    class Masked(HuggingFaceTask):
        auto_class = transformers.AutoModelForMaskedLM

    tiny.bert(Path("given"))
    if has_head:
        Masked.auto_class.from_pretrained("given").save_pretrained("given")
    model = Masked(toy("model={name: given, lora: {rank: 2}}")).model()
    assert model.cls.predictions.transform.LayerNorm.weight.requires_grad != has_head
