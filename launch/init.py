"""Copying a recipe into the working directory."""

import shutil
from pathlib import Path

from samestep.configs import Refusal, did_you_mean
from samestep.configs.load import RECIPES, load, recipes


def init(recipe: str) -> Path:
    """The copied YAML file. Its samples come with it, and nothing is overwritten."""
    if recipe not in recipes():
        raise Refusal(
            f"There is no recipe {recipe}.{did_you_mean(recipe, recipes())} The recipes are {', '.join(recipes())}."
        )
    config, samples = Path(f"{recipe}.yaml"), Path(str(load(recipe).data.train)).parent
    if config.exists():
        raise Refusal(f"{config} is already here. Move it away to get a new copy.")

    def copy_if_new(source: str, target: str) -> None:
        if not Path(target).exists():
            shutil.copyfile(source, target)

    caches = shutil.ignore_patterns("__pycache__")
    shutil.copytree(samples, samples.relative_to(RECIPES), copy_function=copy_if_new, ignore=caches, dirs_exist_ok=True)
    shutil.copyfile(RECIPES / config, config)
    return config
