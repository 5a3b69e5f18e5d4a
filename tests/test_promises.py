"""What was released keeps working: its names, and what users stored with it.

Never edit the runs in `format_1/`, `format_2/` or `release_0_1/`. `public.txt` has the names, commands and
keys that the manual of release 0.2 shows, and changes only with a release.
"""

import dataclasses
import gzip
import hashlib
import inspect
import json
import runpy
import shutil
from pathlib import Path

import pyarrow.parquet
import pytest
import torch
from safetensors.torch import load_file
from transformers.models.llama.modeling_llama import LlamaAttention

import samestep
from samestep import tasks as kit
from samestep.configs.load import load, recipes
from samestep.configs.schema import Config
from samestep.configs.typed import leaves
from samestep.data.sources.encoded import Encoded
from samestep.data.sources.examples import Size
from samestep.data.sources.stream import FileStream, StreamedTable
from samestep.launch.cli import _parser
from samestep.trainer import tasks
from samestep.trainer.run.own_loop.loop import OwnLoop
from samestep.trainer.run.own_loop.step import Step
from support import tiny
from support.ranks import lines, run_main, train
from support.scripts import run_script, under_torchrun

HERE = Path(__file__).parent


def offered():
    for name in samestep.__all__:
        thing = getattr(samestep, name)
        yield signature(name, thing) if inspect.isfunction(thing) else f"class {name}"
    yield signature("Loop", samestep.Loop)
    for name in kit.__all__:
        thing = getattr(kit, name)
        yield signature(f"tasks.{name}", thing) if inspect.isfunction(thing) else f"tasks.{name}"
    for prefix, kind in {
        "Task": samestep.Task,
        "Loop": OwnLoop,
        "Step": Step,
        **{f"tasks.{name}": getattr(kit, name) for name in ("TableTask", "HuggingFaceTask", "GenerativeTask", "Row")},
    }.items():
        for name in dir(kind):
            if not name.startswith("_"):
                member = inspect.getattr_static(kind, name)
                yield signature(f"{prefix}.{name}", member) if inspect.isfunction(member) else f"{prefix}.{name}"
    yield from (f"tasks.Encoded.{field.name}" for field in dataclasses.fields(kit.Encoded))
    yield from (f"Report.{field.name}" for field in dataclasses.fields(samestep.Report))
    yield f"Size{samestep.Size._fields}"
    for command, parser in _parser()._subparsers._group_actions[0].choices.items():
        yield from (f"samestep {command} {(a.option_strings or [a.metavar])[-1]}" for a in parser._actions[1:])
    yield from (f"recipe {name}" for name in recipes())
    schemas = {"key ": Config} | {f"task {name} options.": tasks.find(name).Options for name in tasks.BUILT_IN}
    yield from (f"task {name}" for name in tasks.BUILT_IN)
    for prefix, schema in schemas.items():
        for key, _, field in leaves(schema, prefix) if schema else ():
            yield f"{key} = {field.default_factory() if field.default is dataclasses.MISSING else field.default!r}"


def signature(name, function):
    parameters = (p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values())
    return f"{name}({', '.join(map(str, parameters))})"


def is_kept(released, now):
    """A function may have gained parameters that have defaults, if the released ones can be given as before."""
    name, bracket, parameters = released.partition("(")
    later = (line for line in now if bracket and line.startswith(f"{name}({parameters[:-1]}, "))
    return released in now or any("=" in line[len(released) :].partition(",")[0] for line in later)


def test_all_that_the_released_manual_shows_is_still_offered():
    listed, now = (HERE / "public.txt").read_bytes(), set(offered())
    assert hashlib.sha256(listed).hexdigest()[:16] == "8c8af084dcf8e91b"
    changed = [line for line in listed.decode().splitlines() if not is_kept(line, now)]
    # The changelog has these.
    defaults = ["key data.max_length = 512", "key data.max_target_length = 128", "key run.compile = False"]

    assert changed == [*defaults, "task causal_lm options.split_long = False"]


@pytest.fixture
def stored():
    shutil.copytree(HERE / "format_1", ".", dirs_exist_ok=True)
    return load_file("step-4.safetensors")


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_run_in_format_1_resumes(stored, ranks):
    """It was saved at step 2 by two sharded ranks. Left alone, that run went on to step-4.safetensors."""
    reports = train(load("run/config.yaml", ["run.steps=4", "memory.shard=auto"]), ranks)
    assert [report.step for report in reports] == [3, 4]
    torch.testing.assert_close(load_file("run/model/model.safetensors"), stored, rtol=0, atol=1e-6)
    assert [record["step"] for record in lines("run/metrics.jsonl") if "train/loss" in record] == [1, 2, 3, 4]


def test_a_run_in_format_1_exports_and_reports_without_its_data_or_model(stored):
    shutil.rmtree("model")
    shutil.rmtree("run/model")
    Path("rows.csv").unlink()
    assert (run_main("export", "run"), run_main("report", "run")) == (0, 0)
    exported = load_file("run/model/model.safetensors")
    # The release's own export of that step lay beside the checkpoint.
    torch.testing.assert_close(exported, load_file(HERE / "format_1/run/model/model.safetensors"), rtol=0, atol=0)


