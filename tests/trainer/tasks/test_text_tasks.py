import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch
import transformers
from sklearn.metrics import f1_score

from samestep.configs.errors import Refusal
from samestep.data.sources.prepared import TableSource
from samestep.trainer.tasks import create_task
from support import tiny
from support.cases import next_token_loss
from support.ranks import evaluate, lines, predict, train

pytestmark = pytest.mark.usefixtures("untraced")


def labelled(name, labels):
    return tiny.write_table(name, [{"text": f"cat {at}", "label": label} for at, label in enumerate(labels)])


def saved_labels():
    return list(json.loads(Path("run/model/config.json").read_text())["id2label"].values())


def test_scores_and_predictions_are_those_of_plain_transformers_on_any_ranks(cases):
    case = cases["classification"]
    config = case.config()
    train(config)
    pipeline = transformers.pipeline("text-classification", "run/model", device="cpu")
    expected, truth = (
        [pipeline(row["text"])[0]["label"] for row in case.eval],
        [row["label"] for row in case.eval],
    )
    for ranks in 1, 2, 3, 4:
        scores = evaluate(config, ranks)
        assert scores["accuracy"] == sum(map(str.__eq__, expected, truth)) / 11
        assert scores["f1"] == f1_score(truth, expected, average="macro")
        assert (scores["count"], scores["loss"]) == (11, pytest.approx(case.reference[2], rel=1e-5))
    assert [record["step"] for record in lines("run/metrics.jsonl") if "eval/loss" in record] == [2] * 5
    unlabelled = tiny.write_table("test.csv", [{"text": row["text"]} for row in case.eval])
    assert predict(case.config(f"data.test={unlabelled}"), ranks=3) == expected


def test_fewer_eval_rows_than_ranks_are_scored_exactly(cases):
    case = cases["answers"]
    scores = evaluate(case.config("data.max_rows.eval=3"), ranks=4)
    expected = case.mean_loss(case.initial(), case.eval[:3])
    assert (scores["count"], scores["perplexity"]) == (3, pytest.approx(expected.exp().item(), rel=1e-5))


@pytest.mark.long
@pytest.mark.parametrize(
    ("labels", "mapping"),
    [
        (["c", "A", "c"], ["a", "b", "c"]),  # the model's own cover them
        (["2", "0", "1"], ["a", "b", "c"]),
        (["yes", "no", "maybe", "no"], ["maybe", "no", "yes"]),
        (["10", "2", "5", "1"], ["1", "2", "5", "10"]),
        (["0.5", "2", "1"], ["value"]),
    ],
)
def test_the_label_mapping_is_saved_with_the_model(cases, labels, mapping):
    file = labelled("mine.csv", labels)
    train(cases["classification"].config(f"data.train={file}", f"data.eval={file}"), ranks=2)
    assert saved_labels() == mapping


def test_a_model_without_a_head_gets_one(cases):
    train(cases["classification"].config(f"model.name={tiny.bert('bare', labels='xy', head=False)}"))
    assert saved_labels() == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("data.eval=unseen.csv", r"unseen.csv:3 has the label 'd'"),
        ("data.input=txt", r"no column 'txt'.*Did you mean text"),
        ("data.target=class", r"no column 'class'"),
        ("data.train=none.csv", "no file none.csv"),
        ("model.config.num_hidden_layers=1e1", "'num_hidden_layers' expected int.*Set it right in model.config"),
        ("model.config.layer_norm_eps=0", "'layer_norm_eps' expected float.*Set it right in model.config"),
        ("model.config.hidden_dropout=0", r"Did you mean model.config.hidden_dropout_prob\?"),
        ("model.train_only=[clasifier]", "Did you mean classifier"),
        ("options.regresion=true", r"Did you mean options.regression\?"),
        ("eval.best=wer", "the metrics are loss, accuracy, f1"),
        ("task=clasification", r"Did you mean classification\?"),
    ],
)
def test_mistakes_are_refused_before_training(cases, override, said):
    labelled("unseen.csv", ["a", "d"])
    with pytest.raises(Refusal, match=said):
        train(cases["classification"].config(override))
    assert not Path("run/checkpoints").exists()


