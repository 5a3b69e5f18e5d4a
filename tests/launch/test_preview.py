"""Seeing a row as the model gets it: in `samestep check`, in the run's folder and in the report."""

import html
import json
from pathlib import Path

import pytest
import transformers

from samestep.launch.check import check
from support import tiny
from support.ranks import run_main, train

HOSTILE = '</mark><script>alert(1)</script>\x1b[2J\n  LEARNT  "no"'


def test_the_learnt_part_is_marked_and_users_text_stays_text(cases, capsys):
    turns = [{"role": "user", "content": HOSTILE}, {"role": "assistant", "content": "<b>ok</b> "}]
    file = tiny.write_table("rows.jsonl", [{"messages": turns}] * 4)
    config = cases["chat"].file(f"data={{train: {file}, eval: null, test: null}}", "run.steps=1")
    words = transformers.AutoTokenizer.from_pretrained(cases["chat"].settings["model"]["name"])
    given = words.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)

    assert run_main("check", config, "--rows", "2") == 0
    shown = capsys.readouterr().out
    row = f'as the model gets it\n  given   {json.dumps(given)}\n  LEARNT  "<b>ok</b> </s>"\n'
    assert f"rows.jsonl:1, {row}rows.jsonl:2, {row}  Batches" in shown
    assert "\x1b" not in shown

    train(cases["chat"].config(f"data={{train: {file}, eval: null, test: null}}", "run.steps=1"))
    assert Path("run/logs/preview.txt").read_text().count(row) == 3
    assert run_main("report", "run") == 0
    page = Path("run/report.html").read_text()
    assert page.count(f"<mark>{html.escape('<b>ok</b> </s>')}</mark>") == 3
    assert "<script" not in page


@pytest.mark.parametrize("name", ["classification", "t5", "ctc_group_norm", "image_lm"])
def test_each_task_shows_its_first_row(cases, name):
    case = cases[name]
    ((given, _), (learnt, is_learnt)), row = check(case.config(), 1, 1)["preview"][0]["pieces"], case.train[0]
    text, target = {
        "classification": lambda: (f"<s>{row['text']}</s>", row["label"]),
        "t5": lambda: (row["translation"]["en"], f"{row['translation']['ro']}</s>"),
        "ctc_group_norm": lambda: ("s of audio", row["text"].upper().replace(" ", "|")),
        "image_lm": lambda: (row["text"], f"{row['label']}</s>"),
    }[name]()
    assert (text in given, learnt, is_learnt) == (True, target, True)
