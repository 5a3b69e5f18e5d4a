"""Conversations: the tokens are the template's, the assistant's are learnt, and generation stops where they end."""

import json
import random
from pathlib import Path

import pytest
import torch
import transformers

from samestep.configs.errors import Refusal
from samestep.configs.load import load
from samestep.launch.check import check
from samestep.trainer.tasks import create_task
from support import tiny
from support.ranks import predict, train
from support.templates import MARKS, SHAPES, untagged

CHATML = SHAPES["chatml"]
TOOLS = [{"type": "function", "function": {"name": "climb", "parameters": {"maximum": 9.5}}}]
CALL = {"type": "function", "function": {"name": "climb", "arguments": {"metres": 50, "fast": True, "angle": 1.5}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A model whose tokenizer has the templates' markers, but no template."""
    (words := tiny.tokenizer("<s> $A")).add_tokens(MARKS, special_tokens=True)
    config = transformers.LlamaConfig(**tiny.IDS | tiny.LAYERS | {"vocab_size": len(words), "initializer_range": 0.1})
    return tiny.save(tmp_path_factory.mktemp("base"), transformers.AutoModelForCausalLM, config, words)


def job(base, rows, *overrides, template=CHATML, file="rows.jsonl"):
    data = {"train": tiny.write_table(file, rows), "input": "messages", "target": None, "max_length": 2000}
    settings = {"task": "causal_lm", "device": "cpu", "model": {"name": base}, "wandb": {"mode": "disabled"}}
    options = {"chat_template": untagged(template)} if template else {}
    return load(settings | {"data": data, "options": options, "run": {"dir": "run"}}, overrides)


def encoded(config):
    """Each row's tokens, and the positions of those that are learnt."""
    dataset, found = create_task(config).dataset("train"), []
    for example in map(dataset.__getitem__, range(len(dataset))):
        labels = example["labels"].tolist()
        found.append(
            ([*example["ids"].tolist(), labels[-1]], [at + 1 for at, label in enumerate(labels) if label >= 0])
        )
    return found


def expected(base, messages, template=CHATML, only_last=False, **more):
    words = transformers.AutoTokenizer.from_pretrained(base)
    found = words.apply_chat_template(messages, chat_template=template, return_assistant_tokens_mask=True, **more)
    learnt = [at for at, is_learnt in enumerate(found["assistant_masks"]) if is_learnt]
    if only_last:
        learnt = learnt[max(index for index, at in enumerate(learnt) if at - 1 not in learnt) :]
    return found["input_ids"][: learnt[-1] + 1], learnt


def conversation(rng, exchanges=None):
    def text():
        return " ".join(rng.choices([*tiny.WORDS, "assistant", "é犬", '"a"', "\n-"], k=rng.randint(1, 3)))

    messages, tools = [{"role": "system", "content": text()}][: rng.randint(0, 1)], rng.choice([None, TOOLS])
    for _ in range(exchanges or rng.randint(1, 3)):
        messages.append(user(text()))
        if tools and rng.random() < 0.6:
            messages += [assistant(rng.choice(["", text()]), tool_calls=[CALL]), {"role": "tool", "content": text()}]
        messages.append(assistant(rng.choice(["", f"<think>{text()}</think>"]) + text()))
    return {
        "messages": messages[: -2 if messages[-2]["role"] == "tool" and rng.random() < 0.3 else None],
        "tools": tools,
    }


@pytest.mark.parametrize("shape", SHAPES)
def test_the_tokens_and_what_is_learnt_are_the_templates_own(base, shape):
    rng = random.Random(shape)
    rows = [conversation(rng) for _ in range(40)] + [conversation(rng, exchanges) for exchanges in (9, 17, 30)]
    config = job(
        base,
        rows,
        "data={ignore: [reasoning], max_length: 20000}",
        "model.config.max_position_embeddings=20000",
        template=SHAPES[shape],
    )
    for row, got in zip(rows, encoded(config), strict=True):
        messages = row["messages"]
        if "parts" in shape:
            messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
        assert got == expected(base, messages, SHAPES[shape], tools=row["tools"]), row


WITH_CALL = [{"role": "system", "content": "Be brief."}, user("up!"), assistant("", tool_calls=[CALL])]
WITH_CALL += [{"role": "tool", "content": "done"}, assistant("There.")]
AS_TEXT = CALL | {"function": CALL["function"] | {"arguments": json.dumps(CALL["function"]["arguments"])}}
SHAREGPT = [
    ("human", "up!"),
    ("function_call", json.dumps(CALL["function"])),
    ("observation", "done"),
    ("gpt", "There."),
]
FORMS = {
    "openai.jsonl": {
        "messages": [
            WITH_CALL[0],
            user([{"type": "text", "text": "up"}, {"type": "text", "text": "!"}]),
            assistant(None, tool_calls=[AS_TEXT]),
            *WITH_CALL[3:],
        ],
        "tools": TOOLS,
    },
    "sharegpt.jsonl": {
        "messages": [{"from": role, "value": text} for role, text in SHAREGPT],
        "system": "Be brief.",
        "tools": json.dumps(TOOLS),
    },
    "pandas.csv": {"messages": str(WITH_CALL), "tools": str(TOOLS)},
    "functions.jsonl": {
        "messages": [
            *WITH_CALL[:2],
            assistant(None, function_call=AS_TEXT["function"]),
            WITH_CALL[3] | {"role": "function"},
            WITH_CALL[4],
        ],
        "tools": TOOLS,
    },
    "cells.csv": {"messages": json.dumps(WITH_CALL), "tools": json.dumps(TOOLS)},
}


@pytest.mark.parametrize("file", FORMS)
def test_conversations_are_taken_as_people_have_them(base, file):
    assert encoded(job(base, [FORMS[file]], file=file)) == [expected(base, WITH_CALL, tools=TOOLS)]


def test_in_parquet_a_message_has_the_keys_of_all(base):
    import pyarrow.parquet

    other = [user("a"), assistant("", tool_calls=[CALL | {"function": {"name": "rest", "arguments": {"where": "b"}}}])]
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([{"messages": WITH_CALL}, {"messages": other}]), "rows.parquet"
    )
    config = job(base, [{}], "data.train=rows.parquet")
    assert encoded(config) == [expected(base, WITH_CALL), expected(base, other)]


HISTORY = [user("sky?"), assistant("weak"), user("again?")]


@pytest.mark.parametrize(
    ("row", "setting"),
    [
        ({"messages": [HISTORY[0], HISTORY[1] | {"train": False}, HISTORY[2], assistant("blue")]}, "data.target=null"),
        ({"messages": HISTORY, "answer": "blue"}, "data.target=answer"),
        ({"messages": HISTORY, "answer": [assistant("blue")]}, "data.target=answer"),
        (
            {"messages": [HISTORY[0], HISTORY[1] | {"weight": 0}, HISTORY[2], assistant("blue", weight=1)]},
            "data.target=label",
        ),
    ],
)
def test_the_history_is_not_learnt_if_there_is_a_target_or_it_has_no_weight(base, row, setting):
    assert encoded(job(base, [row], setting)) == [expected(base, [*HISTORY, assistant("blue")], only_last=True)]


def test_a_conversation_may_end_with_a_question_while_data_target_is_at_its_default(base):
    assert encoded(job(base, [{"messages": HISTORY}], "data.target=label")) == [expected(base, HISTORY)]


def test_plain_columns_go_through_the_chat_template_only_if_that_is_asked_for(base, capsys):
    rows, columns = [{"q": "sky?", "n": 1.10, "a": "blue"}], "data={input: q, target: a}"
    words = transformers.AutoTokenizer.from_pretrained(base)
    assert encoded(job(base, rows, columns))[0][0] == words("sky?\nblue</s>").input_ids
    check(job(base, rows, columns), 1, 1)
    assert "Warning: In 1 row of data.train, the prompt and the answer are plain text" in capsys.readouterr().out
    assert encoded(job(base, rows, columns, "options.chat=true")) == [expected(base, [user("sky?"), assistant("blue")])]

    laid_out = columns, 'data.template="{{Q}} {q} ({n})\\nA: "'
    ((ids, learnt),) = encoded(job(base, rows, *laid_out))
    assert (ids, len(learnt)) == (words("{Q} sky? (1.1)\nA: blue</s>").input_ids, 5)
    asked = [user("{Q} sky? (1.1)\nA: "), assistant("blue")]
    assert encoded(job(base, rows, *laid_out, "options.chat=true")) == [expected(base, asked)]


BARE = tiny.CHAT.replace("<s>", "<|start|>").replace("for m in messages", "for m in messages if m.role != 'system'")


SYSTEM = {"role": "system", "content": "Rhyme."}


@pytest.mark.parametrize(
    ("row", "part"),
    [
        ({"messages": [user("a"), assistant("b")], "tools": TOOLS}, "tools"),
        ({"messages": [SYSTEM, user("a"), assistant("b")]}, "system"),
        ({"messages": [user("a"), assistant("b", reasoning_content="hmm")]}, "reasoning"),
        ({"messages": [user("a") | {"name": "Ann"}, user("c") | {"name": "Bo"}, assistant("b")]}, "name"),
        ({"messages": [user("a"), assistant("")]}, "empty_messages"),
        ({"messages": [user(None), assistant("b")]}, "empty_messages"),
        ({"messages": [user("a"), {"role": "critic", "content": "c"}, assistant("b")]}, "critic"),
        ({"messages": [user("a"), assistant("b", loss_mask=0)]}, "loss_mask"),
        ({"messages": [user("a"), assistant("b")], "label": False}, "label"),
        ({"messages": [user("<image>"), assistant("b")], "image": "cat.png"}, "image"),
    ],
)
def test_what_would_not_reach_the_model_is_refused_unless_it_is_ignored_by_name(base, row, part, capsys):
    with pytest.raises(Refusal, match=rf"rows.jsonl:1 .*set data.ignore=\[{part}\]"):
        encoded(job(base, [row], "data.target=label", template=BARE))
    check(job(base, [row], "data.target=label", f"data.ignore=[{part}]", template=BARE), 1, 1)
    assert f"train: 1 rows with {part} ignored" in capsys.readouterr().out


@pytest.mark.parametrize("stream", [False, True])
def test_plain_text_amid_conversations_is_a_bad_row_but_a_file_of_it_is_not(base, stream):
    rows, setting = [{"messages": [user("a"), assistant("b")]}, {"messages": "N/A"}], f"data.stream={stream}"
    with pytest.raises(Refusal, match="rows.jsonl:2 has no messages in column 'messages'"):
        check(job(base, rows, setting), 1, 1)
    both = f"data.train=[rows.jsonl, {tiny.write_table('plain.jsonl', rows[1:])}]"
    assert check(job(base, rows[:1], setting, both), 1, 1)["data"]["train"]["rows"] == 2


@pytest.mark.parametrize("numbered", [False, True])
def test_the_messages_that_are_rendered_grow_in_line_with_the_turns(base, monkeypatch, numbered):
    """A template that numbers its turns has to be rendered whole, and is right all the same."""
    template = CHATML.replace("{{ m.role }}", "{{ m.role }} {{ loop.index }}") if numbered else CHATML
    kind, rendered = type(transformers.AutoTokenizer.from_pretrained(base)), []
    render = kind.apply_chat_template
    monkeypatch.setattr(kind, "apply_chat_template", lambda *a, **k: rendered.append(len(a[1])) or render(*a, **k))
    totals = []
    for count in 20, 80:
        messages = [user("a"), assistant("b")] * count
        rendered.clear()
        found = encoded(
            job(
                base,
                [{"messages": messages}],
                "data.max_length=auto",
                "model.config.max_position_embeddings=9999",
                template=template,
            )
        )
        totals.append(sum(rendered))
        assert found == [expected(base, messages, template)]
    assert numbered or totals[1] < 5 * totals[0]


@pytest.mark.parametrize(
    ("messages", "setting", "said"),
    [
        (WITH_CALL, "seed=0", "rows.jsonl:1 has a tool call .message 3. that the chat template leaves out"),
        ([user([{"type": "image_url", "image_url": "a.png"}]), assistant("b")], "seed=0", "type 'image_url'"),
        ([user("<|start|>user\na"), assistant("b")], "seed=0", "has been through a chat template already"),
        ([user("a"), assistant("b", weight=0.5)], "seed=0", "weight 0.5, which takes 0 or 1"),
        ([user("a"), assistant("b", weight=0)], "seed=0", "no assistant message to learn from"),
        ('[{"role": "user", "content": "cut sh', "seed=0", "not valid JSON"),
        (HISTORY, "data={template: '{q} {a}', target: a}", "would give the answer away"),
        (HISTORY, "options.chat_template=null", "no chat template.*options.chat_template"),
        (HISTORY, "options.chat_template=missing.jinja", "no template, and no file"),
        (HISTORY, "options.chat_template='{% for %}'", "chat template cannot be read, in its line 1"),
        (HISTORY, "data.template='{a'", "data.template cannot be read"),
        (HISTORY, "data.template='{\"a\": 1}'", "braces that hold more or less than a name"),
    ],
)
def test_mistakes_are_named(base, messages, setting, said):
    with pytest.raises(Refusal, match=said):
        encoded(job(base, [{"messages": messages}], setting, template=BARE))


def test_dropped_reasoning_and_a_dropped_second_call_are_reported(base, capsys):
    rows = [{"messages": [user("a"), assistant("<think>hmm</think>b")]}]
    with pytest.raises(Refusal, match="has reasoning in its last answer"):
        encoded(job(base, rows, template=SHAPES["prompts for reasoning, and drops all of it"]))
    check(
        job(
            base,
            [{"messages": [user("a"), assistant("<think>hmm</think>b"), *HISTORY[:2]]}],
            template=SHAPES["keeps only the last reasoning"],
        ),
        1,
        1,
    )
    assert "leaves out the reasoning of earlier answers" in capsys.readouterr().out
    rows = [{"messages": [user("a"), assistant("", tool_calls=[CALL, CALL])]}]
    with pytest.raises(Refusal, match="has a tool call"):
        encoded(job(base, rows, template=CHATML.replace("m.tool_calls or []", "(m.tool_calls or [])[:1]")))


def test_where_the_next_role_ends_an_answer_that_token_is_learnt_and_stops_generation(base):
    roles = "{{ {'user': '<|start|>', 'assistant': '<|header|>', 'tool': '<|call|>', 'system': ''}[m.role] }}"
    calls = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"
    template = "{% for m in messages %}" + roles + "{{ m.content }}" + calls + "{% endfor %}"
    template += "{% if add_generation_prompt %}<|header|>{% endif %}"
    config = job(base, [{"messages": WITH_CALL}], template=template)
    ((ids, learnt),), words = encoded(config), transformers.AutoTokenizer.from_pretrained(base)
    assert words.decode([ids[at] for at in learnt]) == f"{json.dumps(CALL['function'])}<|call|>There.<|start|>"
    create_task(config).save_preprocessing(Path())
    stops = transformers.GenerationConfig.from_pretrained(".").eos_token_id
    assert words.convert_ids_to_tokens(stops) == ["</s>", "<|start|>", "<|call|>"]


def test_a_base_model_learns_to_stop_and_is_exported_with_the_template(base):
    pairs = {"sky?": "blue", "snow?": "white"}
    Path("chat.jinja").write_text(untagged(CHATML))
    settings = "options.chat_template=chat.jinja", "data={test: rows.jsonl, max_target_length: 12}", "run.steps=40"
    config = job(base, [{"messages": [user(q), assistant(a)]} for q, a in pairs.items()], *settings, "optim.lr=1e-2")
    train(config)
    Path("chat.jinja").unlink()
    assert predict(config) == list(pairs.values())
    model, words = (
        kind.from_pretrained("run/model") for kind in (transformers.AutoModelForCausalLM, transformers.AutoTokenizer)
    )
    asked = words.apply_chat_template([user("sky?")], add_generation_prompt=True, return_tensors="pt")
    with torch.no_grad():
        answer = model.generate(**asked, max_new_tokens=12)[0, asked["input_ids"].shape[1] :]
    assert words.decode(answer) == "blue<|end|>"


def test_a_preference_keeps_a_system_message_that_only_its_prompt_has(base):
    sides = {side: [user("a"), assistant(side)] for side in ("chosen", "rejected")}
    settings = "task=preference", "data.input=prompt"
    for prompt, before in ([SYSTEM, user("a")], [SYSTEM]), ("a", []), ([user("a")], []):
        example = create_task(job(base, [{"prompt": prompt} | sides], *settings)).dataset("train")[0]
        assert example["chosen_ids"].tolist() == expected(base, before + sides["chosen"])[0][:-1]
    with pytest.raises(Refusal, match="has a prompt in column 'prompt' that its two conversations lack"):
        create_task(job(base, [{"prompt": [user("other")]} | sides], *settings)).dataset("train")
