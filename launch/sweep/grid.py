"""From words such as optim.lr=1e-5,3e-5 to the points of their grid, each with its config and its folder."""

import hashlib
import itertools
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import reduce
from pathlib import Path

import yaml

from samestep.configs import Config, Refusal
from samestep.configs.load import load

_MOST_POINTS = 1000
_LONGEST_NAME = 100


@dataclass(frozen=True)
class Point:
    name: str  # of its folder
    config: Config

    @property
    def run(self) -> Path:
        return self.config.run.folder


def points_of(source: str, overrides: Sequence[str]) -> tuple[Path, list[Point]]:
    """The sweep's folder, which is the config's `run.dir`, and its points. All are checked before any runs."""
    choices = {word.partition("=")[0]: _choices(word) for word in overrides}
    varied = sorted(key for key, words in choices.items() if words[1:])
    if not varied:
        raise Refusal("A sweep needs a setting with several values, without spaces or brackets: optim.lr=1e-5,3e-5")
    if "run.dir" in varied:
        raise Refusal("A sweep has one run.dir, and each of its runs gets a folder there.")
    grid = list(itertools.islice(itertools.product(*choices.values()), _MOST_POINTS + 1))
    if len(grid) > _MOST_POINTS:
        raise Refusal(f"The grid has over {_MOST_POINTS:,} points. Take fewer values.")
    points: dict[str, Point] = {}
    for config in (load(source, words) for words in grid):
        name, folder = _name(config, varied), config.run.folder
        wandb = replace(config.wandb, name=config.wandb.name and f"{config.wandb.name} {name}")
        points[name] = Point(name, replace(config, run=replace(config.run, dir=str(folder / name)), wandb=wandb))
    return folder, list(points.values())


def _choices(word: str) -> list[str]:
    """An override for each value. Commas within brackets or quotes part nothing."""
    key, equals, text = word.partition("=")
    try:
        items = yaml.compose(f"[{text}]").value  # type: ignore[union-attr]
    except yaml.YAMLError:
        return [word]
    spans = ((item.start_mark.index - 1, item.end_mark.index - 1) for item in items)
    return [f"{key}={text[start:end]}" for start, end in spans] if equals and items[1:] else [word]


def _name(config: Config, keys: list[str]) -> str:
    """The same however the values were spelt. What a file's name cannot hold gives way to a checksum."""
    values = (reduce(lambda section, part: section[part], key.split("."), asdict(config)) for key in keys)
    whole = ",".join(
        f"{key}={it if isinstance(it, str) else json.dumps(it)}" for key, it in zip(keys, values, strict=True)
    )
    plain = re.sub(r"[^\w.,=+-]+", "_", whole, flags=re.ASCII)[:_LONGEST_NAME]
    return plain if plain == whole else f"{plain}-{hashlib.sha256(whole.encode()).hexdigest()[:6]}"
