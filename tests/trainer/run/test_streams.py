"""Whole runs on streams, mixtures and steps in tokens. The reference is plain PyTorch on the same rows."""

import gzip
import itertools
import json
import os
import random
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
import transformers

from samestep import Refusal
from samestep.data import cache
from samestep.launch.check import check
from samestep.trainer.checkpoint import manifest
from samestep.trainer.run import commands
from samestep.trainer.run.sources import open_sources
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import create_task
from support import tiny
from support.cases import BATCH, CASES, TRAIN, next_token_loss
from support.ranks import cli, first_then_long, lines, on_ranks, stop_at, train

pytestmark = pytest.mark.usefixtures("untraced")

STEPS, TOKENS = 12, 1500


@pytest.fixture
def mixture(cases):
    """Two sources in three files, whose rows differ in length and say which they are."""
    rows = [{"text": f"{at} {text}", "label": "abc"[at % 3]} for at, text in enumerate(tiny.sentences(740, 5))]
    for name, part in ("big-1.jsonl", rows[:300]), ("big-2.jsonl", rows[300:700]), ("small.csv", rows[700:]):
        tiny.write_table(name, part)
    data = "data={train: [big-*.jsonl, small.csv], weights: [3, 1], eval: null, test: null, stream: true}"
    settings = data, f"batch={{size: null, tokens: {TOKENS}}}", f"run.steps={STEPS}", "optim.lr=0.05"
    return cases["classification"], settings, rows


def rows_of(config):
    """Each step's rows, by their numbers in the texts. Only the order comes from samestep."""
    task, cursor, found = create_task(config), {}, []
    source = open_sources(task, Mesh(), ["train"])["train"]
    for _ in range(config.run.steps):
        examples, cursor = source.next(cursor)
        texts = (
            task.tokenizer.decode(each["input_ids"], skip_special_tokens=True) for each in source.load_all(examples)
        )
        found.append([int(text.split()[0]) for text in texts])
    return found


def plain(case, steps, lr):
    model, losses = case.initial().eval(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=lr)
    for rows in steps:
        optimizer.zero_grad()
        losses.append([float(case.loss(model, row)[0].detach()) for row in rows])
        case.mean_loss(model, rows).backward()
        optimizer.step()
    return model, losses


@pytest.mark.parametrize(
    ("ranks", "more"),
    [
        (2, "data.workers=1"),
        (3, "log.every=5"),
        *(
            pytest.param(*values, marks=pytest.mark.long)
            for values in [(1, "log.every=1"), (2, "memory.shard=full"), (3, "batch.micro=2"), (1, "data.workers=2")]
        ),
        (2, "data.stream=false"),
    ],
)
def test_a_mixture_in_tokens_takes_the_plain_steps(mixture, ranks, more):
    case, settings, rows = mixture
    config = case.config(*settings, more)
    steps, words = rows_of(config), transformers.AutoTokenizer.from_pretrained(config.model.name)
    lengths, order = [len(words(row["text"])["input_ids"]) for row in rows], [row for step in steps for row in step]
    for step, following in itertools.pairwise(steps):
        assert TOKENS - lengths[following[0]] < sum(lengths[row] for row in step) <= TOKENS
    assert max(Counter(row for row in order if row < 700).values()) == 1

    reports = train(config, ranks)
    model, losses = plain(case, [[rows[row] for row in step] for step in steps], 0.05)
    assert case.error(expected=model) < 1e-5
    assert [len(report.rows) for report in reports] == list(map(len, steps))
    record = [record for record in lines("run/metrics.jsonl") if "data/small.csv/loss" in record][-1]
    last, small = record["step"] - 1, sum(row >= 700 for step in steps[: record["step"]] for row in step)
    of_small = [loss for row, loss in zip(steps[last], losses[last], strict=True) if row >= 700]
    assert record["data/small.csv/loss"] == pytest.approx(sum(of_small) / len(of_small), rel=1e-4)
    assert (record["data/small.csv/rows"], record["data/small.csv/epochs"]) == (small, pytest.approx(small / 40))
    assert record["data/big-*.jsonl/rows"] == pytest.approx(3 * small, abs=3)


@pytest.mark.long
def test_killed_in_mid_epoch_on_two_ranks_it_resumes_on_three(mixture):
    case, settings, rows = mixture
    config = case.config(*settings, "checkpoint.every=2")

    def until_killed(place):
        for report in commands.train(config, place):
            if report.step == 7:
                os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(AssertionError):
        on_ranks(2, until_killed)
    assert manifest.saved_steps(Path("run"))[0] in (4, 6)
    assert train(config, 3)[0].step in (5, 7)
    model, _ = plain(case, [[rows[row] for row in step] for step in rows_of(config)], 0.05)
    assert case.error(expected=model) < 1e-5


