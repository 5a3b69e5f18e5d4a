import subprocess
import sys
from pathlib import Path

import pytest

from samestep.configs.errors import Refusal
from samestep.configs.load import dump, leftover_samples, load, recipes


def from_text(text, *overrides):
    Path("my.yaml").write_text(text, encoding="utf-8")
    return load("my.yaml", overrides)


def test_overrides_win_over_the_file_and_the_file_over_defaults():
    config = from_text("optim: {lr: 0.1, clip: null}\nbatch: {size: 8}\nlog:\n", "batch.size=4", "data.input=[a,b]")
    assert (config.optim.lr, config.optim.clip, config.batch.size, config.log.every) == (0.1, None, 4, 10)
    assert (config.data.inputs, config.run.dir) == (["a", "b"], "runs/my")


@pytest.mark.parametrize("written", ["1e-4", '"1e-4"', "1.0e-4", "0.0001"])
def test_a_rate_is_a_number_however_it_is_written(written):
    assert from_text(f"optim:\n  lr: {written}").optim.lr == 0.0001
    assert from_text("", f"optim.lr={written}").optim.lr == 0.0001


def test_a_count_in_exponent_form_is_whole():
    assert repr(from_text("run: {steps: 1e3}").run.steps) == "1000"


@pytest.mark.parametrize(
    ("key", "value", "said"),
    [
        ("optim.lr", "fast", "optim.lr is 'fast', but takes a number"),
        ("optim.lr", ".nan", "takes a number"),
        ("optim.lrr", "1", "optim.lrr is not a setting. Did you mean optim.lr?"),
        ("batch.lr", "1", "batch.lr is not a setting. Did you mean optim.lr?"),
        ("optm.clip", "1", "optm.clip is not a setting. Did you mean optim.clip?"),
        ("batch.size", "0", "batch.size is 0, but must be at least 1"),
        ("batch.size", "2.5", "takes a whole number"),
        ("batch.size", "true", "takes a whole number"),
        ("batch.micro", "all", "takes a whole number or auto"),
        ("optim.name", "adam", "takes adamw, adamw8bit, sgd, adafactor"),
        ("eval.patience", "2", "Set eval.best"),
    ],
)
def test_a_fault_is_named_in_the_file_and_in_an_override(key, value, said):
    section, name = key.split(".")
    for arguments in [f"{section}:\n  {name}: {value}"], ["", f"{key}={value}"]:
        with pytest.raises(Refusal) as caught:
            from_text(*arguments)
        assert said in str(caught.value)


def test_all_faults_are_reported_together():
    with pytest.raises(Refusal, match=r"(?s)seed is -1.*batch is a section.*sead"):
        from_text("sead: 1\nseed: -1\nbatch: 4")


def test_one_setting_may_refer_to_another():
    assert from_text("seed: 7\nrun: {dir: 'runs/seed-${seed}'}").run.dir == "runs/seed-7"


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_finds_its_samples_and_survives_saving(name):
    config = load(name)
    assert Path(config.data.train).exists()
    assert from_text(dump(config)) == config


def test_a_sample_that_is_left_beside_a_users_own_data_is_found():
    assert leftover_samples(load("classification")) == []
    assert leftover_samples(load("classification", ["data.train=mine.csv"])) == ["eval", "test"]
    assert leftover_samples(load("classification", ["data={train: mine.csv, eval: more.csv, test: null}"])) == []


def test_help_imports_nothing_heavy():
    result = subprocess.run([sys.executable, "-X", "importtime", "-m", "samestep", "--help"], capture_output=True)
    assert b"--cpu" in result.stdout
    assert not any(name in result.stderr for name in (b"torch", b"numpy", b"omegaconf"))
