"""Defaults, then a YAML file or a recipe, then key=value overrides."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from samestep.configs import typed, yaml_text
from samestep.configs.errors import Refusal, nearest
from samestep.configs.schema import Config, Split

RECIPES = Path(__file__).parent / "recipes"


def recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def load(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file, the name of a recipe, or the settings themselves."""
    name, values = ("run", dict(source)) if isinstance(source, Mapping) else _read(str(source))
    defaults = dataclasses.asdict(Config())
    defaults["run"]["dir"] = f"runs/{name}"
    # An empty section means its defaults.
    values = {k: v for k, v in values.items() if v is not None or not isinstance(defaults.get(k), dict)}
    # The slurm section is shell text, where ${...} is not a reference to another setting.
    layers = [values, *map(_override, overrides)]
    layers = [layer | {"slurm": _literal(layer["slurm"])} if "slurm" in layer else layer for layer in layers]
    try:
        resolved: Any = OmegaConf.to_container(OmegaConf.merge(defaults, *layers), resolve=True)
    except (OmegaConfBaseException, TypeError, RecursionError) as error:
        key = getattr(error, "full_key", None) or "The config"
        raise Refusal(f"{key} cannot be read: {str(error).splitlines()[0]}") from None
    config = typed.build(Config, resolved)
    _check_together(config)
    return config


def dump(config: Config) -> str:
    """YAML that loads as the same config."""
    values = dataclasses.asdict(config)
    return yaml_text.write(_literal(values) | {"slurm": values["slurm"]})


def _literal(value: Any) -> Any:
    """With OmegaConf's ${ escaped."""
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _read(source: str) -> tuple[str, dict[str, Any]]:
    path = Path(source).expanduser()
    if path.is_file():
        return path.stem, _mapping(path)
    if source not in recipes():
        raise Refusal(
            f"{source} is neither a file nor a recipe. The recipes are {', '.join(recipes())}; "
            f"the nearest is {nearest(path.stem, recipes())}."
        )
    # A recipe that is run by name finds its samples where it is installed.
    values = _mapping(RECIPES / f"{source}.yaml")
    for split in get_args(Split):
        if split in values.get("data", {}):
            values["data"][split] = str(RECIPES / values["data"][split])
    if ".py:" in values["task"]:
        values["task"] = str(RECIPES / values["task"])
    return source, values


def _mapping(path: Path) -> dict[str, Any]:
    values = yaml_text.parse(path.read_text(encoding="utf-8-sig"), str(path)) or {}
    if not isinstance(values, dict):
        raise Refusal(f"{path} must hold `key: value` lines, such as `task: classification`.")
    return values


def _override(text: str) -> dict[str, Any]:
    key, equals, written = text.partition("=")
    if not equals or not key:
        raise Refusal(f"{text!r} is not an override. Write key=value, such as optim.lr=3e-5.")
    value = yaml_text.parse(written, f"The value of {key}")
    for name in reversed(key.split(".")):
        value = {name: value}
    return dict(value)


def _check_together(config: Config) -> None:
    if config.eval.patience and not config.eval.best:
        raise Refusal("eval.patience needs a score to watch. Set eval.best, for example eval.best=loss.")
    if config.model.lora.rank and config.model.train_only:
        raise Refusal("model.lora and model.train_only both say what to train. Set only one of them.")
    if config.memory.limit != "auto" and (config.memory.limit_bytes or 0) < 1024:
        raise Refusal(
            f"memory.limit is {config.memory.limit!r}, but takes auto or an amount with a unit, such as 11GiB."
        )
    if not config.data.inputs:
        raise Refusal("data.input is an empty list. Name at least one column.")
