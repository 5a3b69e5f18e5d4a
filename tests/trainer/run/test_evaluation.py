"""Named eval sets, and a user's own metrics."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import samestep
from samestep import Refusal
from samestep import tasks as kit
from samestep.launch.check import check
from samestep.trainer.tasks import BUILT_IN, create_task, find
from support import tiny
from support.cases import CASES, EVAL
from support.ranks import evaluate, first_then_long, lines, predict, stop_at, train
from support.toy import Toy, toy

pytestmark = pytest.mark.usefixtures("untraced")

MINE = """
import json

def noted(predictions, rows):
    with open("given.json", "w") as file:
        json.dump([predictions, rows], file, default=lambda image: list(image.tobytes()))
    return {"rows": len(rows)}

def clash(predictions, rows):
    return {"loss": 0}

def bare(predictions, rows):
    return 0.5
"""


@pytest.fixture(autouse=True)
def _mine():
    Path("mine.py").write_text(MINE)


def with_sets(case):
    sets = {"few": case.eval[:4], "other": case.eval[4:]}
    files = ", ".join(f"{name}: {tiny.write_table(f'{name}.jsonl', rows)}" for name, rows in sets.items())
    return sets, f"data.eval={{{files}}}"


@pytest.mark.parametrize(
    ("name", "ranks", "shard"),
    first_then_long(
        [("classification", 2, "full"), ("answers", 3, "none"), ("preference", 1, "none"), ("embedding", 2, "none")]
    ),
)
def test_each_named_set_has_its_own_metrics(cases, name, ranks, shard):
    case = cases[name]
    sets, setting = with_sets(case)
    config = case.config(setting, "eval.best=other/loss", f"memory.shard={shard}")
    scores, records = train(config, ranks)[-1].scores, lines("run/metrics.jsonl")
    again = evaluate(config)
    for own, rows in sets.items():
        expected = pytest.approx(case.mean_loss(case.reference[0], rows).item(), rel=1e-5)
        assert [scores[f"{own}/loss"], again[f"{own}/loss"]] == [expected] * 2
        assert [record[key] for record in records if (key := f"eval/{own}/loss") in record] == [expected]
        assert scores[f"{own}/count"] == len(rows)
    assert name != "classification" or Path("run/samples.json").exists()
    assert all(key.startswith(("eval/few/", "eval/other/", "step", "time")) for key in lines("run/metrics.jsonl")[-1])


def test_any_set_may_choose_the_best_step_across_a_resume():
    class Sides(Toy):
        """Of the two sets, one gets worse as the other gets better."""

        def dataset(self, split):
            rows = super().dataset(split)
            is_flipped = split == "eval" and self.config.data.eval == "flipped"
            return rows and [row | {"sign": -1 if is_flipped else 1} for row in rows]

        def loss(self, model, batch):
            return (batch["sign"] * model.head.bias.sum()).sum() + 0 * super().loss(model, batch)

    for best, step in ("same", 6), ("flipped", 1):
        sets = "data.eval={same: same, flipped: flipped}"
        config = toy(sets, f"eval={{best: {best}/loss, every: 1}}", f"run={{dir: {best}, steps: 6}}")
        stop_at(3, config, 1, Sides)
        train(config, 2, Sides)
        assert json.loads(Path(best, "model/samestep.json").read_text())["step"] == step


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("eval.best=loss", "the metrics are few/loss"),
        ("eval.best=othr/f1", "Did you mean other/f1"),
        ("data.eval={a/b: few.jsonl}", "Name each with letters"),
        ("eval.metrics=[mine.py:notd]", "Did you mean noted"),
        ("eval.metrics=[accuracy]", "takes functions"),
    ],
)
def test_mistakes_are_refused_before_training(cases, setting, said):
    case = cases["classification"]
    with pytest.raises(Refusal, match=said):
        check(case.config(with_sets(case)[1], setting), 1, 1)


FIRST = ["answers", "classification"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in FIRST else pytest.mark.long)
        for name in CASES
        if name in (*FIRST, "chat", "t5", "whisper", "preference", "vision_lm", "image_classification", "masked_lm")
        or name in ("ctc_layer_norm", "token_classification", "audio_classification")
    ],
)
def test_a_metric_gets_the_files_rows_and_what_predict_gives_for_them(cases, name):
    case = cases[name]
    config = case.config("eval={metrics: [mine.py:noted], best: rows}", "data.max_target_length=6")
    assert train(config, 2)[-1].scores["rows"] == EVAL
    predictions, rows = json.loads(Path("given.json").read_text())
    if name != "image_classification":  # whose rows are files in folders
        assert rows == case.eval
    if name != "masked_lm":  # whose test rows bring their own masks
        assert predictions == predict(config)
    else:
        assert all(truth in row["text"] for pairs, row in zip(predictions, rows, strict=True) for _, truth in pairs)
    assert len(predictions) == EVAL


def test_rows_that_share_a_line_are_told_apart_past_a_bad_one(cases):
    case = cases["classification"]
    Path("line.json").write_text(json.dumps([case.eval[0], {"label": "a"}, *case.eval[1:]]))
    train(case.config("eval.metrics=[mine.py:noted]", "data={eval: line.json, skip_bad: true}"))
    assert json.loads(Path("given.json").read_text())[1] == case.eval


def test_dropout_does_not_slow_the_generating_for_a_metric(cases, capsys):
    settings = "eval.metrics=[mine.py:noted]", "model.lora={rank: 2, dropout: 0.5}", "data.max_target_length=2"
    train(cases["answers"].config(*settings, "run.steps=2", "eval.every=1", "model.config.attn_pdrop=0.5"))
    assert "goes alone" not in capsys.readouterr().out


def test_the_metric_that_chooses_the_best_may_not_change_for_a_resume(cases):
    config = cases["classification"].config("eval={metrics: [mine.py:noted], best: rows}", "run.steps=2")
    train(config)
    Path("mine.py").write_text(MINE.replace("len(rows)", "-len(rows)"))
    with pytest.raises(Refusal, match="the module mine_* has changed"):
        train(replace(config, run=replace(config.run, steps=3)))


def test_a_subclass_whose_loss_begins_to_mix_rows_is_noticed(cases):
    class Mixing(kit.Classification):
        step = 0

        def after_step(self, model, step):
            self.step = step

        def loss(self, model, batch):
            return super().loss(model, batch) ** (2 if self.step >= 7 else 1)

    with pytest.raises(Refusal, match="would depend on how the batch is cut"):
        train(cases["classification"].config("run.steps=9", "optim.lr=0.001"), task=Mixing)


def test_a_subclass_is_evaluated_on_its_own_loss(cases):
    class Double(kit.Classification):
        def loss(self, model, batch):
            return 2 * super().loss(model, batch)

    case = cases["classification"]
    score = train(case.config(), task=Double)[-1].scores["loss"]
    assert score == pytest.approx(2 * case.mean_loss(case.load("run/model"), case.eval).item(), rel=1e-5)


def test_a_subclass_whose_loss_is_a_mean_is_refused(cases):
    class Mean(kit.CausalLM):
        def loss(self, model, batch):
            return super().loss(model, batch) / len(batch[1]["ids"])

    with pytest.raises(Refusal, match="a mean, but has to be a sum"):
        train(cases["answers"].config(), task=Mean)


def test_held_out_rows_are_those_of_the_training_file(cases):
    case = cases["answers"]
    train(case.config("eval.metrics=[mine.py:noted]", "data={eval: null, holdout: 3, max_target_length: 2}"))
    _, rows = json.loads(Path("given.json").read_text())
    assert len(rows) == 3 and all(row in case.train for row in rows)


@pytest.mark.parametrize(("function", "said"), [("clash", "a name of its own"), ("bare", "numbers by name")])
def test_what_a_metric_returns_is_checked_before_step_1(cases, function, said):
    with pytest.raises(Refusal, match=said):
        train(cases["classification"].config(f"eval.metrics=[mine.py:{function}]"))
    assert not Path("run/checkpoints").exists()


def test_a_subclass_of_a_built_in_task_may_add_metrics_and_keeps_its_shortcuts(cases):
    class Counting(kit.CausalLM):
        def metrics(self, predictions, dataset):
            return {"characters": sum(map(len, predictions))}

    class Changed(Counting):
        def loss(self, model, batch):
            return 2 * super().loss(model, batch)

    config = cases["answers"].config("data.max_target_length=4", "eval.best=characters")
    assert train(config, task=Counting)[-1].scores["characters"] == sum(map(len, predict(config, task=Counting)))
    assert cases["answers"].error() < 1e-5
    assert [bool(create_task(config, kind).model_key()) for kind in (Counting, Changed)] == [True, False]


def test_each_built_in_task_can_be_imported_by_its_class():
    assert all(getattr(samestep.tasks, find(name).__name__) is find(name) for name in BUILT_IN)
