"""A script that ends while it still holds an iterator of steps."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.ranks import first_then_long, torchrun
from support.toy import toy_file

STEPS = """
import samestep

steps = samestep.steps("toy.yaml")
next(steps)
"""

LOOP = """
import torch
import samestep

model = torch.nn.Linear(4, 1)
steps = enumerate(samestep.Loop(model, torch.ones(48, 4), batch_size=12, dir="run"))
for _, step in steps:
    step.backward(lambda model, batch: model(batch).sum())
    break
"""


@pytest.mark.parametrize(("script", "ranks"), first_then_long([("loop", 1), ("loop", 2), ("steps", 1), ("steps", 2)]))
def test_a_script_that_leaves_its_run_unfinished_exits_without_a_traceback(script, ranks):
    toy_file("data.workers=1")
    Path("script.py").write_text({"loop": LOOP, "steps": STEPS}[script])
    command = [*(torchrun(ranks) if ranks > 1 else [sys.executable]), "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr
