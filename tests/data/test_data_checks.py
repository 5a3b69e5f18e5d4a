"""Labels, numbers, media, bad rows, the holdout and the data report."""

import hashlib
import json
import os
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from samestep.configs.errors import Refusal
from samestep.data import cache
from samestep.data.readers import media
from samestep.data.readers.row import BadRow, Row
from samestep.data.sources.prepared import TableSource
from samestep.launch.check import check
from samestep.trainer.run.sources import open_sources
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import create_task
from support import tiny
from support.ranks import evaluate, predict, train
from support.toy import Toy, toy


def table(labels, name="mine.csv", texts=None):
    rows = zip(texts or [f"cat {at}" for at in range(len(labels))], labels, strict=True)
    return tiny.write_table(name, [{"text": text, "label": label} for text, label in rows])


def task_of(case, file, *overrides):
    return create_task(case.config(f"data={{train: {file}, eval: null, test: null}}", *overrides))


def sources_of(config, kind=None):
    return open_sources(create_task(config, kind), Mesh(), ["train", "eval"])


@pytest.mark.parametrize(
    ("cells", "names", "indices"),
    [
        (["Yes", "no ", "YES", " Yes", "no"], ["no", "Yes"], [1, 0, 1, 1, 0]),
        (["1", "5.0", "1.0", "5,0", "10"], ["1", "5", "10"], [0, 1, 0, 1, 2]),
        (["NA", "null", "None", "nan"], ["NA", "nan", "None", "null"], [0, 3, 2, 1]),
        (["좋음", unicodedata.normalize("NFD", "좋음"), "좋음", "x"], ["x", "좋음"], [1, 1, 1, 0]),
    ],
)
def test_spellings_of_one_label_are_one_class(cases, cells, names, indices):
    task = task_of(cases["classification"], table(cells))
    assert (list(task.model_config.id2label.values()), task.dataset("train").column("label")) == (names, indices)


def test_stated_labels_stay_apart(cases):
    task = task_of(cases["classification"], table(["A", "a", "A"]), "options.labels=[a, A]")
    assert task.dataset("train").column("label") == [1, 0, 1]


@pytest.mark.parametrize(
    ("cells", "override", "values"),
    [
        (["0,5", "1,250", "-2"], "seed=0", [0.5, 1.25, -2]),
        (["1.234,5", "1.000"], "seed=0", [1234.5, 1000]),
        (["1,234.5", "1,000", "2e-1"], "seed=0", [1234.5, 1000, 0.2]),
        (["1,234", "2,500"], "options.decimal=comma", [1.234, 2.5]),
    ],
)
def test_decimal_marks(cases, cells, override, values):
    assert task_of(cases["classification"], table(cells), override).dataset("train").column("label") == values


@pytest.mark.parametrize(
    ("cells", "said"),
    [(["1,234", "2,500"], "mine.csv:2 has the target '1,234'.*options.decimal"), (["0.5", "1.5", "2,5"], "mine.csv:4")],
)
def test_an_unclear_number_is_asked_about(cases, cells, said):
    with pytest.raises(Refusal, match=said):
        task_of(cases["classification"], table(cells)).dataset("train")


def test_a_manifest_from_windows_or_macos_finds_its_files():
    Path("data/my clips").mkdir(parents=True)
    (file := Path("data/my clips/한글 é.wav")).touch()
    for cell in (
        "my clips\\한글 é.wav",
        ' ".\\my clips\\한글 é.wav"',
        unicodedata.normalize("NFD", "my clips/한글 é.wav"),
    ):
        assert Row("data/train.csv", 2, {}).path(cell) == file.absolute()


@pytest.mark.parametrize(
    ("image", "name", "colour"),
    [
        (Image.new("L", (4, 4), 100), "a.png", (100, 100, 100)),
        (Image.new("I;16", (4, 4), 100 * 257), "a.png", (100, 100, 100)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "a.jpg", (255, 0, 0)),
        (Image.new("RGBA", (4, 4), (9, 9, 9, 0)), "a.png", (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 51)), "a.png", (204, 204, 204)),
    ],
)
def test_an_image_has_the_colour_that_a_viewer_shows(image, name, colour):
    image.save(name)
    assert media.read_image(Path(name)).getpixel((1, 1)) == colour


def test_a_photo_is_turned_upright():
    upright, exif = Image.linear_gradient("L").resize((4, 8)).convert("RGB"), Image.Exif()
    exif[0x0112] = 6
    upright.rotate(90, expand=True).save("a.png", exif=exif)
    assert np.array_equal(media.read_image(Path("a.png")), upright)


def test_media_past_the_limits_are_refused():
    Image.new("1", (13_000, 12_000)).save("a.png")
    with pytest.raises(BadRow, match="more than 150,000,000 pixels"):
        media.read_image(Path("a.png"))
    with pytest.raises(BadRow, match="limit of 60 minutes"):
        media.read_audio(Path(tiny.write_audio("a.wav", np.zeros((1, 361_000)), rate=100)), 16_000)


