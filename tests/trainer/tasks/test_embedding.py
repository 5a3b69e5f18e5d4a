"""Against sentence-transformers, whose files the task reads and writes."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from samestep import Refusal
from samestep.launch.check import check
from samestep.trainer.tasks import create_task
from support import tiny
from support.cases import vector
from support.ranks import evaluate, first_then_long, predict, train

pytestmark = pytest.mark.usefixtures("untraced")

library = pytest.importorskip("sentence_transformers")
evaluation, losses, modules = (
    pytest.importorskip(f"sentence_transformers.sentence_transformer.{name}")
    for name in ("evaluation", "losses", "modules")
)


def published(case, pooling="mean", dense=False, **settings):
    encoder = modules.Transformer(case.settings["model"]["name"], max_seq_length=24)
    torch.manual_seed(0)
    width = 32 * (1 if isinstance(pooling, str) else len(pooling))
    layers = [modules.Dense(width, 8), modules.Dense(8, 8, False, torch.nn.Identity()), modules.Normalize()]
    parts = [encoder, modules.Pooling(32, pooling_mode=pooling), *(layers if dense else [])]
    library.SentenceTransformer(modules=parts, device="cpu", **settings).save("given", create_model_card=False)
    return library.SentenceTransformer("given", device="cpu")


def their_loss(model, rows, prompts=("", "")):
    columns = [model.preprocess([row[name] for row in rows], prompt=p) for name, p in zip("ab", prompts, strict=True)]
    return losses.MultipleNegativesRankingLoss(model)(columns, None)


@pytest.mark.parametrize(
    ("pooling", "dense", "ranks"),
    first_then_long(
        [("mean", True, 2), ("lasttoken", False, 1), (["cls", "max", "weightedmean", "mean_sqrt_len_tokens"], True, 1)]
    ),
)
def test_a_published_model_takes_their_step_and_its_export_loads_there(cases, pooling, dense, ranks):
    case = cases["embedding"]
    expected = published(case, pooling, dense, prompts={"query": "q: ", "document": "d: "})
    start, settings = vector(expected), ("model.name=given", "data.input=[a, b]", "run.steps=1", "batch.size=14")
    (loss := their_loss(expected, case.train, ("q: ", "d: "))).backward()
    # A step of length 1, so that rounding the weights does not hide an error.
    lr = 1 / torch.nn.utils.get_total_norm([p.grad for p in expected.parameters() if p.grad is not None]).item()
    torch.optim.SGD(expected.parameters(), lr).step()
    (report,) = train(case.config(*settings, f"optim.lr={lr}"), ranks)
    exported = library.SentenceTransformer("run/model", device="cpu")
    assert report.loss == pytest.approx(loss.item(), rel=1e-5)
    assert (vector(exported) - vector(expected)).norm() < 1e-5 * (vector(expected) - start).norm()
    theirs = exported.encode_query([row["a"] for row in case.eval])
    np.testing.assert_allclose(predict(case.config(*settings)), theirs, atol=1e-5)


@pytest.mark.parametrize("lora", first_then_long(["{rank: 2, merge: false}", "{rank: 2}", "{}"]))
def test_a_plain_encoder_exports_with_mean_pooling_and_is_scored_as_they_score_it(cases, lora):
    case = cases["embedding"]
    prompts = "data.prefix='ask: '", "options.document_prefix='say: '"
    scores = train(config := case.config(f"model.lora={lora}", *prompts))[-1].scores
    exported = library.SentenceTransformer("run/model", device="cpu")
    assert exported.prompts == {"query": "ask: ", "document": "say: "}
    corpus = {f"{name}{at}": row[name] for at, row in enumerate(case.eval) for name in "bc" if row[name]}
    queries = {str(at): row["a"] for at, row in enumerate(case.eval)}
    evaluator = evaluation.InformationRetrievalEvaluator(
        queries, corpus, {key: {f"b{key}"} for key in queries}, mrr_at_k=[99], accuracy_at_k=[1], write_csv=False
    )
    theirs = evaluator(exported)
    assert (scores["recall@1"], scores["mrr"]) == pytest.approx((theirs["cosine_accuracy@1"], theirs["cosine_mrr@99"]))
    np.testing.assert_allclose(predict(config), exported.encode_query(list(queries.values())), atol=1e-5)


def test_repeated_texts_are_no_negatives(cases):
    case = cases["embedding"]
    rows = [("cat", "meows"), ("kitten", "meows"), ("cat", "purrs"), ("dog", "cat"), ("bird", "sings")]
    negatives = [[3, 4], [2, 3, 4], [3, 4], [0, 1, 2, 4], [0, 1, 2, 3]]
    negatives[0].remove(3), negatives[2].remove(3)  # it is their own text
    file = tiny.write_table("rows.csv", [{"a": a, "b": b} for a, b in rows])
    model = published(case)
    anchors, positives = (model.encode(list(texts), convert_to_tensor=True) for texts in zip(*rows, strict=True))
    scores = 20 * model.similarity(anchors, positives)
    each = [F.cross_entropy(scores[at, [at, *others]], torch.tensor(0)) for at, others in enumerate(negatives)]
    found = evaluate(case.config(f"data={{eval: {file}, input: [a, b]}}"))
    assert found["loss"] == pytest.approx(np.mean(each), rel=1e-5)


def test_what_cannot_be_trained_is_refused(cases):
    case = cases["embedding"]
    with pytest.raises(Refusal, match="ANCHOR, POSITIVE"):
        train(case.config("data.input=a"))
    with pytest.raises(Refusal, match="train.csv:2 .*has nothing in column 'c'"):
        train(case.config("data.input=[a, c]"))
    listed = tiny.write_table("lists.csv", [{"a": "cat", "b": [], "c": ["barks", "sings"]}])
    with pytest.raises(Refusal, match="lists.csv:2 has nothing in column 'b'"):
        train(case.config(f"data.train={listed}"))
    published(case)
    Path("given/modules.json").write_text(json.dumps([{"path": "", "type": "sentence_transformers.models.Router"}]))
    with pytest.raises(Refusal, match="consists of the modules Router"):
        train(case.config("model.name=given"))


@pytest.mark.parametrize(
    ("column", "cell"), [("label", 0), ("label", "false"), ("label", "unrelated"), ("score", "0.04")]
)
def test_a_pair_that_is_labelled_as_no_match_is_refused(cases, column, cell):
    file = tiny.write_table(
        "rows.csv", [{"a": "cat", "b": "meows", column: 1}, {"a": "cat", "b": "barks", column: cell}]
    )
    with pytest.raises(Refusal, match=f"1 bad row:\n  rows.csv:3 is not labelled as a match in column '{column}'"):
        evaluate(cases["embedding"].config(f"data={{eval: {file}, input: [a, b]}}"))


@pytest.mark.parametrize(
    ("file", "settings", "ranks"), [("a.jsonl", ["batch.micro=1"], 2), ("a.csv", ["data.stream=true"], 1)]
)
def test_positives_and_negatives_may_be_lists_of_any_length(cases, file, settings, ranks):
    rows = [
        {"a": "cat", "b": ["meows", "purrs"], "c": ["barks"]},
        {"a": "dog", "b": "howls", "c": []},
        {"a": "bird", "b": ["sings"], "c": ["swims", "digs deep", "roars"]},
    ]
    anchors, texts = (
        ["cat", "cat", "dog", "bird"],
        ["meows", "purrs", "howls", "sings", "barks", "barks", *rows[2]["c"]],
    )
    case, data = cases["embedding"], f"data={{train: {tiny.write_table(file, rows)}, eval: null}}"
    model, words = case.initial(), tiny.tokenizer("<s> $A </s>")

    def embedded(texts):
        return F.normalize(torch.cat([model(words(t, return_tensors="pt").input_ids)[0].mean(dim=1) for t in texts]))

    scores = 20 * embedded(anchors) @ embedded(texts).T
    scores[0, 1] = scores[1, 0] = -torch.inf  # the anchor's other positive
    (loss := F.cross_entropy(scores, torch.arange(4))).backward()
    torch.optim.SGD(model.parameters(), case.lr).step()
    (report,) = train(case.config(data, *settings), ranks)
    assert (report.loss, len(report.rows)) == (pytest.approx(loss.item(), rel=1e-5), 4)
    assert case.error(expected=model) < 1e-4


def test_the_plan_counts_the_loss_over_the_whole_step(cases):
    rows = [{"a": f"a{at}", "b": f"b{at}"} for at in range(2048)]
    config = cases["embedding"].config(
        f"data={{train: {tiny.write_table('a.csv', rows)}, input: [a, b]}}", "batch.size=2048"
    )
    planned, task = check(config, 1, 1)["memory"]["step_loss"], create_task(config)
    with torch.profiler.profile(profile_memory=True) as profile:
        task.step_loss(
            None, (torch.randn(2048, 2, 32, requires_grad=True), torch.arange(1, 4097).view(-1, 2))
        ).backward()
    changes = sorted(
        (event.start_ns(), event.nbytes())
        for event in profile.profiler.kineto_results.events()
        if event.name() == "[memory]"
    )
    assert planned == pytest.approx(max(np.cumsum([size for _, size in changes])), rel=0.1)
