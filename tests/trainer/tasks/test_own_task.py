import re
import sys
from pathlib import Path

import pytest
import torch

import samestep
from samestep.configs.load import RECIPES, load, recipes
from samestep.launch.check import check
from samestep.launch.init import init
from support.ranks import lines, on_ranks, train
from support.toy import Toy, distance, toy

QUIET = "device=cpu", "wandb.mode=disabled"


def test_the_manuals_example_runs_as_printed():
    page = (Path(__file__).parents[3] / "docs/own-task.md").read_text()
    example, script = re.findall(r"```python\n(.*?)```", page, re.S)[:2]
    assert example == (RECIPES / "samples/own_task/my_task.py").read_text()
    assert train(load(init("own_task"), QUIET), ranks=2)[-1].scores["accuracy"] > 0.9
    exec(script, {})
    assert len(lines("runs/script/predictions.jsonl")) == 100


@pytest.mark.parametrize("recipe", recipes())
def test_init_copies_a_recipe_with_its_sample_and_overwrites_nothing(recipe):
    data = load(init(recipe)).data
    assert all(Path(file).exists() and not Path(file).is_absolute() for file in (data.train, data.eval, data.test))
    with pytest.raises(samestep.Refusal, match="already here"):
        init(recipe)


def test_the_samples_are_small():
    assert sum(path.stat().st_size for path in RECIPES.rglob("*") if path.is_file()) < 2_000_000


def test_a_task_file_may_import_its_neighbours():
    Path("code").mkdir()
    Path("code/neighbour_of_task.py").write_text("from support.toy import Toy")
    Path("code/json.py").write_text("from neighbour_of_task import Toy as Mine")
    assert len(train(toy("task=code/json.py:Mine"))) == 15
    assert hasattr(sys.modules["json"], "dumps")


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("task=support.toy:Toi", r"Did you mean Toy\?"),
        ("task=support.toy:Net", "not a subclass of samestep.Task"),
        ("task=nowhere.py:Toy", "no such file"),
        ("task=nowhere:Toy", "cannot be found"),
        ("options.rows=many", "options.rows is 'many', but takes a whole number"),
        ("model.lora.rank=4", "for Hugging Face tasks"),
    ],
)
def test_mistakes_are_named(override, said):
    with pytest.raises(samestep.Refusal, match=said):
        train(toy("task=support.toy:Toy", override))


def test_a_script_can_train_and_then_evaluate_on_several_ranks(monkeypatch):
    def script(place):
        monkeypatch.setattr("samestep.launch.api.torchrun_mesh", lambda: place)
        samestep.train({"batch": {"size": 12}}, *QUIET, task=Toy)
        return samestep.evaluate({}, *QUIET, task=Toy)["count"]

    assert on_ranks(2, script) == [11, 11]


def test_random_augmentation_does_not_depend_on_the_cut():
    class Noisy(list):
        def __getitem__(self, row):
            example = super().__getitem__(row)
            return example | {"x": example["x"] + torch.randn(7)}

    class Augmented(Toy):
        def dataset(self, split):
            return Noisy(super().dataset(split))

    for ranks in 1, 3:
        train(toy("optim={name: sgd, lr: 0.2}", f"run.dir=run{ranks}", f"data.workers={ranks // 3}"), ranks, Augmented)
    assert distance("run3", "run1") < 1e-5


class Named(Toy):
    metrics = samestep.Task.metrics

    def loss(self, model, batch):
        return {"loss": super().loss(model, batch), "ones": batch["y"].sum()}


@pytest.mark.parametrize("command", [lambda config: check(config, 1, 1), train])
def test_a_mistyped_best_is_found_among_the_names_that_the_loss_returns(command, monkeypatch):
    monkeypatch.setattr("support.toy.Toy", Named)
    assert command(toy("task=support.toy:Toy", "eval.best=ones"))
    with pytest.raises(samestep.Refusal, match=r"the metrics are loss, ones\. Did you mean ones\?"):
        command(toy("task=support.toy:Toy", "eval.best=onse", "run.dir=other"))
    assert not Path("other/checkpoints").exists()
