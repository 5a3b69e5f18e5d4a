"""Installed outside the checkout, samestep trains in a folder that has a data.py of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from support.ranks import first_then_long

ROOT = Path(__file__).parents[1]


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, text=True, stdout=subprocess.PIPE, **options).stdout


def copy_of_project():
    for name in "configs", "data", "launch", "trainer", "src":
        shutil.copytree(ROOT / name, f"project/{name}", symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, "project")
    return Path("project").resolve()


def wheel(project):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", project)  # by way of the sdist
    return next(Path("dist").glob("*.whl"))


def git_url(project):
    git = ["git", "-C", project, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in ["init", "-q"], ["add", "."], ["commit", "-qm", "all"]:
        run(*git, *command)
    return f"git+{project.as_uri()}"


@pytest.mark.long
@pytest.mark.parametrize(("source", "ranks"), first_then_long([(wheel, 2), (git_url, 1)]))
def test_an_installed_copy_trains(cases, source, ranks):
    site = Path("site").resolve()
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index"]
    run(*pip, "--target", site, source(copy_of_project()))
    assert {path.name for path in site.iterdir() if not path.name.endswith("dist-info")} == {
        "samestep",
        "bin",
    }

    for name in "data", "trainer", "launch", "configs":
        Path(f"{name}.py").write_text("raise SystemExit('samestep imported a file of the user')")
    env = os.environ | {"PYTHONPATH": str(site)}
    assert run(sys.executable, "-c", "import samestep; print(samestep.__file__)", env=env).startswith(str(site))
    model = cases["classification"].settings["model"]["name"]
    overrides = f"model.name={model}", "run.steps=2", "wandb.mode=disabled"
    run(
        sys.executable,
        site / "bin/samestep",
        "train",
        "classification",
        *overrides,
        "--cpu",
        "--gpus",
        ranks,
        env=env,
    )
    assert Path("runs/classification/model/model.safetensors").is_file()
