"""Several labels for a row, and class weights."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from samestep import Refusal
from samestep.trainer.tasks import create_task
from support import tiny
from support.ranks import evaluate, predict, train

WANTED = [[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1]]


def task_of(case, cells, *overrides, suffix="csv"):
    file = tiny.write_table(f"rows.{suffix}", [{"text": "cat", "label": cell} for cell in cells])
    return create_task(case.config(f"data.train={file}", *overrides))


@pytest.mark.parametrize(
    ("cells", "suffix", "asked"),
    [
        ([["x", "z"], ["y"], [], ["z", "y", "x"]], "jsonl", "auto"),
        ([["x", "z"], ["y"], [], ["z", "y", "x"]], "csv", "auto"),
        ([[3, 27], [10], [], [3, 10, 27]], "jsonl", "auto"),
        (["[ 3 27]", "[10]", "[]", "[ 3 10 27]"], "csv", "auto"),
        (["3,27", "10", "", "3,10,27"], "csv", "auto"),
        (WANTED, "jsonl", "auto"),
        ([[float(flag) for flag in row] for row in WANTED], "csv", "auto"),
        (["x, y;z", "y", "", "z | y|x, y"], "csv", "true"),
        (["x,z", "y", "", "x, y, z"], "csv", "true"),
    ],
)
def test_lists_of_labels_as_people_write_them(cases, cells, suffix, asked):
    task = task_of(cases["classification"], cells, f"options.multi_label={asked}", suffix=suffix)
    assert task.dataset("train").column("label") == WANTED


def test_a_cell_that_may_list_labels_is_not_taken_for_a_number(cases):
    case, cells = cases["classification"], ["1,2", "0", "0,2", "1"]
    with pytest.raises(Refusal, match="'0,2' may list two labels.*options.multi_label=true or options.regression=true"):
        task_of(case, cells).dataset("train")
    assert task_of(case, cells, "options.regression=true").dataset("train").column("label") == [1.2, 0, 0.2, 1]
    assert task_of(case, cells, "options.multi_label=true").dataset("train").column("label")[0] == [0, 1, 1]
    assert task_of(case, ["3,5", "4", "2,5"]).dataset("train").column("label") == [3.5, 4, 2.5]


def test_classes_that_look_like_lists_are_asked_about(cases):
    case = cases["classification"]
    with pytest.raises(Refusal, match="'x;y' may list several classes"):
        task_of(case, ["x;y", "y"]).dataset("train")
    assert task_of(case, ["arts, culture", "sport"]).model_config.id2label == {0: "arts, culture", 1: "sport"}


def logits_of(case, folder):
    words = transformers.AutoTokenizer.from_pretrained(folder)
    return case.load(folder)(**words([row["text"] for row in case.eval], padding=True, return_tensors="pt")).logits


def test_several_labels_are_weighted_scored_and_exported(cases):
    case = cases["multi_label"]
    scores = train(config := case.config("options.class_weights=balanced"))[-1].scores
    seen, truth = (torch.tensor([[c in r["label"] for c in "abc"] for r in rows]) for rows in (case.train, case.eval))
    logits, weights = logits_of(case, "run/model"), (~seen).sum(0) / seen.sum(0)
    loss, guesses = F.binary_cross_entropy_with_logits(logits, truth.float(), pos_weight=weights), logits > 0
    f1, micro = (metrics.f1_score(truth, guesses, average=kind) for kind in ("macro", "micro"))
    expected = {"loss": loss.item(), "accuracy": metrics.accuracy_score(truth, guesses), "f1": f1, "micro_f1": micro}
    assert scores == pytest.approx(expected | {"count": 11}, rel=1e-5)
    assert predict(config) == [[name for name, is_on in zip("abc", row, strict=True) if is_on] for row in guesses]
    assert json.loads(Path("run/model/config.json").read_text())["problem_type"] == "multi_label_classification"


def test_balanced_weights_are_scikit_learns_and_stay_with_the_run(cases):
    case = cases["classification"]
    train(case.config("options.class_weights=balanced", "data.max_rows.train=4"))
    weights = compute_class_weight("balanced", classes=np.array([*"abc"]), y=[row["label"] for row in case.train[:4]])
    truth = torch.tensor(["abc".index(row["label"]) for row in case.eval])
    loss = F.cross_entropy(logits_of(case, "run/model"), truth, torch.tensor(weights).float()).item()
    assert evaluate(case.config("options.class_weights=balanced", "data.train=null"))["loss"] == pytest.approx(
        loss, rel=1e-5
    )


@pytest.mark.parametrize(("weights", "said"), [("{d: 2}", "'d', which is not one of"), ("{a: -1}", "a weight is 0")])
def test_wrong_class_weights_are_refused(cases, weights, said):
    with pytest.raises(Refusal, match=said):
        train(cases["classification"].config(f"options.class_weights={weights}"))


def test_a_stray_list_or_a_multi_label_head_does_not_make_data_multi_label(cases):
    case = cases["classification"]
    assert task_of(case, ["x, y", "z", "[]"]).dataset("train").column("label") == [1, 2, 0]
    with pytest.raises(Refusal, match="is a list, but most are not"):
        task_of(case, ["x", "y", ["x", "y"]], suffix="jsonl").dataset("train")
    head = "model.config.problem_type=multi_label_classification"
    assert task_of(case, ["a", "c"], head).dataset("train").column("label") == [0, 2]
    assert task_of(case, ["0.5", "1.75"], head).dataset("train").column("label") == [0.5, 1.75]
    assert task_of(case, ["a;c", "b"], head).dataset("train").column("label") == WANTED[:2]


@pytest.mark.parametrize(
    ("name", "order"), [("classification", "[c, a, b]"), ("token_classification", "[I-X, O, B-X]")]
)
def test_a_trained_head_keeps_each_class_when_they_are_put_in_another_order(cases, name, order):
    case = cases[name]
    found = evaluate(case.config(f"options.labels={order}"))
    assert found["loss"] == pytest.approx(case.mean_loss(case.initial(), case.eval).item(), rel=1e-5)


def test_numbered_classes_take_their_weights_without_quotes(cases):
    task = task_of(cases["classification"], ["0", "1"], "options.class_weights={1: 5}")
    assert task.model_config.class_weights == [1, 5]


def test_a_reranker_keeps_its_head_and_takes_binary_cross_entropy(cases):
    case = cases["pair_regression"]
    rows = [row | {"label": at % 2} for at, row in enumerate(case.train)]
    file, words = (
        tiny.write_table("rows.csv", rows),
        transformers.AutoTokenizer.from_pretrained(case.settings["model"]["name"]),
    )

    def logits(model):
        return torch.cat([model(**words(row["a"], row["b"], return_tensors="pt")).logits[0] for row in rows])

    expected, labels = case.initial(), torch.arange(len(rows)) % 2.0
    (loss := F.binary_cross_entropy_with_logits(logits(expected), labels)).backward()
    torch.optim.SGD(expected.parameters(), case.lr).step()
    config = case.config(f"data={{train: {file}, eval: {file}, test: {file}}}", "batch.size=14")
    assert evaluate(config)["loss"] == pytest.approx(loss.item(), rel=1e-5)
    (report,) = train(config)
    assert case.error(expected=expected) < 1e-5
    chances = logits(expected).sigmoid().tolist()
    assert predict(config) == pytest.approx(chances, rel=1e-5)
    assert report.scores["average_precision"] == pytest.approx(metrics.average_precision_score(labels, chances))
