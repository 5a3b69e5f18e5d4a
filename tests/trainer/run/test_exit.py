"""How a user's script ends in the middle of a run, with wandb at work."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.ranks import first_then_long, torchrun, untimed
from support.toy import toy_file
from support.wandb_files import history, offline_files

START = """
import os, threading
import torch, wandb
import samestep

logged, log = threading.Event(), wandb.Run.log
wandb.Run.log = lambda *arguments: (log(*arguments), logged.set())

def wait_for_wandb():
    if os.environ.get("RANK", "0") == "0":
        logged.wait()
"""

STEPS = """
steps = samestep.steps("toy.yaml")
next(steps)
wait_for_wandb()
next(steps)
"""

LOOP = """
model = torch.nn.Linear(4, 1)
settings = {"log": {"every": 1}, "data": {"workers": 1}}
steps = enumerate(samestep.Loop(model, torch.ones(48, 4), batch_size=12, dir="run", settings=settings))
for index, step in steps:
    step.backward(lambda model, batch: model(batch).sum())
    if index == 1:
        wait_for_wandb()
    if index == 2:
        break
"""

REFUSED = LOOP.replace("break", "step.backward(None)")


def run(script, ranks):
    toy_file("data.workers=1", "wandb.mode=offline")
    Path("script.py").write_text(START + script)
    command = [*(torchrun(ranks) if ranks > 1 else [sys.executable]), "script.py"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize(("script", "ranks"), first_then_long([("loop", 1), ("loop", 2), ("steps", 1), ("steps", 2)]))
def test_an_iterator_that_is_still_held_is_closed_quietly_and_wandb_has_every_record(script, ranks):
    result = run({"loop": LOOP, "steps": STEPS}[script], ranks)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
    assert "wandb failed" not in result.stdout
    (file,) = offline_files()
    assert [record["step"] for record in history(file)] == [1, 2]
    assert history(file) == untimed("run/metrics.jsonl")


@pytest.mark.long
@pytest.mark.parametrize("ranks", first_then_long([2, 1]))
def test_a_refusal_is_shown_as_its_message_alone(ranks):
    result = run(REFUSED, ranks)
    assert "step.backward takes a function" in result.stderr
    assert "Refusal" not in result.stderr


@pytest.mark.long
def test_a_refusal_goes_to_the_scripts_own_stderr():
    result = run('import sys\nsys.stderr = open("errors", "w")' + REFUSED, 1)
    assert result.returncode == 2
    assert Path("errors").read_text().startswith("step.backward takes a function")
