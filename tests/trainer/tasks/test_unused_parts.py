"""A row of which the model would miss a part is bad, until `data.ignore` names that part."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from samestep import Refusal
from samestep.launch.check import check
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.audio.vocabulary import Speller
from support import tiny

CHAT = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
PAIR = {"a": "x", "b": ["y", "z"], "c": "w"}
CLIP = {"audio": "clip.wav", "text": "A"}
WORDS = "data={input: a, target: b}"
SPEECH = "data={input: audio, target: text}"


def config_of(case, rows, *overrides):
    tiny.write_audio("clip.wav", np.zeros((1, 15_000), "float32"))
    return case.config(f"data={{train: {tiny.write_table('rows.jsonl', rows)}, eval: null}}", *overrides)


def examples(*arguments):
    return create_task(config_of(*arguments)).dataset("train")


@pytest.mark.parametrize(
    ("name", "rows", "setting", "part"),
    [
        ("chat", [{"messages": CHAT, "label": False}], "data.target=null", "label"),
        ("chat", [{"messages": CHAT, "system_prompt": "Be brief"}], "seed=0", "system_prompt"),
        ("chat", [{"messages": CHAT}] * 2 + [{"messages": "N/A"}], "data.target=null", "plain_text"),
        ("plain_text", [{"text": "a", "label": "b", "history": [["c", "d"]]}], "data.target=label", "history"),
        ("plain_text", [{"text": "a", "label": "b", "system": "c"}], "data.target=label", "system"),
        ("embedding", [PAIR | {"relevance": 0}], "seed=0", "relevance"),
        ("embedding", [PAIR | {"labels": [1, 0]}], "seed=0", "labels"),
        ("ctc_group_norm", [CLIP | {"start_ms": 100, "end_ms": 300}], SPEECH, "times"),
        ("ctc_group_norm", [CLIP | {"Segment Start": 0.1, "Segment End": 0.3}], SPEECH, "times"),
        ("token_classification", [{"a": ["x", "y"], "b": [1, -100]}], WORDS, "control_tokens"),
        ("whisper", [CLIP | {"task": "translate"}], SPEECH, "task"),
        ("whisper", [CLIP | {"text": "A<|en|>B"}], SPEECH, "control_tokens"),
        (
            "preference",
            [{"prompt": "a", "chosen": "b" * 99 + "c", "rejected": "b" * 99 + "d"}],
            "data={input: prompt, max_length: 64}",
            "same_answers",
        ),
    ],
)
def test_it_is_refused_until_it_is_ignored(cases, name, rows, setting, part):
    with pytest.raises(Refusal, match=rf"data.ignore=\[{part}\]"):
        examples(cases[name], rows, setting)
    source = examples(cases[name], rows, setting, f"data.ignore=[{part}]")
    assert len(source) >= len(rows)
    assert source.facts["counts"][f"rows with {part} ignored"] == 1


def test_a_prompt_that_has_been_through_the_template_leads_straight_into_its_answer(cases):
    words = create_task(cases["chat"].config()).tokenizer
    prompt = words.apply_chat_template(CHAT[:1], tokenize=False, add_generation_prompt=True)
    rows, columns = [{"text": prompt, "label": "b"}], "data={input: text, target: label}"
    assert words.decode(examples(cases["chat"], rows, columns)[0]["ids"]).endswith(prompt + "b")
    with pytest.raises(Refusal, match="through a chat template"):
        examples(cases["chat"], rows, columns, "options.chat=true")


def test_a_tuple_as_pandas_writes_it_is_a_list(cases):
    tupled, listed = (examples(cases["embedding"], [PAIR | {"c": cell}])[0] for cell in ("('v', 'w')", ["v", "w"]))
    assert tupled["ids"] == listed["ids"]


def test_a_tag_is_the_vocabularys_in_any_letter_case():
    assert Speller(["A", "<unk>", "[PAD]"])("a <UNK> [pad]") == "A <unk> [PAD]"


@pytest.mark.parametrize("side", ["en", "ro"])
def test_unknown_tokens_count_on_each_side_by_itself(cases, side):
    rows = [{"translation": {"en": "a" * 50, "ro": "a" * 50} | {side: "<unk>"}}]
    with pytest.raises(Refusal, match="50% of data.train becomes the unknown token"):
        check(config_of(cases["t5"], rows), 1, 1)


def test_a_cross_encoder_is_not_fitted_to_grades_unasked(cases):
    case, rows = cases["pair_regression"], [{"a": "x", "b": "y", "label": grade} for grade in (0, 2, 3)]
    file = Path(shutil.copytree(case.settings["model"]["name"], "ranker"), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"sentence_transformers": {}, "problem_type": None}))
    with pytest.raises(Refusal, match="is a reranker.*options.regression=true"):
        examples(case, rows, "model.name=ranker")
    assert examples(case, rows, "model.name=ranker", "options.regression=true")[2]["label"] == 3
