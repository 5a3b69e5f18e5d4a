"""samestep never deletes or overwrites what it did not write, and never trusts what is stale or damaged."""

import dataclasses
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.data import TensorDataset

import samestep
from samestep.configs.errors import Failure, Refusal
from samestep.configs.load import load
from samestep.data import cache
from samestep.data.cache import make_room
from samestep.launch.init import init
from samestep.trainer.tasks import create_task
from support import tiny
from support.cases import assert_is_reference
from support.ranks import first_then_long, predict, run_main, train
from support.toy import Toy, toy, weights


def contents(folder):
    """Without what `samestep status` reads."""
    files = (path for path in Path(folder).rglob("*") if path.name not in (".status.json", ".failure.txt"))
    return {path: path.read_bytes() for path in files if path.is_file()}


def put(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text('{"step": 1, "loss": 2}\n')


def test_a_model_in_the_runs_base_folder_is_refused_and_left_whole(cases):
    shutil.copytree(cases["answers"].settings["model"]["name"], "exp/base")
    before = contents("exp")
    with pytest.raises(Refusal, match="exp/base was not written by samestep"):
        train(cases["answers"].config("model.name=exp/base", "run.dir=exp"))
    assert contents("exp") == before


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "starts.jsonl", "samples.json", "samples/0-input.png", "predictions.jsonl", "model/a.pt"]
)
def test_a_users_file_of_one_of_our_names_is_refused(name):
    put(name)
    before = contents(".")
    with pytest.raises(Refusal, match="set another run.dir"):
        (predict if "predictions" in name else train)(toy("run.dir=."), 1, Toy)
    assert contents(".") == before


def test_a_users_config_and_other_files_stay_in_a_shared_folder():
    put("config.yaml", ".notes.partial", "report.html")
    train(toy("run.dir=.", "checkpoint={every: 1, keep: 1}", "run.steps=2"), 1, Toy)
    put("checkpoints/step-00000002/notes.txt")
    train(toy("run.dir=.", "checkpoint={every: 1, keep: 1}"), 1, Toy)
    assert run_main("report", ".") == 2
    names = "config.yaml", ".notes.partial", "report.html", "checkpoints/rest-of-step-00000002/notes.txt"
    assert {Path(name).read_text() for name in names} == {'{"step": 1, "loss": 2}\n'}


def test_an_export_goes_through_a_link_and_keeps_the_users_files(cases):
    case = cases["answers"]
    put("repository/README.md", "repository/model.onnx", "repository/.git/HEAD")
    theirs = contents("repository")
    Path("run").mkdir()
    Path("run/model").symlink_to("../repository")
    train(case.config("run.steps=1"))
    Path("repository/generation_config.json").write_text(edited := '{"max_length": 7}')
    before = contents("repository")
    assert train(case.config("run.steps=1")) == []
    assert contents("repository") == before
    train(case.config())
    assert case.error("repository") < 1e-5
    assert contents("repository").items() >= theirs.items()
    assert (Path("run/model").is_symlink(), Path("repository/generation_config.json.yours").read_text()) == (
        True,
        edited,
    )


def test_an_export_removes_what_the_last_one_wrote_and_it_does_not(cases):
    train(cases["answers"].config("model.lora={rank: 2, merge: false}", "run.dir=adapter"))
    train(cases["answers"].config())
    assert run_main("export", "adapter", "--to", "both") == run_main("export", "run", "--to", "both") == 0
    assert {*os.listdir("both")} == {*os.listdir("run/model")}


def test_a_full_disk_while_the_tokenizer_is_written_gets_the_usual_message(cases, monkeypatch):
    def save(tokenizer, *_, **__):
        tokenizer.backend_tokenizer.save("/dev/full")

    monkeypatch.setattr(transformers.PreTrainedTokenizerBase, "save_pretrained", save)
    with pytest.raises(Failure, match="No space left on device.*Free some space"):
        train(cases["answers"].config())


