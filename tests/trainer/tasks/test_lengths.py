"""Under default settings, all that the model can take is trained, and what is cut is counted."""

import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers

from samestep import Refusal
from samestep.configs.load import load
from samestep.data.batches import map_tensors
from samestep.launch.check import check
from samestep.trainer.checkpoint.resume import config_of_run
from samestep.trainer.checks.probe import Probe
from samestep.trainer.models import families
from samestep.trainer.tasks import create_task
from support import tiny
from support.cases import next_token_loss
from support.families import config_of
from support.ranks import first_then_long, predict, train

TEXTS = [" ".join(tiny.sentences(count, count)) for count in (2, 40, 75)]  # of up to 2,000 tokens


def job(cases, name, rows, *overrides):
    data = f"data={{train: {tiny.write_table('rows.jsonl', rows)}, eval: null, test: null, max_target_length: auto}}"
    return cases[name].config(data, "optim.lr=0", *overrides)


@pytest.mark.parametrize("stream", [False, True])
def test_plain_text_past_the_models_limit_is_all_trained_in_pieces(cases, stream, untraced, capsys):
    model, words = cases["plain_text"].initial(), tiny.tokenizer("<s> $A")
    settings = "model.config.max_position_embeddings=600", f"data.stream={stream}", "batch.size=2"
    reports = train(job(cases, "plain_text", [{"text": text} for text in TEXTS], *settings))
    pieces = []
    for ids in ([*words(text).input_ids, 1] for text in TEXTS):
        pieces.append(next_token_loss(model, ids[:600], 1))
        pieces += [next_token_loss(model, [3, *ids[at - 1 : at + 598]], 2) for at in range(600, len(ids), 598)]
    assert sum(count for _, count in pieces) == sum(len(text) + 1 for text in TEXTS)
    assert sum(len(report.rows) for report in reports) == len(pieces) > 5
    (whole,) = train(job(cases, "plain_text", [{"text": t} for t in TEXTS], *settings, "batch.size=32", "run.dir=one"))
    assert whole.loss == pytest.approx(sum(loss.item() for loss, _ in pieces) / sum(n for _, n in pieces), rel=1e-5)
    assert "  truncated    " not in capsys.readouterr().out


@pytest.mark.parametrize("stream", [False, True])
def test_what_is_cut_is_counted_in_the_closing_summary(cases, stream, untraced, capsys):
    rows = [{"text": TEXTS[at % 100 == 99], "label": "abc"[at % 3]} for at in range(600)]
    train(job(cases, "classification", rows, f"data.stream={stream}", "batch.size=200", "run.epochs=2"))
    assert re.search(r"Done at step 6 .*\n  truncated    6 rows of data.train\n", capsys.readouterr().out)


def test_no_target_is_cut_and_predict_has_room_for_the_longest_without_the_training_rows(cases, untraced):
    model, words = (
        cases["t5"].initial(),
        transformers.AutoTokenizer.from_pretrained(cases["t5"].settings["model"]["name"]),
    )
    row = {"translation": {"en": TEXTS[1], "ro": TEXTS[1][:200]}}
    config = job(cases, "t5", [row], f"data.test={tiny.write_table('test.jsonl', [row])}")
    (report,) = train(config)
    inputs = words("say: " + TEXTS[1], text_target=TEXTS[1][:200], return_tensors="pt")
    assert inputs.input_ids.numel() > 512
    assert report.loss == pytest.approx(model(**inputs).loss.item(), rel=1e-5)
    Path("rows.jsonl").unlink()
    shutil.rmtree("run/checkpoints")
    (output,) = model.generate(inputs.input_ids, max_new_tokens=201)
    assert len(output) == 202
    assert predict(config) == [words.decode(output, skip_special_tokens=True)]


def test_a_stream_resumes_with_a_limit_in_steps_of_the_same_size(cases, untraced):
    rows, settings = [{"text": text} for text in TEXTS] * 3, ("data.stream=true", "batch.size=4")
    train(job(cases, "plain_text", rows, *settings, "model.config.max_position_embeddings=64", "run.steps=5"))
    settings += "model.config.max_position_embeddings=64", "data.max_length=32"
    assert [len(report.rows) for report in train(job(cases, "plain_text", rows, *settings, "run.steps=7"))] == [4, 4]
    with pytest.raises(Refusal, match="data.max_length: 32 then, 'auto' now"):
        train(job(cases, "plain_text", rows, *settings[:-1], "run.steps=8"))


