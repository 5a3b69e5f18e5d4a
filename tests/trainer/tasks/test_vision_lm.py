import base64
import json
from pathlib import Path

import datasets
import pytest
import torch
import transformers

from samestep import Refusal
from support import tiny
from support.cases import answer_loss
from support.ranks import evaluate, predict, train


def text(words):
    return {"type": "text", "text": words}


def turn(*asked, answer="a cat"):
    return [{"role": "user", "content": list(asked)}, {"role": "assistant", "content": [text(answer)]}]


@pytest.fixture
def case(cases):
    tiny.write_image("a.png", 1), tiny.write_image("b.png", 2)
    return cases["vision_lm"]


def processor_of(case):
    return transformers.AutoProcessor.from_pretrained(case.settings["model"]["name"])


A, B = {"type": "image", "path": "a.png"}, {"type": "image", "path": "b.png"}
PLAIN = [{"role": "user", "content": "What?"}, {"role": "assistant", "content": "a cat"}]


def in_openai_form():
    url = "data:image/png;base64," + base64.b64encode(Path("a.png").read_bytes()).decode()
    return {"messages": turn({"type": "image_url", "image_url": {"url": url}}, text("What?"))}


FORMS = {
    "a column": lambda: {"messages": PLAIN, "image": "a.png"},
    "places": lambda: {"messages": turn({"type": "image", "text": None}, text("What?")), "images": ["a.png"]},
    "llava": lambda: {
        "messages": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "a cat"}],
        "image": "a.png",
    },
    "openai": in_openai_form,
}


def assert_loss(case, messages, *overrides):
    total, count = answer_loss(case.initial(), processor_of(case), messages)
    assert evaluate(case.config(*overrides))["loss"] == pytest.approx(total.item() / count, rel=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_an_image_is_found_however_it_is_named(case, form):
    assert_loss(case, turn(A, text("What?")), f"data.eval={tiny.write_table('rows.jsonl', [FORMS[form]()])}")


def test_a_plain_table_with_embedded_images(case):
    columns = {"photo": [{"bytes": Path("a.png").read_bytes(), "path": None}], "q": ["What?"], "a": ["a cat"]}
    datasets.Dataset.from_dict(columns).cast_column("photo", datasets.Image()).to_parquet("rows.parquet")
    data = "data={eval: rows.parquet, input: [photo, q], target: a}"
    assert_loss(case, turn(A, text("What?")), data, "options.images=photo")


def test_each_answer_of_a_long_conversation_is_learnt_and_no_image_token(case):
    first, second = turn(A, text("What?")), turn(text("What?"), B)
    file = tiny.write_table("rows.jsonl", [{"messages": [*first, *second, {"role": "user", "content": [A]}]}])
    parts = [answer_loss(case.initial(), processor_of(case), messages) for messages in (first, first + second)]
    expected = sum(total.item() for total, _ in parts) / sum(count for _, count in parts)
    assert evaluate(case.config(f"data.eval={file}"))["loss"] == pytest.approx(expected, rel=1e-5)


def test_an_answer_may_be_cut_but_never_an_image(case):
    """Ten tokens come before the image's four, and the answer starts at token 27."""
    file = f"data.eval={tiny.write_table('rows.jsonl', [{'messages': turn(text('Look'), A, answer='x' * 50)}])}"
    inputs = processor_of(case).apply_chat_template(
        turn(text("Look"), A, answer="x" * 3), tokenize=True, return_dict=True, return_tensors="pt"
    )
    logits = case.initial()(**inputs).logits[0, 26:29]
    expected = torch.nn.functional.cross_entropy(logits, inputs.input_ids[0, 27:30]).item()
    assert evaluate(case.config(file, "data.max_length=30"))["loss"] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(Refusal, match="rows.jsonl:1 has 78 tokens, of which the first 28 cannot be cut"):
        evaluate(case.config(file, "data.max_length=12"))


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (
            {"messages": turn({"type": "image"}, {"type": "image"}), "image": "a.png"},
            "has places for images in its messages: 2. But it names 1",
        ),
        ({"messages": turn({"type": "image", "url": "https://example.invalid/a.png"})}, "Download it"),
        ({"messages": turn({"type": "image", "path": "gone.png"})}, "gone.png, which does not exist"),
        ({"messages": turn({"type": "video", "path": "a.mp4"})}, "neither text nor an image"),
    ],
)
def test_a_bad_row_is_named(case, row, said):
    with pytest.raises(Refusal, match=f"rows.jsonl:1 .*{said}"):
        evaluate(case.config(f"data.eval={tiny.write_table('rows.jsonl', [row])}"))


def test_predictions_are_the_exports_own_and_samples_show_the_image(case):
    train(config := case.config("data.max_rows.test=4", "options.processor={do_normalize: false}"))
    model, processor = case.load("run/model"), transformers.AutoProcessor.from_pretrained("run/model")
    assert processor.image_processor.do_normalize is False
    answers, settings = [], {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    for row in case.eval[:4]:
        inputs = processor.apply_chat_template(row["messages"][:1], add_generation_prompt=True, **settings)
        ids = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
        answers.append(processor.decode(ids, skip_special_tokens=True))
    assert predict(config) == answers
    assert json.loads(Path("run/samples.json").read_text())["rows"][0]["image"] == "samples/0-image.png"


@pytest.mark.parametrize("row", [{"messages": PLAIN, "image": "a.png"}, {"messages": turn(A)}])
def test_a_resume_notices_a_changed_image(case, row):
    settings = f"data={{train: {tiny.write_table('rows.jsonl', [row])}, eval: null, test: null}}"
    train(case.config(settings))
    tiny.write_image("a.png", 9)
    with pytest.raises(Refusal, match="data.train: other content"):
        train(case.config(settings, "run.epochs=2"))


def test_a_column_of_images_is_not_ignored_in_silence(case):
    with pytest.raises(Refusal, match="names an image in column 'photo', which is not used"):
        evaluate(case.config(f"data.eval={tiny.write_table('rows.jsonl', [{'messages': PLAIN, 'photo': 'a.png'}])}"))
