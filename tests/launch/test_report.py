import json
import re
from html.parser import HTMLParser
from pathlib import Path

from support import tiny
from support.ranks import run_main, train
from support.toy import Toy, toy

HOSTILE = '<script>alert(1)</script><img src="//a">'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_runs_overlay_with_their_restarts_and_plans():
    train(toy("run={dir: a, steps: 5}"), task=Toy)
    train(toy("run={dir: a, steps: 10}"), 2, Toy)
    train(toy("run={dir: b, steps: 7}"), task=Toy)
    assert run_main("report", "a", "b", "--to", "both.html") == 0
    page = Page("both.html")
    assert [len(line["points"].split()) for line in page.all("polyline")[:2]] == [10, 7]
    assert {path["d"] for path in page.all("path") if path.get("class") == "restart"} == {"M224.0 10V176"}  # halfway
    assert all(part in page.text for part in ("eval/accuracy", "memory/peak_bytes", "2 cpu ranks", "share per rank"))
    assert "optimizer" in page.text


def test_users_text_stays_text_and_the_page_needs_nothing_else(cases):
    file = tiny.write_table("eval.csv", [{"text": HOSTILE, "label": "a"}])
    train(cases["classification"].config(f"data.eval={file}", "run.dir=<b>&run"))
    train(cases["image_lm"].config())
    assert run_main("report", "<b>&run", "run") == 0
    page = Page("<b>&run/report.html")
    assert HOSTILE in page.text
    assert not page.all("script") + page.all("b") + page.all("link")
    assert {image["src"][:14] for image in page.all("img")} == {"data:image/png"}


def test_a_long_or_broken_log_gives_a_small_page(capsys):
    Path("run").mkdir()
    assert run_main("report", "run") == 2
    assert "run has no metrics.jsonl" in capsys.readouterr().err
    records = ({"step": step, "train/loss": 1 / step if step % 7 else None, "train/lr": 0} for step in range(1, 10**5))
    Path("run/metrics.jsonl").write_text("\n".join(map(json.dumps, records)) + '\n{"step": 1000')
    assert run_main("report", "run") == 0
    text = Path("run/report.html").read_text()
    assert (len(text) < 30_000, re.search(r"\bnan\b", text)) == (True, None)