def test_every_format_gives_the_same_examples(cases):
    case = cases["classification"]
    Path("a.json").write_text(json.dumps(case.train))
    Path("a.tsv").write_text("text\tlabel\n" + "".join(f"{row['text']}\t{row['label']}\n" for row in case.train))
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(case.train), "a.parquet")
    expected = create_task(case.config()).dataset("train")
    for file in "a.json", "a.tsv", "a.parquet", tiny.write_table("a.jsonl", case.train):
        dataset = create_task(case.config(f"data.train={file}")).dataset("train")
        assert dataset.facts["fingerprint"] == expected.facts["fingerprint"]
        assert dataset[13]["input_ids"].tolist() == expected[13]["input_ids"].tolist()


def test_rows_are_encoded_once_and_again_after_an_edit(cases, monkeypatch):
    config = cases["classification"].config(f"data.train={labelled('mine.csv', 'abc')}")
    assert create_task(config).dataset("train").column("label") == [0, 1, 2]
    with monkeypatch.context() as patch:
        patch.setattr(type(create_task(config)), "encode", None.__class__)
        assert len(create_task(config).dataset("train")) == 3
    labelled("mine.csv", "cba")
    assert create_task(config).dataset("train").column("label") == [2, 1, 0]


@pytest.mark.parametrize("name", ["answers", "plain_text", "chat"])
def test_predict_returns_the_greedy_continuation_of_each_row_alone(cases, name):
    case = cases[name]
    train(case.config())
    model, words = case.load("run/model"), transformers.AutoTokenizer.from_pretrained("run/model")

    def alone(row):
        if name == "chat":
            ids = words.apply_chat_template(row["messages"][:-1], add_generation_prompt=True)["input_ids"]
        else:
            ids = words(row["text"] + "\n" * (name == "answers")).input_ids
        output = model.generate(torch.tensor([ids]), max_new_tokens=6)
        return words.decode(output[0, len(ids) :], skip_special_tokens=True)

    assert predict(case.config(), ranks=2) == [alone(row) for row in case.eval]


def test_a_trained_answer_ends_by_itself(cases):
    file = tiny.write_table("one.csv", [{"text": "cat", "label": "ok"}])
    overrides = (
        f"data={{train: {file}, test: {file}, eval: null}}",
        "run.steps=40",
        "optim={name: adamw, lr: 0.01}",
    )
    train(cases["answers"].config(*overrides))
    assert predict(cases["answers"].config(*overrides)) == ["ok"]


def test_a_long_prompt_leaves_room_for_the_answer(cases):
    file = tiny.write_table("long.csv", [{"text": "x" * 100, "label": "yes"}])
    dataset = create_task(cases["answers"].config(f"data.train={file}", "data.max_length=16")).dataset("train")
    assert dataset.index[:, :3].tolist() == [[15, 4, 0]]
    assert dataset[0]["labels"][-1] == 1
    assert TableSource(dataset, "train", 1).notes.truncated == 1


def test_a_long_document_is_trained_in_full_with_each_token_once(cases):
    case, text = cases["plain_text"], "a red cat sits here now"
    file = tiny.write_table("long.csv", [{"text": text}])
    (report,) = train(case.config(f"data={{train: {file}, max_length: 10}}", "options.split_long=true"))
    words = transformers.AutoTokenizer.from_pretrained(case.settings["model"]["name"])
    pieces = [("a red cat", 1), ("t sits he", 2), ("ere now</s>", 2)]
    sums, counts = zip(
        *(next_token_loss(case.initial(), words(p).input_ids, first) for p, first in pieces), strict=True
    )
    assert sum(counts) == len(text) + 1
    assert report.loss == pytest.approx(sum(sums).item() / sum(counts), rel=1e-5)
    with pytest.raises(Refusal, match="split_long is for plain text"):
        train(cases["answers"].config("options.split_long=true", "run.dir=other"))
