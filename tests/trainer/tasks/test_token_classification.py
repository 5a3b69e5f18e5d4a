from pathlib import Path

import datasets
import pytest
import torch
import transformers

from samestep import Refusal
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.text.token_classification import scores
from support import tiny
from support.ranks import evaluate, predict, train

WORDS = [["#", "Zoë", "it's", '"'], ["a\u00a0b", "007"]]
TAGS = [["O", "B-X", "I-X", "O"], ["B-X", "O"]]
FILES = {
    "tabs.conll": "#\tO\nZoë\tB-X\nit's\tI-X\n\"\tO\n\t\na\u00a0b\tB-X\n007\tO",
    "2003.txt": "-DOCSTART- -X- O\n\n# SYM O\nZoë NNP B-X\nit's VB I-X\n\" SYM O\n\n\na\u00a0b NN B-X\n007 CD O\n\n",
    "header.tsv": "tokens\ttags\n#\tO\nZoë\tB-X\nit's\tI-X\n\"\tO\n\na\u00a0b\tB-X\n007\tO\n",
    "sentences.tsv": "tokens\ttags\n# Zoë it's \"\tO B-X I-X O\na\u00a0b 007\tB-X O\n",
    "windows.tsv": "\ufeff# id = 1\r\n#\tO\r\nZoë\tB-X\r\nit's\tI-X\r\n\"\tO\r\n\r\na\u00a0b\tB-X \r\n007\tO\r\n",
}


def read(case, file, *overrides):
    dataset = create_task(case.config(f"data={{train: {file}, input: tokens, target: tags}}", *overrides)).dataset(
        "train"
    )
    return dataset.column("words"), [[["O", "B-X", "I-X"][tag] for tag in row] for row in dataset.column("tags")]


@pytest.mark.parametrize("name", FILES)
def test_conll_files_as_people_have_them(cases, name):
    Path(name).write_text(FILES[name], "utf-8", newline="")
    assert read(cases["token_classification"], name) == (WORDS, TAGS)


def test_lists_as_datasets_and_pandas_save_them(cases):
    case, tags = cases["token_classification"], datasets.ClassLabel(names=["I-X", "O", "B-X"])
    features = datasets.Features(tokens=datasets.List(datasets.Value("string")), tags=datasets.List(tags))
    datasets.Dataset.from_dict({"tokens": WORDS, "tags": TAGS}, features).to_parquet("rows.parquet")
    (plain := datasets.Dataset.from_dict({"tokens": WORDS, "tags": TAGS})).to_csv("numpy.csv")
    tiny.write_table("python.csv", plain.to_list())
    for file in "rows.parquet", "numpy.csv", "python.csv":
        assert read(case, file) == (WORDS, TAGS)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("a O\nb O\n\nc O\nNew York B-X\n", "rows.conll:5 has 3 fields, but the file's lines have 2"),
        ("1 a O\n2 b O\n", "numbers its words.*data.columns"),
        ("O a\nB-X b\n", "each tag before its word"),
        ("a O\n\n" * 40, "has a row for each word"),
    ],
)
def test_a_conll_file_that_could_be_misread_is_refused(cases, text, said):
    Path("rows.conll").write_text(text)
    with pytest.raises(Refusal, match=said):
        read(cases["token_classification"], "rows.conll")


def test_numbered_words_and_lists_of_other_lengths(cases):
    case = cases["token_classification"]
    Path("rows.conll").write_text("1 a O B-X\n2 b B-X O\n")
    assert read(case, "rows.conll", "data.columns=[id, tokens, tags, inner]") == ([["a", "b"]], [["O", "B-X"]])
    with pytest.raises(Refusal, match="rows.jsonl:1 has 2 words, but 1 tags"):
        read(case, tiny.write_table("rows.jsonl", [{"tokens": ["a", "b"], "tags": ["O"]}]))


def test_a_long_sentence_loses_no_word(cases):
    """A window holds ten tokens between its marks, and the tokenizer has one for each letter and space."""
    case, windows = cases["token_classification"], [["red", "cat"], ["green", "dog"], ["x" * 30], ["a", "b"]]
    words = [word for window in windows for word in window]
    file = tiny.write_table("rows.jsonl", [{"text": words, "label": ["O"] * 7}, {"text": ["a"], "label": ["O"]}])
    config = case.config(f"data={{eval: {file}, test: {file}, max_length: 12}}")
    model, tokenizer = case.initial(), transformers.AutoTokenizer.from_pretrained(case.settings["model"]["name"])
    logits = []
    for window in [*windows, ["a"]]:
        inputs = tokenizer(window, is_split_into_words=True, truncation=True, max_length=12, return_tensors="pt")
        logits += [model(**inputs).logits[0, inputs.word_to_tokens(at).start] for at in range(len(window))]
    tags = [model.config.id2label[int(each.argmax())] for each in logits]
    assert predict(config) == [tags[:7], tags[7:]]
    found = evaluate(config)
    assert found["loss"] == pytest.approx(-torch.stack(logits).log_softmax(1)[:, 0].mean().item(), rel=1e-5)
    assert found["accuracy"] == tags.count("O") / 8


def test_a_tokenizer_that_would_join_words_puts_a_space_before_each(cases):
    case, symbols = cases["token_classification"], list(tiny.tokenizer().get_vocab())
    case.initial().save_pretrained("given")
    transformers.GPT2Tokenizer(
        vocab={s: at for at, s in enumerate(symbols)}, merges=[], **tiny.SPECIAL
    ).save_pretrained("given")
    train(case.config("model.name=given", "run.steps=1"))
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    assert tokenizer.decode(tokenizer(["a", "b"], is_split_into_words=True).input_ids) == " a b"


@pytest.mark.parametrize(
    ("guess", "truth", "right", "found", "wanted"),
    [
        ("B-A I-A O B-B", "B-A I-A O B-B", 2, 2, 2),
        ("B-A O O B-A", "B-A I-A O B-B", 0, 2, 2),
        ("I-A I-A B-A I-B", "B-A I-A B-A B-B", 3, 3, 3),
        ("B-A E-A S-A S-A", "B-A L-A B-A I-A", 1, 3, 2),
        ("NN NN O VB", "NN VB O VB", 2, 3, 3),
    ],
)
def test_entities_count_whole(guess, truth, right, found, wanted):
    result = scores([guess.split()], [truth.split()])
    expected = right / found, right / wanted, 2 * right / (found + wanted)
    assert (result["precision"], result["recall"], result["f1"]) == pytest.approx(expected)
