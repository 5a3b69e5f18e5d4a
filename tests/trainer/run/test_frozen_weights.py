"""Weights that do not train: as they are loaded, held, kept on disk and exported."""

import functools
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from samestep.launch.check import check
from samestep.trainer.export import model
from samestep.trainer.run import commands
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import create_task
from samestep.trainer.tasks.model import build_model
from support.cases import vector
from support.ranks import evaluate, first_then_long, run_main, stop_at, train
from support.toy import Toy, distance, toy

LORA = "model.lora.rank=2"


def saved_in_bf16(case):
    """The same values twice: in half/ as bf16, and in full/ as fp32."""
    model = case.initial().to(torch.bfloat16)
    for folder in "half", "full":
        shutil.copytree(case.settings["model"]["name"], folder)
        model.save_pretrained(folder)
        model.float()


def is_mapped(tensor, file):
    lines = (line.split() for line in Path("/proc/self/maps").read_text().splitlines())
    spans = ([int(end, 16) for end in line[0].split("-")] for line in lines if line[-1] == str(file.resolve()))
    return any(start <= tensor.data_ptr() < end for start, end in spans)


def test_matrices_are_not_copied_out_of_their_file_until_they_are_placed(cases):
    saved_in_bf16(case := cases["plain_text"])
    model = build_model(create_task(case.config("model.name=half", LORA)))
    matrices = [p for p in model.parameters() if p.ndim == 2 and not p.requires_grad]
    assert len(matrices) >= 15
    assert all(p.dtype == torch.bfloat16 and is_mapped(p, Path("half/model.safetensors")) for p in matrices)


@pytest.mark.parametrize(
    ("name", "setting", "ranks"),
    first_then_long(
        [
            ("plain_text", LORA, 2),
            ("plain_text", "model.config.vocab_size=270", 1),
            ("classification", "options.labels=[a,b,c,d]", 2),
            ("t5", LORA, 1),
            ("ctc_group_norm", LORA, 1),
            ("image_lm", LORA, 1),
        ]
    ),
)
def test_in_fp32_it_does_not_matter_in_which_dtype_a_checkpoint_was_saved(cases, name, setting, ranks):
    saved_in_bf16(case := cases[name])
    for folder in "half", "full":
        train(
            case.config(setting, f"model.name={folder}", f"run.dir=of-{folder}", "memory.shard=full", "data.eval=null"),
            ranks,
        )
    half, full = (load_file(f"of-{folder}/model/model.safetensors") for folder in ("half", "full"))
    torch.testing.assert_close(half, full, rtol=0, atol=0)


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "memory"), first_then_long([(2, "{shard: full, recompute: true}"), (1, "{}")]))
def test_weights_that_are_held_in_bf16_can_compute_in_fp32(cases, ranks, memory, capfd, monkeypatch):
    monkeypatch.setattr("samestep.trainer.step.precision._SLICE", 2048)  # the embeddings go by slices
    saved_in_bf16(case := cases["plain_text"])
    train(case.config(LORA, "model.name=full", "run.dir=plain"))
    train(case.config(LORA, "model={name: half, frozen_dtype: bf16}", f"memory={memory}"), ranks)
    start, plain, got = (vector(case.load(folder)) for folder in ("full", "plain/model", "run/model"))
    assert (got - plain).norm() / (plain - start).norm() < 1e-5
    assert "frozen weights in bf16" in capfd.readouterr().out


def test_the_pretrained_file_is_linked_and_a_copy_of_the_run_is_complete(cases):
    saved_in_bf16(case := cases["plain_text"])
    train(case.config(LORA, "model.name=half", "run.dir=straight"))
    stop_at(1, case.config(LORA, "model.name=half"), task=None, first=True)
    assert Path("run/base/pretrained-0.safetensors").samefile("half/model.safetensors")
    assert sum(file.stat().st_size for file in Path("run/base").glob("frozen-*")) < 4096  # the norms
    case.initial().save_pretrained("half")  # other weights take the file's place
    shutil.copytree("run", "copy")
    for folder in "run", "half":
        shutil.rmtree(folder)
    train(case.config(LORA, "model.name=half", "run.dir=copy"), 2)
    torch.testing.assert_close(*(load_file(f"{run}/model/model.safetensors") for run in ("copy", "straight")))


