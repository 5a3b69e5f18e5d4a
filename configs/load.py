"""Defaults, then a YAML file or a recipe, then key=value overrides."""

import dataclasses
import math
import os
import re
import string
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from samestep.configs import typed, yaml_text
from samestep.configs.errors import Refusal, did_you_mean
from samestep.configs.schema import Config, Optim, Split
from samestep.configs.secrets import refuse_secrets
from samestep.text_files import read_text

RECIPES = Path(__file__).parent / "recipes"


def recipes() -> list[str]:
    return sorted(path.stem for path in RECIPES.glob("*.yaml"))


def leftover_samples(config: Config) -> list[Split]:
    """The splits that are still a recipe's sample, although the training data is not."""
    samples = [s for s in get_args(Split) if any(RECIPES in Path(path).parents for path in config.data.paths(s))]
    return [] if "train" in samples else samples


def load(source: str | Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Config:
    """`source` is a YAML file, the name of a recipe, or the settings themselves."""
    name, values, lines = ("run", dict(source), {}) if isinstance(source, Mapping) else _read(str(source))
    defaults = dataclasses.asdict(Config())
    defaults["run"]["dir"] = f"runs/{name}"
    # An empty section means its defaults.
    values = {k: v for k, v in values.items() if v is not None or not isinstance(defaults.get(k), dict)}
    layers = [values, *map(parse_override, overrides)]
    try:
        resolved = _merged(defaults, layers)
        names_size = any("batch.size" in dict(typed.dotted(layer)) for layer in layers)
        if not names_size and isinstance(resolved["batch"], dict):
            resolved["batch"]["size"] = None  # so that the default gives way to batch.tokens
        refuse_secrets(resolved)
        config = _as_meant(typed.build(Config, resolved))
        _check_together(config)
        _check_optimizer(config.optim)
    except Refusal as refusal:
        overridden = tuple(f"{override.partition('=')[0]}." for override in overrides)
        lines = {key: line for key, line in lines.items() if not f"{key}.".startswith(overridden)}
        raise Refusal("\n".join(_located(fault, str(source), lines) for fault in str(refusal).split("\n"))) from None
    return config


def _merged(defaults: dict[str, Any], layers: list[dict[str, Any]]) -> Any:
    # The slurm section is shell text, where ${...} is not a reference to another setting.
    layers = [layer | {"slurm": _literal(layer["slurm"])} if "slurm" in layer else layer for layer in layers]
    try:
        return OmegaConf.to_container(OmegaConf.merge(defaults, *layers), resolve=True)
    except (OmegaConfBaseException, TypeError, RecursionError) as error:
        key = getattr(error, "full_key", None) or "The config"
        raise Refusal(f"{key} cannot be read: {str(error).splitlines()[0]}") from None


def _located(fault: str, file: str, lines: dict[str, int]) -> str:
    """A fault starts with its key."""
    line = lines.get(fault.partition(" ")[0])
    return f"{file}, line {line}: {fault}" if line else fault


def _as_meant(config: Config) -> Config:
    """The config with ~ and a spelt-out tab resolved, so that no reader has to."""

    def expanded(paths: Any) -> Any:
        if isinstance(paths, dict):
            return {str(name): expanded(each) for name, each in paths.items()} or None
        return list(map(expanded, paths)) if isinstance(paths, list) else paths and os.path.expanduser(paths)

    data = config.data
    paths = {split: expanded(getattr(data, split)) for split in get_args(Split)}
    separator = "\t" if data.separator in ("tab", r"\t") else data.separator
    return dataclasses.replace(config, data=dataclasses.replace(data, **paths, separator=separator))


def dump(config: Config, values: dict[str, Any] | None = None) -> str:
    """YAML that loads as the same config. `values` are its settings, if only some are to be written."""
    values = values or dataclasses.asdict(config)
    return yaml_text.write(_literal(values) | {"slurm": values["slurm"]})


def _literal(value: Any) -> Any:
    """The value with OmegaConf's ${ escaped."""
    if isinstance(value, Mapping):
        return {key: _literal(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_literal, value))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def _read(source: str) -> tuple[str, dict[str, Any], dict[str, int]]:
    """The run's name, the settings, and the line of each."""
    path = Path(os.path.expanduser(source))
    if path.is_file():
        text = read_text(path)
        return path.stem, _mapping(text, path), yaml_text.lines_of(text)
    if source not in recipes():
        raise Refusal(
            f"{source} is neither a file nor a recipe. The recipes are {', '.join(recipes())}."
            + did_you_mean(path.stem, recipes())
        )
    # A recipe that is run by name finds its samples where it is installed.
    values = _mapping(read_text(path := RECIPES / f"{source}.yaml"), path)
    for split in get_args(Split):
        if split in values.get("data", {}):
            values["data"][split] = str(RECIPES / values["data"][split])
    if ".py:" in values["task"]:
        values["task"] = str(RECIPES / values["task"])
    return source, values, {}


def _mapping(text: str, path: Path) -> dict[str, Any]:
    values = yaml_text.parse(text, str(path)) or {}
    if not isinstance(values, dict):
        raise Refusal(f"{path} must hold `key: value` lines, such as `task: classification`.")
    return values


def parse_override(text: str) -> dict[str, Any]:
    key, equals, written = text.partition("=")
    if not equals or not key:
        raise Refusal(f"{text!r} is not an override. Write key=value, such as optim.lr=3e-5 or data.test=new.csv.")
    value = written if written in (",", "|", "\t") else yaml_text.parse(written, f"The value of {key}")
    return typed.nested({key: value})


def _check_together(config: Config) -> None:
    if config.eval.patience and not config.eval.best:
        raise Refusal("eval.patience needs a metric to watch. Set eval.best, for example eval.best=loss.")
    if config.model.lora.rank and config.model.train_only:
        raise Refusal("model.lora and model.train_only both say what to train. Set only one of them.")
    if config.memory.limit != "auto" and (config.memory.limit_bytes or 0) < 1024:
        raise Refusal(
            f"memory.limit is {config.memory.limit!r}, but takes auto or an amount with a unit, such as 11GiB."
        )
    if config.data.template is not None:
        _check_template(config.data.template)
        if config.data.target in config.data.inputs:
            raise Refusal(
                f"data.template holds {{{config.data.target}}}, which is data.target, so the prompt would give the "
                "answer away. End the template before it, or set data.target to null to learn the whole text."
            )
    if "prediction" in config.data.keep:
        raise Refusal("data.keep has 'prediction', which `predict` writes itself. Rename that column.")
    if not config.data.inputs:
        raise Refusal("data.input is an empty list. Name at least one column.")
    for name, data in config.data.eval_sets().items():
        if name is not None and not (re.fullmatch(r"[\w-]+", name) and data.eval):
            raise Refusal(f"data.eval has a set {name!r}. Name each with letters, digits, - and _, and give it a file.")
    if config.data.holdout and config.data.eval:
        raise Refusal("data.holdout and data.eval both say what to evaluate on. Set one of them to null.")
    if config.batch.size and config.batch.tokens:
        raise Refusal("batch.size and batch.tokens both say how large a step is. Set one of them to null.")
    if (together := config.batch.together) and config.batch.micro != "auto" and config.batch.micro < together:
        raise Refusal(
            f"batch.together puts {together} rows into each pass, but batch.micro allows only {config.batch.micro}. "
            "Remove batch.micro."
        )
    if together and config.model.batch_norm == "whole_batch":
        raise Refusal(
            f"With batch.together, batch norm takes its statistics from each {together} rows, but model.batch_norm is "
            "whole_batch. Remove one of them."
        )
    if (weights := config.data.weights) and len(weights) != len(entries := config.data.paths("train")):
        raise Refusal(
            f"data.weights has {len(weights)} and data.train has {len(entries)} entries. Give each entry one weight."
        )
    if not all(0 < weight < math.inf for weight in weights):
        raise Refusal(f"data.weights is {weights}, but takes numbers above 0. To leave an entry out, remove it.")
    if (ends := config.data.pixel_range) and not (len(set(ends)) == len(ends) == 2 and all(map(math.isfinite, ends))):
        raise Refusal(f"data.pixel_range is {ends}, but takes the values of black and of white, such as [0, 4095].")
    if config.data.stream and config.data.holdout:
        raise Refusal("data.holdout needs all rows in advance, which data.stream avoids. Set data.eval instead.")
    if config.data.separator is not None and (len(config.data.separator) != 1 or config.data.separator in '"\r\n'):
        raise Refusal(f"data.separator is {config.data.separator!r}, but takes one character, or the word tab.")
    try:
        "".encode(config.data.encoding or "utf-8")
    except LookupError:
        raise Refusal(f"data.encoding is {config.data.encoding!r}, but takes a name such as cp932 or cp1252.") from None


def _check_template(template: str) -> None:
    advice = "Write {COLUMN} for a cell, and {{ or }} for a brace."
    try:
        fields = [piece[1:] for piece in string.Formatter().parse(template) if piece[1] is not None]
    except ValueError as error:
        raise Refusal(f"data.template cannot be read: {error}. {advice}") from None
    if not fields or any(not column or form or conversion for column, form, conversion in fields):
        raise Refusal(
            f"data.template has {'braces that hold more or less than a name' if fields else 'no column'}. {advice}"
        )


def _check_optimizer(optim: Optim) -> None:
    if len(optim.betas) != 2 or not all(0 <= beta < 1 for beta in optim.betas):
        raise Refusal(f"optim.betas is {optim.betas}, but takes two numbers from 0 to below 1, such as [0.9, 0.95].")
    if optim.ema == 1:
        raise Refusal("optim.ema is 1, so the average would never move. Set it below 1, such as 0.999.")
    if any(factor < 0 for factor in optim.lr_factors.values()):
        raise Refusal(f"optim.lr_factors is {optim.lr_factors}, but a factor cannot be negative.")
    adamw, sgd, wsd = ("name", "adamw"), ("name", "sgd"), ("schedule", "wsd")
    for key, (other, value) in {"betas": adamw, "eps": adamw, "momentum": sgd, "decay": wsd}.items():
        if getattr(optim, key) != getattr(Optim(), key) and not getattr(optim, other).startswith(value):
            raise Refusal(f"optim.{key} has no effect unless optim.{other}={value}. Set that too, or remove the key.")
    if optim.min_lr and optim.schedule == "constant":
        raise Refusal("optim.min_lr has no effect on a constant schedule. Set optim.schedule, or remove the key.")
