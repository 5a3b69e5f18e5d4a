"""YAML as people type it, model names that do not load, remote code, and secrets."""

from operator import attrgetter
from pathlib import Path

import pytest

from samestep.configs.errors import Refusal
from samestep.configs.load import load
from support import tiny
from support.ranks import predict, run_main, train
from support.toy import toy_file

TOKEN = "hf_" + "x" * 34


def from_text(text, *overrides):
    Path("my.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return load("my.yaml", overrides)


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("data: {shuffle: no}", "data.shuffle", False),
        ("data: {target: no}", "data.target", "no"),
        ("wandb: {mode: off}", "wandb.mode", "disabled"),
        ("memory: {shard: None}", "memory.shard", "none"),
        ("optim: {clip: off}", "optim.clip", None),
        ("optim: {name: AdamW}", "optim.name", "adamw"),
        ("slurm:\n  time: 12:00:00", "slurm.time", "12:00:00"),
        ("memory: {limit: 11GB}", "memory.limit_bytes", 11 * 10**9),
        ("memory: {limit: 11 GiB}", "memory.limit_bytes", 11 * 2**30),
        ("data: {train: ~/a.csv}", "data.train", str(Path.home() / "a.csv")),
        ("data: {separator: tab}", "data.separator", "\t"),
        ("optim:\r\n\tlr:\t0.5\t# fast\r\n", "optim.lr", 0.5),
        ("\ufeffseed: 3", "seed", 3),
        ("seed: 3".encode("utf-16"), "seed", 3),
    ],
)
def test_each_gives_the_meant_value(text, key, value):
    assert attrgetter(key)(from_text(text)) == value


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("seed: 1\nrun: {}\nseed: 2", "line 3: seed is already set on line 1"),
        ("optim:\n  lr: 1\n\tclip: 1", "my.yaml, line 3.*with spaces"),
        ('data:\n  train: "C:\\users\\a.csv"', "line 2.*single quotes"),
        ("seed: 1\noptim:\n  lr: 0,1", "line 3: optim.lr is '0,1'"),
        ("seed: 1\nmemory:\n  limit: 11", "line 3: memory.limit.*with a unit"),
        ("seed: 1\n# é".encode("cp1252"), "has to be a text file"),
        ("data: {encoding: japanese}", "line 1: data.encoding"),
        ("\ngradient_accumulation_steps: 4", "line 2: .*Use batch.size, the whole batch"),
        ("optim:\n  learning_rate: 1", "Use optim.lr"),
        ("seed: 1\noptim.lr: 1", r"line 2: optim.lr has dots.*Nest it: optim: \{lr: \.\.\.\}$"),
        ("model.config: {dropout: 0}", r"Nest it: model: \{config: "),
        ("model.config.dropout: 0", r"Nest it: model: \{config: \{dropout: "),
        ("model:\n  lora.rank: 2", r"line 2: .*Nest it: model: \{lora: \{rank: "),
        ("model.lora: {rank: 2}", r"Nest it: model: \{lora: "),
        ("fp16: {enabled: true}", "fp16 is not a setting. Use precision"),
    ],
)
def test_or_a_message_with_the_line(text, said):
    with pytest.raises(Refusal, match=said):
        from_text(text)


def test_an_override_is_not_blamed_on_the_file():
    with pytest.raises(Refusal, match="^seed is -1"):
        from_text("seed: 1", "seed=-1")


def test_a_familiar_flag_is_told_its_equal(capsys):
    assert run_main("train", "classification", "--learning_rate", "1e-4", "--no_cuda") == 2
    assert "--learning_rate: Use optim.lr.\n  --no_cuda: Use device: cpu, or --cpu." in capsys.readouterr().err


def test_a_models_own_code_runs_only_when_turned_on(cases, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path("modules").absolute()))
    tiny.with_own_code("custom")
    with pytest.raises(Refusal, match="model.remote_code=true"):
        train(cases["classification"].config("model.name=custom"))
    assert not Path("ran").exists()
    train(config := cases["classification"].config("model={name: custom, remote_code: true}"))
    assert (Path("ran").exists(), len(predict(config))) == (True, 11)
    assert (run_main("export", "run"), run_main("export", "run", "--remote-code")) == (2, 0)


@pytest.mark.parametrize(
    "override",
    [
        f"slurm.setup=[export HF_TOKEN={TOKEN}]",
        "slurm.setup=['export WANDB_API_KEY=\"s3cr3t-s3cr3t\"']",
        "slurm.options.export=ALL,AWS_SECRET_ACCESS_KEY=s3cr3t-s3cr3t",
        "model.config.token=s3cr3t",
        "options.openai_api_key=s3cr3t",
        "data.prefix=${oc.env:MY_TOKEN}",
        "data.train=https://me:s3cr3t@example.invalid/a.csv",
        f"seed={TOKEN}",
    ],
)
def test_a_config_with_a_secret_is_refused_without_repeating_it(override, capsys, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "s3cr3t-from-the-shell")
    assert run_main("slurm", "classification", override) == 2
    message = capsys.readouterr().err
    assert ("holds a token or a key" in message, "s3cr3t" in message, TOKEN in message) == (True, False, False)
    assert not Path("runs").exists()


def test_what_only_names_a_secret_is_fine():
    lines = ['export HF_TOKEN="$(cat ~/.token)"', "export WANDB_API_KEY=$MY_KEY"]
    assert load({"slurm": {"setup": lines}, "options": {"pad_token": "<pad>"}}).slurm.setup == lines


def test_special_tokens_and_digests_are_no_secrets(monkeypatch):
    monkeypatch.setenv("PAD_TOKEN", "<|endoftext|>")
    image = "docker://example.invalid:5000/torch:2.13@sha256:" + "0a" * 32
    lines = ["export PAD_TOKEN='<|endoftext|>'", f"apptainer pull {image}", "echo docker://torch:2.13@sha256:0a"]
    config = load({"slurm": {"setup": lines}, "options": {"token": "[MASK]"}, "data": {"prefix": "<|endoftext|>"}})
    assert (config.slurm.setup, config.options["token"]) == (lines, "[MASK]")


def test_a_secret_in_an_error_is_masked_and_none_reaches_the_run(capsys, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", secret := "s3cr3t-from-the-shell")
    monkeypatch.setattr("support.toy.Toy.export", lambda *_: {}[secret])
    monkeypatch.setattr("samestep.launch.worker.import_quickly", lambda *_: None)
    assert run_main("train", toy_file("run.steps=1", "wandb.mode=offline")) == 1
    assert "KeyError: '***'" in capsys.readouterr().err
    assert not [path for path in Path("run").rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]