def test_a_run_of_release_0_2_resumes_from_a_config_that_names_no_limits(untraced):
    here = Path(__file__).parents[2]
    shutil.copytree(here / "format_2", ".", dirs_exist_ok=True)
    shutil.copy(here / "release_0_1/halfway/rows.csv", ".")
    config = load("run/config.yaml", ["data={max_length: auto, max_target_length: auto}"])
    assert [report.step for report in train(config)] == [4, 5, 6, 7, 8]
    assert [report.step for report in train(replace(config, run=replace(config.run, steps=9)))] == [9]
    assert create_task(config_of_run(load("run/config.yaml", ["run.dir=new"]))).config.data.ignore == []


@pytest.mark.long
@pytest.mark.parametrize("name", first_then_long(["plain_text", "t5"]))
def test_a_row_that_fits_no_plan_is_refused_with_a_limit_that_fits(cases, name):
    row = {"text": TEXTS[2], "translation": {"en": TEXTS[2], "ro": TEXTS[2]}}
    with pytest.raises(Refusal, match="It does not fit") as refusal:
        train(job(cases, name, [row], "memory.limit=2MiB"))
    settings = re.search(r"- (data.max_length=.*), which fits", str(refusal.value))[1].split()
    assert [setting.partition("=")[0] for setting in settings[1:]] == [
        {"plain_text": "options.split_long", "t5": "data.max_target_length"}[name]
    ]
    assert check(job(cases, name, [row], "memory.limit=2MiB", *settings), 1, 1)["fits"]
    doubled = [re.sub(r"\d+", lambda number: str(2 * int(number[0])), setting) for setting in settings]
    assert not check(job(cases, name, [row], "memory.limit=2MiB", *doubled), 1, 1)["fits"]


@pytest.mark.parametrize(
    "family", ["bert", "roberta", "data2vec-text", "xmod", "ibert", "luke", "markuplm", "mpnet", "mpt", "prophetnet"]
)
def test_the_limit_is_the_longest_row_that_the_model_takes(family):
    config = config_of("causal_lm" if family == "prophetnet" else "classification", family)
    config.pad_token_id = 1 if family == "mpnet" else config.pad_token_id
    kind = transformers.AutoModelForCausalLM if family == "prophetnet" else transformers.AutoModel
    model, most = kind.from_config(config).eval(), families.max_positions(config, "encoder")
    with torch.no_grad():
        model(torch.full((1, most), 9))
        with pytest.raises((IndexError, RuntimeError)):
            model(torch.full((1, most + 1), 9))


def test_a_limit_of_the_users_cuts_plain_text(cases):
    dataset = create_task(job(cases, "plain_text", [{"text": TEXTS[2]}], "data.max_length=50")).dataset("train")
    assert [len(dataset[row]["ids"]) for row in range(len(dataset))] == [49]


@pytest.mark.long
def test_a_streams_late_row_that_fits_no_plan_is_refused_after_a_save(cases):
    rows = [{"translation": {"en": "a" * length, "ro": "b"}} for length in [2] * 1100 + [30_000]]
    settings = "data={stream: true, shuffle: false}", "batch.size=550", "run.steps=3", "memory.limit=200MiB"
    with pytest.raises(Refusal, match=r"rows.jsonl:1101 is longer(?s:.*)data.max_length=\d+"):
        train(job(cases, "t5", rows, *settings))
    assert Path("run/checkpoints/step-00000002").exists()


@pytest.mark.parametrize("name", ["plain_text", "classification", "t5"])
def test_the_checks_cut_long_rows_short(cases, name, untraced, monkeypatch):
    rows = [{"text": "a" * 400, "label": label, "translation": {"en": "a" * 400, "ro": "b" * 300}} for label in "abc"]
    widths, collated = [], Probe._collated

    def noted(*arguments):
        micro, draws = collated(*arguments)
        map_tensors(lambda tensor: widths.append(tensor.shape[1]) if tensor.ndim == 2 else 0, micro.batch)
        return micro, draws

    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    monkeypatch.setattr(Probe, "_collated", noted)
    train(job(cases, name, rows, "model.config.max_position_embeddings=512" if name != "t5" else "seed=0"))
    assert 36 < max(widths) <= 49