def test_a_missing_tokenizer_package_gets_its_install_command(cases):
    folder = Path(tiny.bert("japanese"))
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\na\n")
    settings = {"tokenizer_class": "BertJapaneseTokenizer", "word_tokenizer_type": "mecab"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    with pytest.raises(Refusal, match="^[^\n]*needs a package that is missing: pip install fugashi[^\n]*$"):
        train(cases["classification"].config("model.name=japanese"))


@pytest.fixture
def own_cache(monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")
    return lambda: sorted(Path("cache").glob("*/examples.arrow"))


def test_a_tokenizers_settings_are_part_of_the_key_and_a_paths_spelling_is_not(cases, own_cache):
    case = cases["classification"]
    shutil.copytree(case.settings["model"]["name"], "given")
    tiny.write_table("t.csv", [{"text": "abcdefgh", "label": label} for label in "abc"])
    for path, side in ("t.csv", "right"), ("./t.csv", "right"), (Path("t.csv").absolute(), "left"):
        transformers.AutoTokenizer.from_pretrained("given", truncation_side=side).save_pretrained("given")
        expected = transformers.AutoTokenizer.from_pretrained("given")("abcdefgh", truncation=True, max_length=5)
        dataset = create_task(case.config("model.name=given", f"data={{train: {path}, max_length: 5}}")).dataset(
            "train"
        )
        assert dataset[0]["input_ids"].tolist() == expected.input_ids
    assert len(own_cache()) == 2


def zero_a_block(path):
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(256))


@pytest.mark.parametrize("harm", first_then_long([zero_a_block, Path.unlink]))
@pytest.mark.parametrize(
    ("name", "files"), first_then_long([("answers", "*/*.[aj]*"), ("ctc_group_norm", "frozen/*/*")])
)
def test_a_damaged_cache_is_rebuilt(cases, own_cache, harm, name, files):
    case, setting = cases[name], "model.train_only=[lm_head]"
    train(case.config(setting, "run.dir=first"))
    for path in (
        harmed := [path for path in Path("cache").glob(files) if path.stem not in ("checksums", "samestep-entry")]
    ):
        harm(path)
    train(case.config(setting))
    assert harmed
    assert case.error(expected=case.load("first/model")) == 0


def test_the_least_recently_used_entries_go_first_but_none_in_use_and_no_file_of_the_user(
    cases, own_cache, monkeypatch
):
    def fill(folder):
        (folder / "content").write_bytes(bytes(100_000))

    mine = [
        Path("cache", name, "mine.txt") for name in ("notes", "a" * 24, f"frozen/{'b' * 24}", "c" * 24 + ".partial")
    ]
    for path in mine:
        put(path)
        os.utime(path.parent, (1, 1))
    dataset = create_task(cases["answers"].config()).dataset("train")
    entries = [cache.entry(key, fill) for key in range(4)]
    for age, folder in enumerate([*entries[::-1], dataset.folder], 1):
        os.utime(folder, (time.time() - 60 * age,) * 2)
    cache.entry(0, fill)
    monkeypatch.setenv("SAMESTEP_CACHE_LIMIT", "250KB")
    make_room(cache.root())
    assert [folder.exists() for folder in entries] == [True, False, False, True]
    assert [path for path in [dataset.folder, *mine] if not path.exists()] == []


def test_what_a_killed_preparation_left_is_evicted_but_not_one_that_is_under_way(own_cache, monkeypatch):
    program = "import os, samestep.data.cache as c; c.entry(0, lambda f: (c.tell(f, 'x' * 9999), os._exit(0)))"
    subprocess.run([sys.executable, "-c", program], check=True, timeout=60)
    (abandoned,) = cache.root().glob("*.partial")

    def fill(folder):
        (folder / "content").write_bytes(bytes(9999))
        for each in abandoned, folder:
            os.utime(each, (1, 1))
        make_room(cache.root())

    monkeypatch.setenv("SAMESTEP_CACHE_LIMIT", "2KB")
    assert ((cache.entry(1, fill) / "content").stat().st_size, abandoned.exists()) == (9999, False)


def test_frozen_outputs_stay_within_the_limit(cases, own_cache, monkeypatch):
    monkeypatch.setenv("SAMESTEP_CACHE_LIMIT", "1KB")
    assert_is_reference(cases["ctc_group_norm"], train(cases["ctc_group_norm"].config()))
    train(cases["ctc_group_norm"].config("model.train_only=[lm_head]", "run.dir=head"))
    assert [path.name for path in Path("cache").glob("frozen/*/*")] == ["samestep-entry"]


def test_an_own_task_does_not_resume_on_a_corrected_file_or_on_other_source():
    config = load(init("own_task"), ["wandb.mode=disabled", "run.steps=1", "device=cpu"])
    train(config)
    source, table = Path("samples/own_task/my_task.py"), Path(config.data.train)
    source.write_text(source.read_text() + "# edited\n")
    with pytest.raises(Refusal, match="the source of samples/own_task/my_task.py:MyTask has changed"):
        train(config)
    rows = table.read_text().splitlines()
    rows[2] = rows[2][:-1] + str((int(rows[2][-1]) + 1) % 3)
    table.write_text("\n".join(rows))
    with pytest.raises(Refusal, match="data.train: other content"):
        train(config)


@pytest.mark.parametrize("change", ["negated", "one label", "rounding"])
def test_nor_on_other_values_in_memory(change):
    class InMemory(samestep.Task):
        features, labels = torch.randn(1000, 3), torch.zeros(1000, dtype=torch.long)

        def dataset(self, split):
            return TensorDataset(self.features, self.labels) if split == "train" else None

        def model(self):
            return torch.nn.Linear(3, 2)

        def loss(self, model, batch):
            return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum")

    train(toy("run.steps=1"), 1, InMemory)
    before = weights()
    InMemory.features *= {"negated": -1, "rounding": 1 + 1e-7}.get(change, 1)
    InMemory.labels[5] = change == "one label"
    if change == "rounding":
        train(toy("run.steps=2"), 1, InMemory)
        assert not torch.equal(weights(), before)
        return
    with pytest.raises(Refusal, match="data.train: other content"):
        train(toy("run.steps=2"), 1, InMemory)


def test_a_blank_test_row_gets_a_null_and_an_encoding_is_named(cases, capsys):
    Path("t.csv").write_bytes(
        "text\nこれは本当にすばらしい映画でした。\n\nとてもつまらなくて、途中で寝てしまいました①\n".encode("cp932")
    )
    predictions = predict(cases["classification"].config("data.test=t.csv"))
    assert [prediction is None for prediction in predictions] == [False, True, False]
    assert "t.csv is not UTF-8, and is read as cp932" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("task", "hint"), [("dpo", "task 'dpo'. The built-in"), ("casual_lm", "Did you mean causal_lm")]
)
def test_only_what_is_near_is_suggested(task, hint):
    with pytest.raises(Refusal, match=hint):
        train(toy(f"task={task}"))


def test_an_edited_copy_of_a_saved_config_stays():
    train(toy("run.steps=1"), 1, Toy)
    Path("run/config.yaml").write_text(edited := Path("run/config.yaml").read_text().replace("steps: 1", "steps: 3"))
    train(load("run/config.yaml", ["run.steps=2"]), 1, Toy)
    assert Path("run/config.yaml").read_text() == edited


def test_a_file_that_the_task_writes_does_not_block_a_resume():
    class Writing(Toy):
        Options = dataclasses.make_dataclass("Options", [("out", str, "")], bases=(Toy.Options,))

        def export(self, model, folder):
            super().export(model, folder)
            Path(self.options.out).write_text(str(model.head.bias))

    for steps in 1, 2, 3:
        assert len(train(toy("options.out=bias.json", f"run.steps={steps}"), 1, Writing)) == 1


def test_predictions_that_were_corrected_by_hand_are_kept():
    predict(toy(), 1, Toy)
    predict(toy(), 1, Toy)
    Path("run/predictions.jsonl").write_text(corrected := '{"prediction": 7}\n')
    predict(toy(), 1, Toy)
    assert [path.read_text() for path in Path("run").glob("*.yours*")] == [corrected]