def test_a_file_that_changed_is_refused_and_one_that_moved_is_not(mixture):
    case, settings, _ = mixture
    stop_at(2, case.config(*settings), task=None)
    before = Path("big-2.jsonl").read_text()
    Path("big-2.jsonl").write_text(before.replace('"555 ', '"556 '))
    with pytest.raises(Refusal, match=r"data\.train: other content"):
        train(case.config(*settings))
    Path("big-2.jsonl").write_text(before)
    Path("small.csv").rename("moved.csv")
    assert train(case.config(*settings, "data.train=[big-*.jsonl, moved.csv]"))[0].step == 3


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "workers"), first_then_long([(2, 1), (1, 0)]))
def test_a_bad_row_in_mid_run_ends_it_after_a_save_and_can_be_skipped(mixture, ranks, workers, capfd):
    case, _, rows = mixture
    tiny.write_table("a.jsonl", [*rows[:330], {"text": "", "label": "a"}, *rows[330:400]])
    data = f"data={{train: a.jsonl, eval: null, test: null, stream: true, shuffle: false, workers: {workers}}}"
    settings = data, "batch.size=40", "run.steps=10", "optim.lr=0.05"
    with pytest.raises(Refusal, match=r"a\.jsonl:331 has nothing(.|\n)*Step 8 is saved"):
        train(case.config(*settings), ranks)
    assert [report.step for report in train(case.config(*settings, "data.skip_bad=true"), ranks)] == [9, 10]
    assert case.error(expected=plain(case, [rows[at : at + 40] for at in range(0, 400, 40)], 0.05)[0]) < 1e-5
    assert [record["data/bad_rows"] for record in lines("run/metrics.jsonl")[-2:]] == [1, 1]
    assert "skipped      1 bad row of data.train" in capfd.readouterr().out


OTHERS = "audio_visual", "preference", "masked_lm"  # the last one's masks follow the rows' numbers, which differ
STREAMED = ["ctc_layer_norm", *(name for name in CASES if name not in ("ctc_layer_norm", *OTHERS))]


@pytest.mark.parametrize("name", first_then_long(STREAMED))
def test_each_task_takes_the_plain_step_on_a_stream_and_no_recording_is_cached(cases, name, monkeypatch):
    case = cases[name]
    monkeypatch.setenv("SAMESTEP_CACHE", str(Path("cache").absolute()))
    reports = train(case.config("data.stream=true", "data.shuffle=false"))
    model = case.initial().eval()
    optimizer = torch.optim.SGD(model.parameters(), lr=case.lr)
    for start in range(0, TRAIN, BATCH):
        optimizer.zero_grad()
        case.mean_loss(model, case.train[start : start + BATCH]).backward()
        optimizer.step()
    assert case.error(expected=model) < 1e-5
    assert reports[-1].scores["loss"] == pytest.approx(case.mean_loss(model, case.eval).item(), rel=1e-5)
    if name.startswith(("ctc", "whisper")):
        clips = sum(path.stat().st_size for path in Path(case.settings["data"]["eval"]).parent.rglob("*.wav"))
        assert sum(path.stat().st_size for path in cache.root().rglob("*") if path.is_file()) < clips / 10


