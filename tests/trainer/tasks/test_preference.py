import math
import shutil
from pathlib import Path

import pytest
import torch.nn.functional as F
import transformers

from samestep import Refusal
from samestep.trainer.tasks.text.preference import Preference
from support import tiny
from support.cases import next_token_loss
from support.ranks import evaluate, first_then_long, predict, train

pytestmark = pytest.mark.usefixtures("untraced")

ASKED = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Who sings?"}]
GOOD, BAD = ([{"role": "assistant", "content": text}] for text in ("A bird", "No idea at all"))
FORMS = {
    "messages": {"text": ASKED, "chosen": GOOD, "rejected": BAD},
    "whole": {"text": "Who  sings?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
    "text answers": {"text": ASKED, "chosen": "A bird", "rejected": "No idea at all"},
    "text prompt": {"system": "Be brief", "text": "Who sings?", "chosen": GOOD, "rejected": BAD},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_conversation_in_any_form_is_scored_on_its_answers(cases, form):
    case, file = cases["preference"], tiny.write_table("rows.jsonl", [FORMS[form]])
    (report,) = train(case.config(f"data={{train: {file}, eval: {file}, test: null}}", "options.beta=0.3"))
    words = transformers.AutoTokenizer.from_pretrained("run/model")
    asked = len(words.apply_chat_template(ASKED, add_generation_prompt=True).input_ids)

    def gain(answer):
        ids = words.apply_chat_template(ASKED + answer).input_ids[:-1]
        return next_token_loss(case.initial(), ids, asked)[0] - next_token_loss(case.load("run/model"), ids, asked)[0]

    margin = 0.3 * (gain(GOOD) - gain(BAD))
    expected = {"loss": -F.logsigmoid(margin).item(), "reward_margin": margin.item(), "reward_accuracy": 1, "count": 1}
    assert report.scores == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("ranks", first_then_long([1, 2]))
def test_a_resume_needs_neither_the_first_model_nor_the_cache(cases, ranks, monkeypatch):
    case = cases["preference"]
    shutil.copytree(case.settings["model"]["name"], "given")
    train(case.config("model.name=given", "run.steps=1"))
    config = case.config("model.name=given")
    shutil.rmtree("given")
    monkeypatch.setenv("SAMESTEP_CACHE", "empty")
    assert train(config, ranks)[-1].scores["loss"] == pytest.approx(case.reference[2], rel=1e-5)
    assert case.error() < 1e-5
    assert len(predict(config)) == len(case.eval)


def test_new_eval_rows_get_the_reference_that_the_run_began_with(cases):
    case = cases["preference"]
    given = f"model.name={shutil.copytree(case.settings['model']['name'], 'given')}"
    train(case.config(given, "data.eval=null"))
    assert evaluate(case.config(given))["loss"] == pytest.approx(case.reference[2], rel=1e-5)
    shutil.copy("run/model/model.safetensors", "given")
    with pytest.raises(Refusal, match="need the model that it began with.*other weights now"):
        evaluate(case.config(given, "data.max_rows.eval=3"))


def test_the_reference_is_computed_once_for_all_runs_that_start_alike(cases, capsys, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", "empty")
    for folder, passes in ("first", 2), ("second", 0):
        train(cases["preference"].config(f"run.dir={folder}", "run.steps=1"))
        assert capsys.readouterr().out.count("Running the untrained model") == passes


def test_the_models_dropout_is_off(cases):
    case = cases["preference"]
    reports = train(case.config("model.config.attention_dropout=0.5"))
    assert [report.loss for report in reports] == pytest.approx(case.reference[1], rel=1e-5)


def test_a_long_prompt_is_shortened_alike_for_both_answers(cases):
    file = tiny.write_table("rows.jsonl", [{"text": "x" * 40, "chosen": "a", "rejected": "bbbbbbb"}])
    example = Preference(cases["preference"].config(f"data.train={file}", "data.max_length=20")).dataset("train")[0]
    assert [(example[f"{side}_labels"] == -100).sum() for side in ("chosen", "rejected")] == [11, 11]


def test_answers_to_different_prompts_are_a_bad_row(cases):
    other = [{"role": "user", "content": "Who barks?"}]
    tiny.write_table("rows.jsonl", [FORMS["whole"], {"text": "?", "chosen": ASKED + GOOD, "rejected": other + BAD}])
    with pytest.raises(Refusal, match="rows.jsonl:2 must have the assistant's answers to one prompt"):
        train(cases["preference"].config("data.train=rows.jsonl"))
    assert not Path("run/precomputed").exists()


def test_the_reference_has_the_weights_that_training_starts_with(cases):
    (report,) = train(cases["preference"].config("model.frozen_dtype=bf16", "run.steps=1", "data.eval=null"))
    assert report.loss == pytest.approx(math.log(2), rel=1e-6)
