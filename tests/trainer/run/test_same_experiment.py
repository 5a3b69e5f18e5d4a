"""The model that is resumed, scored and exported is the one that is meant."""

import json
import os
import shutil
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import samestep
from samestep import Refusal
from samestep.configs.secrets import masked_arguments
from support import tiny
from support.ranks import cli, evaluate, lines, predict, run_main, train
from support.scripts import run_script

pytestmark = pytest.mark.usefixtures("untraced")

OFFLINE = {"wandb.mode": "disabled"}
SCRIPT = """
import os, sys, torch, samestep
sys.path.insert(0, os.path.abspath('rank0'))
from scale_of_loss import SCALE
torch.manual_seed(0)
model, taken = torch.nn.Linear(4, 1), []
settings = {"wandb.mode": "disabled", "checkpoint.every": 1, "run.accept_changes": "ACCEPT" in os.environ}
loop = samestep.Loop(model, torch.eye(4), 2, steps=int(os.environ["STEPS"]), dir="run", settings=settings)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in loop:
    step.backward(lambda model, x: SCALE * model(x).sum())
    optimizer.step()
    taken.append(step.number)
"""


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("rank0").mkdir()

    def start(steps, *arguments, script=SCRIPT, scale="1"):
        Path("rank0/scale_of_loss.py").write_text(f"SCALE = {scale}")
        monkeypatch.setenv("STEPS", str(steps))
        try:
            return run_script(script, *arguments)["taken"]
        finally:
            del sys.modules["scale_of_loss"]

    return start


@pytest.mark.parametrize(
    ("arguments", "changes", "said"),
    [
        (["--rate", "2"], {}, "arguments were --rate 1, and are now --rate 2"),
        (["--rate", "1"], {"script": SCRIPT + "# another"}, "the script has changed"),
        (["--rate", "1"], {"scale": "20"}, "the module scale_of_loss has changed"),
    ],
)
def test_other_arguments_or_code_resume_only_if_that_is_accepted(start, monkeypatch, arguments, changes, said):
    assert (start(1, "--rate", "1"), start(2, "--rate", "1")) == ([1], [2])
    with pytest.raises(Refusal, match=f"{said}.*run.accept_changes"):
        start(3, *arguments, **changes)
    monkeypatch.setenv("ACCEPT", "")
    assert start(3, *arguments, **changes) == [3]
    monkeypatch.delenv("ACCEPT")
    assert start(4, *arguments, **changes) == [4]


def test_a_settings_file_among_the_arguments_may_not_change(start):
    Path("values.json").write_text("1")
    assert (start(1, "--from", "values.json"), start(2, "--from=values.json")) == ([1], [2])
    Path("values.json").write_text("2")
    with pytest.raises(Refusal, match="the file values.json has changed"):
        start(3, "--from", "values.json")


def test_a_module_of_another_folder_may_not_change(start):
    script = SCRIPT.replace(
        "from scale", "sys.path.append('shared'); sys.modules.pop('far', 0); import far\nfrom scale"
    )
    Path("shared").mkdir(), Path("shared/far.py").write_text("A = 1")
    start(1, script=script)
    Path("shared/far.py").write_text("A = 22")
    with pytest.raises(Refusal, match="the module far has changed"):
        start(2, script=script)


def test_a_finished_loop_says_that_it_takes_no_step(start, capsys):
    assert (start(1), "takes no step" in "".join(capsys.readouterr())) == ([1], False)
    assert (start(1), "takes no step" in "".join(capsys.readouterr())) == ([], True)


