import json
import os
import shutil
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from samestep.configs.errors import Failure, Refusal
from samestep.trainer.checkpoint import manifest, store
from samestep.trainer.run import commands
from samestep.trainer.step.mesh import Mesh
from support import tiny
from support.cases import vector
from support.ranks import first_then_long, lines, on_ranks, run_main, stop_at, train
from support.toy import Toy, distance, toy, weights
from support.wandb_files import history, offline_files

pytestmark = pytest.mark.usefixtures("untraced")


def records(run="run"):
    timed = ("train/rows_per_s", "train/tokens_per_s", "train/seconds_per_step", "train/data_wait", "train/rank_wait")
    timed += ("memory/peak_bytes", "time")
    return [
        {key: value for key, value in record.items() if key not in timed} for record in lines(f"{run}/metrics.jsonl")
    ]


@pytest.mark.parametrize(
    ("ranks", "setting"),
    first_then_long([(1, "optim.name=adafactor"), (2, "precision=fp16"), (2, "memory.shard=full")]),
)
def test_stopped_anywhere_a_run_ends_bit_for_bit_the_same(ranks, setting):
    settings = "options.dropout=0.3", "log.every=4", "optim.warmup=3", "eval.best=loss", setting
    train(toy(*settings, "run.dir=straight"), ranks, Toy)
    for step in 2, 5, 7, 15:  # mid-epoch, before an evaluation, in epoch 2, and at the very end
        stop_at(step, toy(*settings), ranks)
    train(toy(*settings), ranks, Toy)
    assert torch.equal(weights(), weights("straight"))
    assert records() == records("straight")


@pytest.mark.long
def test_a_run_moves_between_world_sizes_and_sharding_modes():
    straight = train(toy("run.dir=straight"), 1, Toy)
    stop_at(3, toy("memory.shard=optimizer"), ranks=2)
    stop_at(7, toy("memory.shard=full", "batch.micro=1"), ranks=3)
    stop_at(9, toy(), ranks=2)
    rest = train(toy("memory.offload=true"), 1, Toy)
    assert [report.rows for report in rest] == [report.rows for report in straight[9:]]
    assert distance("run", "straight") < 1e-5


def test_skipped_rows_are_not_read():
    collated = []

    class Watched(Toy):
        def collate(self, examples):
            collated.extend(examples)
            return super().collate(examples)

    def collated_after(done):
        stop_at(
            done,
            config := toy(f"run={{steps: {done + 1}, dir: after-{done}}}", "eval.every=999", "log.every=999"),
            task=Watched,
        )
        collated.clear()
        train(config, 1, Watched)
        return len(collated)

    assert 0 < collated_after(300) <= collated_after(5)


def test_the_loss_scale_carries_on():
    class Overflowing(Toy):
        def loss(self, model, batch):
            return super().loss(model, batch) * 20

    stop_at(8, config := toy("precision=fp16"), task=Overflowing)
    saved = manifest.read(Path("run/checkpoints/step-00000008"))["progress"]
    assert saved["skipped"] == 0
    assert 1 < saved["scale"]["value"] < 2.0**16
    train(config, 1, Overflowing)
    train(toy("precision=fp16", "run.dir=straight"), 1, Overflowing)
    assert records() == records("straight")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-9] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("file", "harm", "said"),
    first_then_long(
        [
            ("rank-1.safetensors", Path.unlink, "rank-1.safetensors is missing"),
            ("rank-0.safetensors", lambda path: os.truncate(path, 100), "has 100 bytes of"),
            ("rank-1.safetensors", flip_a_bit, "does not match its checksum"),
            ("manifest.json", flip_a_bit, "cut short or changed"),
            ("manifest.json", Path.unlink, "manifest.json is missing"),
        ]
    ),
)
def test_a_damaged_checkpoint_is_named_and_skipped(file, harm, said):
    train(config := toy("checkpoint.every=4", "options.dropout=0.2"), 2, Toy)
    before, logged = weights(), records()
    harm(Path("run/checkpoints/step-00000015", file))
    assert [report.step for report in train(config, 2, Toy)] == [13, 14, 15]
    assert any(
        "step-00000015" in line and said in line for line in Path("run/logs/rank-0.log").read_text().splitlines()
    )
    assert torch.equal(weights(), before)
    assert records() == logged