def test_bad_rows_stop_the_run_or_are_skipped_and_counted(cases, capsys):
    case = cases["classification"]
    for split, rows in ("train", case.train), ("eval", case.eval):
        tiny.write_table(f"{split}.csv", [rows[0], {"text": "", "label": "a"}, *rows[1:]])
    with Path("eval.csv").open("a") as file:
        file.write("one, two,a\n")
    files = "data={train: train.csv, eval: eval.csv, test: eval.csv}"
    with pytest.raises(Refusal, match=r"(?s)1 bad row:\n  train.csv:3 has nothing.*data.skip_bad=true"):
        train(case.config(files))
    reports = train(config := case.config(files, "data.skip_bad=true"))
    assert "Skipping 2 bad rows of data.eval:\n  eval.csv:3 has nothing" in capsys.readouterr().out
    assert (case.error() < 1e-5, reports[-1].scores["loss"]) == (True, pytest.approx(case.reference[2], rel=1e-5))
    clean = predict(case.config())
    assert predict(config, ranks=2) == [clean[0], None, *clean[1:], None]


def test_a_bad_row_takes_its_group_with_it(cases):
    file = table("abcabc", texts=["x", "x", "x", "", "x", "x"])
    dataset = task_of(cases["classification"], file, "batch.group=2", "data.skip_bad=true").dataset("train")
    assert [TableSource(dataset, "train", 2).where(row) for row in range(4)] == [
        f"mine.csv:{line}" for line in (2, 3, 6, 7)
    ]


def test_media_that_change_or_turn_up_are_never_served_stale(cases):
    rng = np.random.default_rng(0)
    tiny.write_audio("a.wav", rng.normal(size=(1, 3000)))
    file = tiny.write_table("mine.csv", [{"audio": name, "text": "a"} for name in ("a.wav", "b.wav")])

    def clips():
        dataset = task_of(cases["ctc_layer_norm"], file, "data.skip_bad=true").dataset("train")
        return [dataset[row]["audio"][0] for row in range(len(dataset))]

    (first,), before = clips(), os.stat("a.wav")
    tiny.write_audio("a.wav", rng.normal(size=(1, 3000)))
    os.utime("a.wav", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert clips() != [first]
    tiny.write_audio("b.wav", rng.normal(size=(1, 3000)))
    assert len(clips()) == 2


def test_a_holdout_is_seeded_and_takes_whole_groups():
    def held(*overrides):
        sources = sources_of(toy("data.holdout=0.2", "batch={size: 10, group: 5}", *overrides), Toy)
        train, eval = ([e.dataset[at]["row"] for at in range(len(e))] for e in sources.values())
        assert sorted(train + eval) == list(range(50))
        return eval

    assert [row % 5 for row in held()] == [0, 1, 2, 3, 4] * 2
    assert held() == held() != held("seed=1")
    assert len(held("data.holdout=15")) == 15


def test_a_holdout_takes_whole_videos(cases):
    sources = sources_of(cases["audio_visual"].config("data={eval: null, holdout: 0.1}"))
    train, eval = ({e.where(at) for at in range(len(e))} for e in sources.values())
    assert (len(train), len(eval), train & eval) == (2, 1, set())


def test_eval_scores_the_rows_that_training_held_out(cases):
    config = cases["classification"].config("data={eval: null, holdout: 4}", "eval.best=loss")
    reports = train(config, ranks=2)
    assert (len(reports[0].rows), evaluate(config)) == (10, pytest.approx(reports[-1].scores))


def test_the_report_shows_what_the_rows_are_like(cases, capsys, monkeypatch):
    monkeypatch.setattr(cache, "NEWS_EVERY", 0)
    table(["a", "A ", "a", "b\x1b[2J"], texts=["x", "xx", "xxx", "x" * 30])
    table(["a", "a"], "eval.csv", texts=["new", "xx"])
    config = cases["classification"].config("data={train: mine.csv, eval: eval.csv, test: null, max_length: 12}")
    facts, output = check(config, 1, 1)["data"], capsys.readouterr().out
    assert facts["train"]["length"] == {
        "min": 3,
        "median": 4,
        "max": 12,
        "histogram": [0] * 3 + [1] * 3 + [0] * 5 + [1],
    }
    assert (facts["train"]["truncated"], facts["eval"]["also_in_train"]) == (1, 1)
    for line in (
        "Preparing data.train (mine.csv): 4 rows so far",
        "1 (25%)",
        r"train labels: a 3 (75%), b\x1b[2J 1 (25%)",
        "1 labelled 'A' count as 'a'",
        "1 rows of data.eval are in data.train too: eval.csv:3",
    ):
        assert line in output


def test_rows_prepared_by_several_processes_are_those_of_one(cases, monkeypatch):
    rows = [{"text": text, "label": "abc"[at % 3]} for at, text in enumerate(tiny.sentences(3000, 0))]
    rows[1700]["text"] = ""
    files = [tiny.write_table("a.jsonl", rows[:1000]), tiny.write_table("b.jsonl", rows[1000:])]
    monkeypatch.setattr("samestep.data.processes._ALONE", 0)
    monkeypatch.setattr("samestep.data.sources.prepare.cores", lambda: 3)
    config = cases["classification"].config(f"data={{train: {files}, skip_bad: true}}")
    dataset, good = create_task(config).dataset("train"), rows[:1700] + rows[1701:]
    words = transformers.AutoTokenizer.from_pretrained(config.model.name)
    assert [example["input_ids"].tolist() for example in map(dataset.__getitem__, range(len(dataset)))] == words(
        [row["text"] for row in good]
    )["input_ids"]
    assert (dataset.facts["gaps"], dataset.facts["faults"]) == ([1700], ["b.jsonl:701 has nothing in column 'text'."])
    content = "".join(json.dumps(row, sort_keys=True) for row in good)  # as released checkpoints have it
    assert dataset.facts["fingerprint"] == hashlib.sha256(content.encode()).hexdigest()
