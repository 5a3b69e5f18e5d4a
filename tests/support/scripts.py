"""Running users' scripts, such as those that the manual prints."""

import json
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from support.ranks import on_ranks

DOCS = Path(__file__).parents[2] / "docs"


def before_and_after(page):
    """With the rows in their given order, which is then the same for both."""
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.S)
    return [block.replace("shuffle=True", "shuffle=False") for block in blocks[:2]]


def run_script(text, *arguments):
    """In this process. Returns its variables."""
    path = Path(f"rank{os.environ.get('RANK', 0)}/train.py")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, "utf-8")
    with mock.patch.object(sys, "argv", [str(path), *arguments]), mock.patch.object(sys, "excepthook"):
        return runpy.run_path(str(path), run_name="__main__")


def as_torchrun_worker(function, overrides, place):
    variables = {"RANK": place.rank, "LOCAL_RANK": place.local_rank, "WORLD_SIZE": place.ranks}
    variables["SAMESTEP_OVERRIDES"] = json.dumps(["wandb.mode=disabled", *overrides])
    with mock.patch.dict(os.environ, {name: str(value) for name, value in variables.items()}):
        return function()


def under_torchrun(ranks, function, *overrides):
    """Every rank's `function()`, with the variables that torchrun and samestep's launcher set."""
    return on_ranks(ranks, lambda place: as_torchrun_worker(function, overrides, place))


def assert_exported(run, model, within=1e-5):
    torch.testing.assert_close(
        load_file(f"{run}/model/model.safetensors"), dict(model.state_dict()), rtol=0, atol=within
    )
