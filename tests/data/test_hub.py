"""Models from the hub, and nodes without internet."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import torch
from huggingface_hub import constants

from samestep.configs.errors import Refusal
from samestep.data import hub as pinning
from samestep.launch.check import check
from support import hub as mock_hub
from support import tiny
from support.ranks import SAMESTEP, evaluate, first_then_long, run_main, train

NAME = "model.name=owner/model"


@pytest.fixture
def hub(monkeypatch, cases):
    """It serves the model of the case `answers`, with weights in other formats and code beside it."""
    shutil.copytree(cases["answers"].settings["model"]["name"], "published")
    for extra in "pytorch_model.bin", "tf_model.h5", "own.py":
        Path("published", extra).write_text("not needed")
    with mock_hub.serving() as server:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        settings = {"ENDPOINT": server.url, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_OFFLINE": False}
        for setting, value in (settings | {"HF_HUB_CACHE": str(Path("hub").absolute())}).items():
            monkeypatch.setattr(constants, setting, value)
        monkeypatch.setattr(pinning, "pins", {})
        monkeypatch.setattr(pinning, "_TIMEOUT", 0.5)
        server.publish("owner/model", "published")
        server.env = {"HF_ENDPOINT": server.url, "HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_HUB_OFFLINE": "0"}
        yield server


def cached_files():
    return {path.name for path in Path("hub").glob("*/snapshots/*/*")}


def test_check_fetches_no_weights_and_a_run_fetches_one_format_and_no_code(hub, cases):
    case = cases["answers"]
    check(case.config(NAME), 1, 1)
    assert cached_files() == {path.name for path in Path("published").glob("*.json")}
    train(case.config(NAME))
    assert {name for name in cached_files() if not name.endswith(".json")} == {"model.safetensors"}
    assert case.error() < 1e-5


@pytest.mark.parametrize("firewall", first_then_long([None, "drop", "refuse"]))
def test_a_model_that_was_downloaded_costs_all_ranks_together_one_request(hub, cases, firewall):
    huggingface_hub.snapshot_download("owner/model")  # as `hf download` does
    hub.firewall, hub.requests = firewall, []
    huggingface_hub.close_session()
    train(cases["answers"].config(NAME), ranks=3)
    assert hub.requests == ["/api/models/owner/model"]
    assert cases["answers"].error() < 1e-5


@pytest.mark.long
def test_a_submitted_job_makes_no_request_and_keeps_its_commit(hub, cases, capsys):
    case = cases["answers"]
    assert run_main("slurm", case.file(NAME), "--gpus", "2") == 0
    script = capsys.readouterr().out
    torch.manual_seed(1)
    type(case.initial())(case.initial().config).save_pretrained("published")
    hub.publish("owner/model", "published")
    huggingface_hub.snapshot_download("owner/model")  # someone else moves the cache on to the new commit

    hub.firewall, hub.requests = "drop", []
    (export,) = re.findall(r"^export SAMESTEP_HUB_PINS=.*", script, re.M)
    (frozen,) = Path("run/slurm").glob("*.yaml")
    job = ["bash", "-c", f'{export}; exec "$@"', "job", *SAMESTEP, "train", frozen, "--gpus", "2"]
    subprocess.run(job, env=os.environ | hub.env, check=True, timeout=100)
    assert hub.requests == []
    assert case.error() < 1e-5


def test_a_revision_and_weights_in_shards(hub, cases):
    case = cases["answers"]
    shutil.copytree("published", "sharded", ignore=shutil.ignore_patterns("model.safetensors"))
    case.initial().save_pretrained("sharded", max_shard_size="50KB")
    hub.publish("owner/model", "sharded", "v2")
    hub.publish("owner/model", tiny.bert("other"))
    train(case.config(NAME, "model.revision=v2"))
    assert case.error() < 1e-5
    assert sum(name.endswith(".safetensors") for name in cached_files()) > 2


@pytest.mark.long
def test_an_adapter_is_scored_on_its_base_model_without_the_hub(hub, cases):
    config = cases["answers"].config(NAME, "model.lora={rank: 2, merge: false}")
    loss = train(config)[-1].scores["loss"]
    pinning.pins.clear()
    hub.firewall = "drop"
    assert evaluate(config)["loss"] == pytest.approx(loss, rel=1e-5)


def test_a_models_own_code_is_downloaded_once_it_is_trusted(hub, cases, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    hub.publish("owner/custom", tiny.with_own_code("custom"))
    with pytest.raises(Refusal, match="model.remote_code=true"):
        train(cases["classification"].config("model.name=owner/custom"))
    assert "own.py" not in cached_files()
    train(cases["classification"].config("model={name: owner/custom, remote_code: true}"))
    assert Path("ran").exists()


@pytest.mark.parametrize(
    ("settings", "firewall", "said"),
    [
        ("name: owner/gated", None, "is gated: accept its terms"),
        ("name: owner/misspelt", None, "no model on the hub: check the spelling"),
        ("name: owner/model, revision: v9", None, "has no such revision"),
        ("name: owner/model", "drop", "the hub cannot be reached"),
        ("name: owner/model", "refuse", "the hub cannot be reached"),
        ("name: models/mine/final", None, "is no folder"),
    ],
)
def test_a_model_that_does_not_load_gets_one_sentence(hub, cases, settings, firewall, said):
    hub.firewall = firewall
    with pytest.raises(Refusal, match=f"^model.name is [a-z/]+, which [^\n]*{said}[^\n]*$"):
        train(cases["answers"].config(f"model={{{settings}}}"))
    assert len(hub.requests) <= 1


def test_weights_that_are_missing_offline_are_named_before_the_data_is_read(hub, cases):
    check(cases["answers"].config(NAME), 1, 1)
    pinning.pins.clear()
    hub.firewall = "refuse"
    with pytest.raises(Refusal, match="is not on this machine in full.*hf download"):
        train(cases["answers"].config(NAME, "data.train=missing.csv"))


@pytest.mark.parametrize(("pinned", "requests"), [(False, 1), (True, 0)])
def test_a_data_set_from_the_hub_comes_from_the_cache_on_a_node_without_internet(hub, monkeypatch, pinned, requests):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", Path("datasets").absolute())
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    Path("rows").mkdir()
    tiny.write_table("rows/train.csv", [{"text": "a cat"}])
    datasets.load_dataset(str(Path("rows").absolute()))
    shutil.move("datasets/rows", "datasets/owner___rows")  # where a download of owner/rows lies
    shutil.rmtree("rows")
    hub.firewall = "drop"
    pinning.pins.update({"hf:owner/rows:": "cached"} if pinned else {})
    assert pinning.load_dataset("owner/rows", None)["train"]["text"] == ["a cat"]
    assert len(hub.requests) == requests
