"""A config from where it is given: a file, a recipe, a mapping, or the folder of a run that has begun."""

import glob
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from samestep.configs import Config, Refusal, Split, yaml_text
from samestep.configs.load import dump, load, recipes
from samestep.configs.schema import Memory
from samestep.configs.script import LOOP
from samestep.launch import runs
from samestep.trainer.checkpoint.manifest import config_of, newest_manifest
from samestep.trainer.logs.records import read_records
from samestep.wording import listed


def config_from(source: str | Path | Mapping[str, Any], overrides: Sequence[str], command: str = "train") -> Config:
    if command == "eval" and any(word.startswith("data.eval=") and word != "data.eval=null" for word in overrides):
        overrides = ["data.holdout=null", *overrides]
    if isinstance(source, Mapping) or source in recipes() or not (run := Path(source).expanduser()).is_dir():
        return load(source, overrides)
    return load(yaml_text.parse(dump(_of_run(run)), str(run)), overrides)


def _of_run(run: Path) -> Config:
    """The config that it was trained with, but for its hardware. Its own word is not enough to run remote code."""
    if not (stored := newest_manifest(run)) and not (run / "config.yaml").is_file():
        near = [run.parent] if runs.is_run(run.parent) else list(runs.find(run))
        examples = listed(list(map(str, near))) or "runs/my"
        raise Refusal(f"{run} is a folder, but not that of a run. Name a config file, or a folder such as {examples}.")
    config = config_of(stored) if stored else load(run / "config.yaml")
    if config.task == LOOP:
        raise Refusal(f"{run} is the run of a script, whose own code has the model and the data. Use that script.")
    home = next((start["folder"] for start in reversed(read_records(run / "starts.jsonl")) if "folder" in start), "")
    data = replace(config.data, **{split: _from(home, getattr(config.data, split)) for split in get_args(Split)})
    return replace(
        config,
        task=_from(home, config.task),
        device="auto",
        model=replace(config.model, remote_code=False),
        data=data,
        batch=replace(config.batch, uneven=True),
        run=replace(config.run, dir=str(run)),
        eval=replace(config.eval, metrics=_from(home, config.eval.metrics)),
        memory=Memory(),
    )


def _from(home: str, paths: Any) -> Any:
    """Relative paths start in the working directory that the run had, if its files are still there."""
    if isinstance(paths, dict):
        return {name: _from(home, each) for name, each in paths.items()}
    if isinstance(paths, list):
        return [_from(home, each) for each in paths]
    file = paths and (paths.rpartition(":")[0] if ".py:" in paths else paths.partition("#")[0])
    is_there = (
        file
        and home != os.getcwd()
        and ("." in file or "/" in file)
        and glob.glob(os.path.join(glob.escape(home), file))
    )
    return os.path.join(home, paths) if is_there else paths
