"""A text that has its control tokens already gives the tokens of one that has not."""

import numpy as np
import pytest
import transformers

from samestep import Refusal
from samestep.launch.check import check
from samestep.trainer.tasks import create_task
from support import tiny


def task_of(case, rows, *overrides):
    return create_task(case.config(f"data={{train: {tiny.write_table('rows.jsonl', rows)}, eval: null}}", *overrides))


def words_of(case):
    return transformers.AutoTokenizer.from_pretrained(case.settings["model"]["name"])


@pytest.mark.parametrize(
    ("name", "row", "settings", "field", "text"),
    [
        ("classification", {"text": "<s>a b</s>", "label": "a"}, (), "input_ids", ("a b",)),
        ("classification", {"text": "<s>a b</s>", "label": "a"}, ("data.prefix='q: '",), "input_ids", ("q: a b",)),
        ("classification", {"text": "q: a b", "label": "a"}, ("data.prefix='q: '",), "input_ids", ("q: a b",)),
        ("pair_regression", {"a": "<s>a</s>", "b": "b</s>", "label": 0.5}, (), "input_ids", ("a", "b")),
        ("t5", {"translation": {"en": "say: a</s>", "ro": "b"}}, (), "ids", ("say: a",)),
        ("t5", {"translation": {"en": "a", "ro": "b</s>\n"}}, (), "labels", ("b",)),
    ],
)
def test_an_encoder_gets_them_once(cases, name, row, settings, field, text):
    example = task_of(cases[name], [row], *settings).dataset("train")[0]
    assert example[field].tolist() == words_of(cases[name])(*text).input_ids


def test_the_texts_of_an_embedding_get_them_once(cases):
    example = task_of(cases["embedding"], [{"a": "<s>x</s>", "b": "<s>y", "c": "z</s>"}]).dataset("train")[0]
    assert example["ids"] == words_of(cases["embedding"])(["x", "y", "z"]).input_ids


@pytest.mark.parametrize(
    ("row", "settings", "whole"),
    [
        ({"text": "<s>a b</s>\n"}, (), "<s>a b</s>"),
        ({"text": "<s>a b"}, ("data.prefix=x",), "<s>xa b</s>"),
        ({"text": "<s>a", "label": "<s>b</s>"}, ("data.target=label",), "<s>a\nb</s>"),
        ({"q": "<s>a"}, ("data.template='<s>Q {q}</s>'",), "<s>Q a</s>"),
        (
            {"text": "<s>a", "label": "b</s>"},
            ("data.target=label", "options.chat=true"),
            "<s>user\na</s>\n<s>assistant\nb</s>",
        ),
    ],
)
def test_a_causal_model_gets_them_once(cases, row, settings, whole):
    example = task_of(cases["plain_text"], [row], *settings).dataset("train")[0]
    assert [*example["ids"], example["labels"][-1]] == tiny.tokenizer()(whole).input_ids


def test_both_answers_of_a_preference_end_once(cases):
    rows = [{"text": "<s>a", "chosen": "b</s>", "rejected": "c"}]
    example = task_of(cases["plain_text"], rows, "task=preference").dataset("train")[0]
    learnt = [example[f"{side}_labels"] for side in ("chosen", "rejected")]
    assert [labels[labels >= 0].tolist() for labels in learnt] == tiny.tokenizer()(["b</s>", "c</s>"]).input_ids


@pytest.mark.parametrize(
    ("words", "tags", "said"), [(["<s>", "a"], ["O", "O"], "has <s> among"), (["a", "b"], ["O", -100], "the tag -100")]
)
def test_tokens_in_place_of_words_are_a_bad_row(cases, words, tags, said):
    with pytest.raises(Refusal, match=said):
        task_of(cases["token_classification"], [{"w": words, "t": tags}], "data={input: w, target: t}").dataset("train")


@pytest.mark.parametrize(
    ("cell", "text", "prefix"),
    [
        ("<|startoftranscript|><|en|><|transcribe|><|notimestamps|>hi<|endoftext|>", "hi", {"language": "en"}),
        ("<|zh|><|translate|>hi", "hi", {"language": "zh", "task": "translate"}),
        ("<|0.00|>hi<|0.04|>", "<|0.00|>hi<|0.04|>", {"language": "en", "predict_timestamps": True}),
    ],
)
def test_whisper_follows_those_of_a_transcript_and_shows_all_that_it_learns(cases, cell, text, prefix):
    words = transformers.AutoTokenizer.from_pretrained(model := tiny.whisper("timed"))
    words.add_tokens(["<|0.00|>", "<|0.02|>", "<|0.04|>"])
    words.save_pretrained(model)
    rows = [{"audio": tiny.write_audio("a.wav", np.zeros((1, 4000))), "text": cell}]
    task = task_of(cases["whisper"], rows, f"model.name={model}", "options.language=en", "data.test=null")
    words.set_prefix_tokens(**{"task": "transcribe"} | prefix)
    expected, example = words(text).input_ids[1:], task.dataset("train")[0]
    assert (example["labels"].tolist(), example["reference"]) == (expected, "hi")
    assert check(task.config, 1, 1)["preview"][0]["pieces"][1] == ["".join(words.convert_ids_to_tokens(expected)), True]


def test_ctc_labels_are_the_tokenizers_own_symbols(cases):
    model = tiny.speech("digraphs", characters=["a", "c", "h", "t", "ch", "[NOISE]"])
    rows = [{"audio": tiny.write_audio("a.wav", np.zeros((1, 8000))), "text": "Chat a[NOISE]<unk>x"}]
    task = task_of(cases["ctc_group_norm"], rows, f"model.name={model}")
    symbols = task.tokenizer.convert_ids_to_tokens(task.dataset("train")[0]["labels"].tolist())
    assert symbols == transformers.AutoTokenizer.from_pretrained(model).tokenize("chat a[NOISE]<unk>x")
    assert symbols == ["ch", "a", "t", "|", "a", "[NOISE]", "<unk>", "x"]