def test_on_another_file_system_they_are_written_before_step_1_in_their_stored_dtype(cases, monkeypatch):
    def refuse(*_):
        raise OSError(18, "Invalid cross-device link")

    saved_in_bf16(case := cases["plain_text"])
    monkeypatch.setattr(os, "link", refuse)
    next(reports := commands.train(case.config(LORA, "model.name=half"), Mesh()))
    assert not Path("run/checkpoints").exists()
    kept = load_file("run/base/frozen-0.safetensors")
    name = "model.layers.1.mlp.up_proj"
    torch.testing.assert_close(
        kept[f"model/{name}.base_layer.weight"], load_file("half/model.safetensors")[f"{name}.weight"]
    )
    reports.close()


@pytest.mark.parametrize(("dtype", "room"), [("bf16", 0), ("fp16", 2**40)])
def test_the_export_is_rounded_once_to_the_dtype_that_is_asked_for(cases, dtype, room, monkeypatch):
    case = cases["plain_text"]
    loss = train(case.config(LORA))[-1].scores["loss"]
    exact = {name: tensor.clone() for name, tensor in load_file("run/model/model.safetensors").items()}
    monkeypatch.setattr(model, "host_room", lambda: room)
    assert train(config := case.config(LORA, f"model.export_dtype={dtype}")) == []
    wanted = {"bf16": torch.bfloat16, "fp16": torch.float16}[dtype]
    expected = {name: tensor.to(wanted) for name, tensor in exact.items()}
    torch.testing.assert_close(load_file("run/model/model.safetensors"), expected, rtol=0, atol=0)
    assert case.load("run/model", dtype="auto").dtype == wanted
    assert evaluate(config)["loss"] == pytest.approx(loss, rel=1e-2)
    assert run_main("export", "run", "--to", "again") == 0
    torch.testing.assert_close(load_file("again/model.safetensors"), expected, rtol=0, atol=0)
    assert sorted(os.listdir("again")) == sorted(os.listdir("run/model"))


def test_a_dtype_in_the_models_config_points_to_the_right_keys(cases, capsys):
    train(cases["plain_text"].config("model.config.dtype=bfloat16"))
    assert "model.config.dtype has no effect. Set precision" in capsys.readouterr().out
    assert cases["plain_text"].error() < 1e-5


def test_a_run_that_exported_its_adapter_can_export_the_merged_model_afterwards(cases):
    case = cases["plain_text"]
    loss = train(case.config("model.lora={rank: 2, merge: false}"))[-1].scores["loss"]
    assert run_main("export", "run", "--to", "merged", "model.lora.merge=true", "model.export_dtype=fp16") == 0
    assert case.load("merged").dtype == torch.float16
    assert case.mean_loss(case.load("merged").float(), case.eval).item() == pytest.approx(loss, rel=1e-3)
    assert Path("merged/model.safetensors").stat().st_mode == Path("merged/config.json").stat().st_mode
    assert run_main("export", "run", "model.lora.rank=4") == 2


@pytest.mark.long
def test_compiled_blocks_can_be_sharded_in_bf16(monkeypatch):
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    for run, compiled in ("run", True), ("plain", False):
        train(toy(f"run={{dir: {run}, compile: {compiled}, steps: 2}}", "precision=bf16", "memory.shard=full"), 2, Toy)
    assert distance("run", "plain") < 1e-5


def test_the_plan_counts_an_adapters_merged_layers_as_built_on_the_host(cases):
    saved_in_bf16(case := cases["plain_text"])
    train(case.config("model={name: half, lora: {rank: 2, merge: false}}", "data.eval=null"))

    def host_tensors(name):
        return check(case.config(LORA, f"model.name={name}", "run.dir=new", "device=cuda"), 1, 1)["memory"][
            "host_tensors"
        ]

    assert host_tensors("half") < 4 * case.initial().num_parameters() <= host_tensors("run/model")