@pytest.fixture
def no_dropout(monkeypatch):
    """The stored runs have dropout, whose masks no release promises. Release 0.2 took them to their ends without it."""
    monkeypatch.setattr(LlamaAttention, "attention_dropout", property(lambda _: 0.0, lambda *_: None), raising=False)
    monkeypatch.setenv("SAMESTEP_CACHE", "cache")


def test_a_stored_run_with_dropout_goes_on_with_the_same_masks_on_any_ranks():
    shutil.copytree(HERE / "release_0_1/halfway", ".", dirs_exist_ok=True)
    shutil.copytree("sharded", "alone")
    losses = [report.loss for report in train(load("sharded/config.yaml"), 2)]
    alone = train(load("alone/config.yaml", ["run.dir=alone", "batch.micro=1", "memory.shard=auto"]))
    assert [report.loss for report in alone] == pytest.approx(losses, rel=1e-5)
    without = [record["train/loss"] for record in lines("sharded-end.jsonl") if "train/loss" in record]
    assert lines("sharded/metrics.jsonl")[-1]["train/loss"] != pytest.approx(without[-1], rel=1e-4)


@pytest.mark.parametrize(("name", "ranks"), [("lora", 1), ("frozen", 2), ("sharded", 2)])
def test_a_run_that_release_0_1_left_half_done_reaches_the_weights_that_it_would_have(name, ranks, no_dropout):
    """It was stopped in mid-epoch, with AdamW and a falling rate."""
    shutil.copytree(HERE / "release_0_1/halfway", ".", dirs_exist_ok=True)
    assert [report.step for report in train(load(f"{name}/config.yaml"), ranks)] == [4, 5, 6, 7, 8]
    expected = load_file(f"{name}-end.safetensors")
    torch.testing.assert_close(load_file(f"{name}/model/model.safetensors"), expected, rtol=0, atol=1e-5)
    losses = [record["train/loss"] for record in lines(f"{name}/metrics.jsonl") if "train/loss" in record]
    assert losses == pytest.approx([r["train/loss"] for r in lines(f"{name}-end.jsonl") if "train/loss" in r], rel=1e-5)


@pytest.mark.parametrize("folder", ["format_2", "format_2/four_bits"])
def test_a_run_in_format_2_resumes(folder, no_dropout):
    """One has a moving average, the other a pretrained file and 4-bit layers. Each went on to its end.safetensors."""
    shutil.copytree(HERE / folder, ".", dirs_exist_ok=True)
    shutil.copy(HERE / "release_0_1/halfway/rows.csv", ".")
    assert [report.step for report in train(load("run/config.yaml"))] == [4, 5, 6, 7, 8]
    torch.testing.assert_close(
        load_file("run/model/model.safetensors"), load_file("end.safetensors"), rtol=0, atol=1e-5
    )


def test_the_lint_rule_finds_a_private_member_in_a_task():
    Path("task.py").write_text("class Mine:\n    def _table(self):\n        return self._pretrained, self._mine\n")
    faults = runpy.run_path(str(HERE.parent / "tools/check_built_in_tasks.py"))["faults"]([Path("task.py")])
    assert [fault.split(" is ")[0] for fault in faults] == ["task.py:2: _table", "task.py:3: _pretrained"]


@pytest.mark.parametrize(
    ("ending", "checksum"),
    [("jsonl", "7a9ff8607db1"), ("csv", "89a493e42a8c"), ("jsonl.gz", "f1b5bb420a0b"), ("parquet", "0507ea083267")],
)
def test_a_stored_cursor_of_a_stream_leads_to_the_rows_that_it_did(ending, checksum):
    """A checkpoint names a place in the order, so the order is a part of its format."""
    rows, path = [{"text": f"{at} " + "word " * (at % 40)} for at in range(90_000)], Path(f"a.{ending}")
    if ending == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, use_dictionary=False)
    else:
        content = Path(tiny.write_table(f"a.{ending.removesuffix('.gz')}", rows)).read_bytes()
        path.write_bytes(gzip.compress(content, 1) if ending.endswith(".gz") else content)
    data = load({"data": {"train": str(path), "target": None}}).data
    dataset = StreamedTable(
        data, lambda rows: [[Encoded(dict(row.cells), Size())] for row in rows], lambda get, at: get(at), 9
    )
    source = FileStream(dataset, "train", 400, seed=3)
    examples, _ = source.next({"epoch": 1, "place": [0, [], 30_000], "at": 7})
    assert hashlib.sha256(json.dumps(source.load_all(examples)).encode()).hexdigest()[:12] == checksum


def test_a_loop_of_release_0_2_resumes():
    """Its script ran to step 2 there. A copy of that run went on to end.safetensors."""
    shutil.copytree(HERE / "format_2/loop", ".", dirs_exist_ok=True)
    under_torchrun(1, lambda: run_script(Path("train.txt").read_text()), "run.steps=4")
    assert "Resuming from run/checkpoints/step-00000002" in Path("run/logs/rank-0.log").read_text()
    torch.testing.assert_close(load_file("run/model/model.safetensors"), load_file("end.safetensors"))