def test_the_outputs_of_a_frozen_encoder_are_not_cached_for_a_stream(cases, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", str(Path("cache").absolute()))
    for is_streamed in True, False:
        settings = f"data.stream={is_streamed}", f"run={{dir: {is_streamed}-run, steps: 1}}", "data.eval=null"
        train(cases["ctc_layer_norm"].config(*settings, "model.train_only=[lm_head]"))
        assert any(cache.root().glob("frozen/*/*")) != is_streamed


@pytest.mark.parametrize("name", ["preference", pytest.param("audio_visual", marks=pytest.mark.long)])
def test_a_task_that_cannot_stream_says_so(cases, name):
    with pytest.raises(Refusal, match=r"data\.stream"):
        train(cases[name].config("data.stream=true"))


def test_the_pieces_of_long_documents_are_each_trained_once(cases):
    case, texts = cases["plain_text"], tiny.sentences(9, 3, longest=40)
    Path("a.txt").write_text("\n".join(texts))
    data = "data={train: a.txt, input: text, eval: null, test: null, stream: true, max_length: 24}"
    settings = data, "options.split_long=true", "batch.size=500"
    (streamed,) = train(case.config(*settings), 2)
    words, model, sums = transformers.AutoTokenizer.from_pretrained(case.settings["model"]["name"]), case.initial(), []
    start = words("")["input_ids"]
    for ids in (words(text)["input_ids"] + [words.eos_token_id] for text in texts):
        sums.append(next_token_loss(model, ids[:24], 1))
        step = 23 - len(start)
        sums += [
            next_token_loss(model, start + ids[at - 1 : at + step], len(start) + 1) for at in range(24, len(ids), step)
        ]
    assert streamed.loss == pytest.approx(sum(loss.item() for loss, _ in sums) / sum(n for _, n in sums), rel=1e-5)


def test_epochs_in_tokens_have_each_row_once_and_end_in_an_evaluation(cases):
    reports = train(cases["classification"].config("batch={size: null, tokens: 90}", "run.epochs=2"))
    rows = [row for report in reports for row in report.rows]
    assert sorted(rows[:TRAIN]) == sorted(rows[TRAIN:]) == list(range(TRAIN))
    evaluated = [sum(len(each.rows) for each in reports[: report.step]) for report in reports if report.scores]
    assert evaluated == [TRAIN, 2 * TRAIN]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["batch.tokens=100"], "batch.size and batch.tokens both"),
        (["data.weights=[1, 2]"], "data.weights has 2 and data.train has 1"),
        (["data.weights=[0]"], "data.weights"),
        (["data={stream: true, holdout: 2, eval: null}"], "data.holdout needs all rows"),
        (["data.stream=true", "batch={size: null, tokens: 100}"], "Set run.steps"),
    ],
)
def test_settings_that_do_not_go_together_are_refused(cases, settings, message):
    with pytest.raises(Refusal, match=message):
        train(cases["classification"].config(*settings))


def test_check_says_that_it_saw_a_sample_and_plans_for_the_longest_rows(mixture):
    case, settings, _ = mixture
    done = cli("check", case.file(*settings, "data.max_length=111"), "--gpus", "3")
    assert done.returncode == 0, done.stderr
    assert "are of a sample. The memory plan assumes rows of 111 tokens." in " ".join(done.stdout.split())


def test_check_does_not_claim_that_no_eval_row_is_in_a_stream(mixture):
    case, settings, _ = mixture
    assert check(case.config(*settings, "data.eval=small.csv"), 1, 1)["data"]["eval"]["also_in_train"] is None


def test_a_stream_reports_what_a_prepared_table_does(cases, capsys):
    rows = [{"text": str(at), "label": "abc"[at % 3]} for at in range(600)]
    rows[-1], rows[-2]["label"] = cases["classification"].eval[0], "B"
    data = f"data={{train: {tiny.write_table('rows.jsonl', rows)}, shuffle: false, test: null}}"
    reports = []
    for stream in False, True:
        train(cases["classification"].config(data, f"data.stream={stream}", "batch.size=300", f"run.dir=run{stream}"))
        reports.append(capsys.readouterr().out)
    for start in "  train labels", "  train: 1 labelled 'B'":
        prepared, streamed = ([line for line in text.splitlines() if line.startswith(start)] for text in reports)
        assert sorted(streamed[-1].replace(",", "").split()) == sorted(prepared[0].replace(",", "").split())
    assert "Further on in data.train, the input is in data.eval too" in reports[1]
    assert "In 1 row of data.train, the input is in data.eval too" in reports[1].partition("Done at")[2]


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.csv.gz", "rows.json"])
def test_a_sorted_file_that_cannot_seek_is_refused_and_a_shuffled_one_is_not(cases, monkeypatch, name):
    monkeypatch.setattr("samestep.data.sources.windows.WINDOW", 2**16)

    def opened(rows, *overrides):
        if name.endswith(".gz"):
            Path(name).write_bytes(gzip.compress(Path(tiny.write_table(name.removesuffix(".gz"), rows)).read_bytes()))
        else:
            Path(name).write_text(json.dumps(rows))
        config = cases["classification"].config(f"data={{train: {name}, stream: true}}", "run.steps=1", *overrides)
        return len(open_sources(create_task(config), Mesh(), ["train"])["train"].known.rows)

    rows = [{"text": str(at), "label": "ab"[at >= 1800]} for at in range(2000)]
    with pytest.raises(Refusal, match="sorted by 'label'"):
        opened(rows)
    assert opened(rows, "data.ignore=[order]") == opened(random.Random(0).sample(rows, len(rows))) == 256