def test_it_never_starts_over_silently():
    train(toy("checkpoint.every=4"), 1, Toy)
    for folder in Path("run/checkpoints").iterdir():
        (folder / "index.json").unlink()
    with pytest.raises(Refusal, match=r"(?s)No checkpoint is whole.*step-00000015.*step-00000012"):
        train(toy(), 1, Toy)
    shutil.rmtree("run/checkpoints")
    with pytest.raises(Refusal, match="holds a model but no checkpoint"):
        train(toy(), 1, Toy)


def test_a_newer_format_is_refused_and_no_file_is_a_pickle():
    train(toy(), 1, Toy)
    folder = Path("run/checkpoints/step-00000015")
    assert {path.suffix for path in [*folder.iterdir(), *Path("run/base").iterdir()]} == {".json", ".safetensors"}
    manifest.write(folder, manifest.read(folder) | {"format": 99})
    with pytest.raises(Refusal, match="has format 99"):
        train(toy(), 1, Toy)


def test_changed_settings_or_data_are_refused_and_more_steps_are_not(cases, capsys):
    case = cases["classification"]
    train(case.config())
    saved = Path("run/config.yaml").read_text()
    edited = tiny.write_table("edited.csv", [*case.train[:-1], case.train[0]])
    with pytest.raises(Refusal, match=r"(?s)batch.size: 12 then, 6 now.*optim.lr.*data.train: other content.*run.dir"):
        train(case.config("optim.lr=0.1", "batch.size=6", f"data.train={edited}"))
    assert Path("run/config.yaml").read_text() == saved
    assert train(case.config()) == []
    moved = tiny.write_table("moved.jsonl", case.train)
    assert [r.step for r in train(case.config("run.epochs=2", f"data.train={moved}", "log.every=3"))] == [3, 4]
    assert "The schedule is recomputed" in capsys.readouterr().out


def test_a_users_data_set_is_compared_too():
    class Shifted(Toy):
        def dataset(self, split):
            return [example | {"x": example["x"] + 1} for example in super().dataset(split)]

    stop_at(3, toy())
    with pytest.raises(Refusal, match="data.train: other content"):
        train(toy(), 1, Shifted)


@pytest.mark.long
def test_two_runs_cannot_share_a_folder():
    first = commands.train(toy(), Mesh(), Toy)
    next(first)
    with pytest.raises(Refusal, match="Another run is using run"):
        train(toy(), 1, Toy)
    first.close()
    assert len(train(toy(), 1, Toy)) == 15


def test_a_folder_that_the_nodes_do_not_share_is_found_at_the_start():
    def work(place):
        os.makedirs(node := f"node{place.rank}")
        os.chdir(node)
        list(commands.train(toy(), place, Toy))

    with pytest.raises(Refusal, match="Rank 1 does not see run"):
        on_ranks(2, work, per_node=1)


class Peaking(Toy):
    seen = 0

    def metrics(self, predictions, dataset):
        self.seen += 1
        return {"quality": -abs(self.seen - 2)}


def test_the_best_is_kept_and_exported_and_patience_ends_the_run():
    settings = (
        "eval={every: 2, best: quality, patience: 3}",
        "checkpoint={every: 1, keep: 1}",
        "optim.schedule=constant",
    )
    assert train(toy(*settings), 2, Peaking)[-1].step == 10
    assert manifest.saved_steps(Path("run")) == [10, 4]
    train(toy("run={dir: short, steps: 4}", "optim.schedule=constant"), 2, Toy)
    assert torch.equal(weights(), weights("short"))
    assert train(toy(*settings), 1, Peaking) == []