def test_a_sweep_in_one_folder_does_not_get_its_first_result_again(monkeypatch):
    def fit(scale):
        began = time.time(), time.perf_counter()  # noqa: F841
        loop = samestep.Loop(model := torch.nn.Linear(4, 1), torch.eye(4), 4, steps=1, dir="run", settings=OFFLINE)
        for step in loop:
            step.backward(lambda model, x: scale * float(os.getenv("WEIGHT", 1)) * model(x).sum())
            torch.optim.SGD(model.parameters(), 0.1).step()
        return model.bias.item()

    first = fit(1)
    assert fit(1) == first
    with pytest.raises(Refusal, match="finished run.*other values of scale.*another dir"):
        fit(2)
    monkeypatch.setenv("WEIGHT", "2")
    with pytest.raises(Refusal, match=r"other values of \$WEIGHT"):
        fit(1)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert fit(1) == first


def test_nor_does_one_over_layers_or_an_objects_attributes():
    class Experiment:
        def run(self, rate, layer):
            self.rate, model = rate, torch.nn.Sequential(torch.nn.Linear(4, 1), layer())
            del rate
            for step in samestep.Loop(model, torch.eye(4), 4, steps=1, dir="run", settings=OFFLINE):
                step.backward(lambda model, x: model(x).sum())

    Experiment().run(1, torch.nn.Tanh)
    for changed, arguments in {"self": (2, torch.nn.Tanh), "model": (1, torch.nn.Sigmoid)}.items():
        with pytest.raises(Refusal, match=f"other values of {changed}"):
            Experiment().run(*arguments)


def test_a_script_records_no_secret_and_no_optimizer_that_it_did_not_use(start):
    start(1, "--api-key", "opensesame1", "--hub_token=opensesame2")
    assert start(2, "--api-key", "changed", "--hub_token=changed") == [2]
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"opensesame" in path.read_bytes()]
    assert "adamw" not in Path("run/config.yaml").read_text()
    assert masked_arguments(["--tokens", "512", "token", "a"]) == ["--tokens", "512", "token", "a"]


@pytest.mark.long
def test_a_restart_runs_the_code_that_the_job_began_with(monkeypatch):
    editing = """
    if step.number == 3 and not os.path.exists("struck"):
        for name in "struck", "train.py", "scale_of_loss.py":
            open(name, "w").write("raise SystemExit('edited')")
        os.kill(os.getpid(), 9)
"""
    Path("train.py").write_text(SCRIPT + editing), Path("scale_of_loss.py").write_text("SCALE = 1")
    monkeypatch.setenv("STEPS", "4")
    result = cli("train", "train.py", "--cpu", "--", "--rate", "1")
    assert (result.returncode, "Resuming from" in result.stdout) == (0, True), result.stderr
    torch.manual_seed(0)
    torch.testing.assert_close(load_file("run/model/model.safetensors")["bias"], torch.nn.Linear(4, 1).bias - 0.4)


def evaluating(best, names):
    """The validation loss is lowest at step 1, and that of the training rows at the end."""
    torch.manual_seed(0)
    x = torch.randn(8, 4)
    training, validation = (torch.utils.data.TensorDataset(x, sign * x[:, 0] * 9) for sign in (1, -1))
    settings = {"eval.best": best, "wandb.mode": "disabled", "model.export_dtype": "bf16"}
    loop = samestep.Loop(model := torch.nn.Linear(4, 1), training, 8, steps=3, dir="run", settings=settings)
    optimizer = torch.optim.SGD(model.parameters(), 0.05)

    def loss(model, batch):
        return F.mse_loss(model(batch[0])[:, 0], batch[1], reduction="sum")

    for step in loop:
        step.backward(loss)
        optimizer.step()
        seen = [loop.evaluate(rows, loss, name=name) for rows, name in zip((training, validation), names, strict=True)]
    return seen


@pytest.mark.parametrize(("best", "names"), [("loss", ["train", None]), ("val/loss", [None, "val"])])
def test_the_best_step_is_that_of_one_eval_set(best, names, monkeypatch):
    monkeypatch.setattr(sys, "excepthook", lambda *_: None)
    evaluating(best, names)
    assert json.loads(Path("run/model/samestep.json").read_text())["step"] == 1
    assert load_file("run/model/model.safetensors")["weight"].dtype == torch.bfloat16
    assert run_main("export", "run", "--to", "half", "model.export_dtype=fp16") == 0
    assert load_file("half/model.safetensors")["weight"].dtype == torch.float16


def test_two_sets_cannot_share_the_name_of_the_best():
    with pytest.raises(Refusal, match="two datasets as 'val'"):
        evaluating("val/loss", ["val", "val"])


def test_the_lowest_loss_is_best_under_any_name():
    settings = {"eval.best": "val_loss", "wandb.mode": "disabled"}
    loop = samestep.Loop(model := torch.nn.Linear(4, 1), torch.eye(4), 4, steps=3, dir="run", settings=settings)
    for step in loop:
        step.backward(lambda model, x: model(x).sum())
        torch.optim.SGD(model.parameters(), 0.1).step()
        loop.evaluate(torch.eye(4), lambda model, x: dict.fromkeys(["loss", "val_loss"], model(x).sum()))
    assert json.loads(Path("run/model/samestep.json").read_text())["step"] == 3


def test_sets_without_a_name_are_kept_apart(monkeypatch):
    monkeypatch.setattr(sys, "excepthook", lambda *_: None)
    with pytest.raises(Refusal, match="two datasets, and eval.best is 'loss'"):
        evaluating("loss", [None, None])
    seen, records = evaluating(None, [None, None]), lines("run/metrics.jsonl")
    assert [[r[key] for r in records if key in r][2:] for key in ("eval/loss", "eval/set2/loss")] == [
        seen[:1],
        seen[1:],
    ]
    shutil.rmtree("run")
    with pytest.raises(Refusal, match="eval.best is 'vall/loss'.*Did you mean val/loss"):
        evaluating("vall/loss", [None, "val"])


def test_eval_takes_no_other_model_and_logs_other_rows_apart(cases):
    case = cases["plain_text"]
    own = train(case.config())[-1].scores["loss"]
    shutil.copytree(case.settings["model"]["name"], "moved")
    assert evaluate(case.config("model.name=moved"))["loss"] == pytest.approx(own)
    other = evaluate(case.config(f"data.eval={tiny.write_table('other.csv', case.train)}"))["loss"]
    assert other == pytest.approx(case.mean_loss(case.load("run/model"), case.train).item(), rel=1e-5)
    losses = {key: value for r in lines("run/metrics.jsonl") for key, value in r.items() if key.endswith("/loss")}
    assert [losses["eval/loss"], *(losses[key] for key in losses if key.startswith("eval/other-"))] == pytest.approx(
        [own, other]
    )
    for _ in "with checkpoints", "and without":
        for command, change in (evaluate, f"model.name={tiny.gpt2('gpt2')}"), (predict, "task=embedding"):
            with pytest.raises(Refusal, match="holds another model than the config names"):
                command(case.config(change))
        shutil.rmtree("run/checkpoints", ignore_errors=True)


def test_the_predictions_for_other_rows_stay(cases):
    case = cases["classification"]
    train(case.config())
    first = predict(case.config())
    for _ in range(2):
        assert len(predict(case.config(f"data.test={tiny.write_table('b.csv', case.train[:3])}"))) == 3
    assert sorted(path.name for path in Path("run").glob("predictions*")) == [
        "predictions-test.jsonl",
        "predictions.jsonl",
    ]
    assert [record["prediction"] for record in lines("run/predictions-test.jsonl")] == first


def test_a_run_never_scores_the_export_of_another(cases):
    case = cases["classification"]
    own = train(case.config())[-1].scores["loss"]
    train(case.config("run.dir=other", "optim.lr=0"))
    assert run_main("export", "other", "--to", "run/model") == 2
    shutil.copytree("other/model", "run/model", dirs_exist_ok=True)
    assert evaluate(case.config())["loss"] == pytest.approx(own)