def test_the_last_step_is_not_exported_in_place_of_a_damaged_best_one():
    config = toy("eval={every: 2, best: quality, patience: 3}", "checkpoint={every: 1, keep: 1}")
    train(config, 1, Peaking)
    shutil.rmtree("run/model")
    Path("run/checkpoints/step-00000004/index.json").write_text("")
    with pytest.raises(Refusal, match=r"step 4, is damaged.*--step 10"):
        train(config, 1, Peaking)
    assert not Path("run/model").exists()


def test_frozen_weights_are_written_once_and_export_needs_neither_model_nor_data(cases):
    case = cases["classification"]
    shutil.copytree(case.settings["model"]["name"], "given")
    shutil.copy(case.settings["data"]["train"], "train.csv")
    config = case.config("model={name: given, train_only: [classifier]}", "data.train=train.csv", "checkpoint.every=1")
    train(case.config("model.train_only=[classifier]", "run={dir: first, steps: 1}"))
    train(case.config("model.train_only=[classifier]", "run.dir=second"))
    stop_at(2, config, ranks=2, task=None)
    stored = [key for path in Path("run/checkpoints").glob("*/*.safetensors") for key in load_file(path)]
    assert stored
    assert all("classifier" in key for key in stored)
    shutil.rmtree("given")
    os.remove("train.csv")
    assert run_main("export", "run") == run_main("export", "run", "--step", "1", "--to", "early") == 0
    assert case.error("run/model", case.load("second/model")) < 1e-5
    assert torch.allclose(vector(case.load("early")), vector(case.load("first/model")), atol=1e-6)
    assert (
        run_main("export", "run", "--step", "7")
        == run_main("export", "run", "--to", case.settings["model"]["name"])
        == 2
    )


def test_a_full_disk_on_one_rank_ends_the_run_and_spares_earlier_checkpoints(monkeypatch):
    def full(tensors, path):
        if "00000008" in str(path) and "rank-1" in path.name:
            return Path("/dev/full").write_bytes(b"x" * 10)
        return save(tensors, path)

    save = store.save_file
    monkeypatch.setattr(store, "save_file", full)
    with pytest.raises(Failure, match=r"step-00000008 failed: .*No space left.*earlier checkpoints are whole"):
        train(toy("checkpoint={every: 4, keep: 1}"), 2, Toy)
    assert manifest.verify(Path("run/checkpoints/step-00000004"))
    assert train(toy(), 1, Toy)[0].step == 5


def test_training_goes_on_during_a_save_which_holds_its_own_step(monkeypatch):
    def slow(tensors, path):
        while "00000008" in str(path) and not Path("later").exists():
            time.sleep(0.01)
        save(tensors, path)

    save = store.save_file
    monkeypatch.setattr(store, "save_file", slow)
    for report in commands.train(config := toy("checkpoint.every=8"), Mesh(), Toy):
        if report.step == 12:
            assert manifest.saved_steps(Path("run")) == []
            Path("later").touch()
    before = weights()
    shutil.rmtree("run/checkpoints/step-00000015")
    train(config, 1, Toy)
    assert torch.equal(weights(), before)


def test_a_resume_keeps_its_wandb_run_and_replayed_steps_are_not_dropped():
    train(config := toy("wandb.mode=offline", "checkpoint.every=5", "run.steps=8"), 1, Toy)
    shutil.rmtree("run/checkpoints/step-00000008")
    time.sleep(1)  # wandb names its folders by the second
    train(config, 1, Toy)
    train(toy("wandb.mode=offline", "run.dir=new", "run.steps=1"), 1, Toy)
    first, second = offline_files()
    ids = [file.name.split("-")[1] for file in (first, second, *offline_files("new"))]  # then each part's own suffix
    assert ids[0] == ids[1] != ids[2]
    assert [row["step"] for row in history(second) if "train/loss" in row] == [6, 7, 8]
    assert [record["step"] for record in records() if "train/loss" in record] == list(range(1, 9))
    assert json.loads(Path("run/model/samestep.json").read_text())["step"] == 8
