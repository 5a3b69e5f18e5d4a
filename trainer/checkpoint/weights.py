"""A model's tensors, by the names under which they are stored."""

from collections.abc import Collection, Iterator
from pathlib import Path

from torch import Tensor, nn

from samestep.configs import Refusal
from samestep.trainer.checkpoint import shards
from samestep.trainer.checkpoint.manifest import base_of
from samestep.trainer.step.module_state import persistent_buffers

EMA = "ema"  # the name of the moving average's state
AVERAGE = f"{EMA}/weights/"


def frozen_names(model: nn.Module) -> set[str]:
    return {name for name, parameter in model.named_parameters() if not parameter.requires_grad}


def named(model: nn.Module, names: Collection[str]) -> dict[str, Tensor]:
    return {f"model/{name}": p.detach() for name, p in model.named_parameters() if name in names}


def frozen(model: nn.Module) -> dict[str, Tensor]:
    return named(model, frozen_names(model))


def changing(model: nn.Module, in_base: Collection[str] | None = None) -> dict[str, Tensor]:
    """The buffers, and the parameters that are not in base/. By default, the frozen ones are there."""
    constant = frozen_names(model) if in_base is None else in_base
    others = {name: p.detach() for name, p in model.named_parameters() if name not in constant}
    return {f"model/{name}": tensor for name, tensor in (others | persistent_buffers(model)).items()}


def stored_parameters(checkpoint: Path) -> dict[str, bool]:
    """The names of the model's tensors, and for each whether it is not among the frozen ones."""
    base, own = _shapes(base_of(checkpoint)), _shapes(checkpoint)
    return {name.removeprefix("model/"): name not in base for name in base | own}


def load_model(model: nn.Module, checkpoint: Path) -> None:
    """Into the model's own tensors, which may be sharded, and may have other dtypes than the stored ones."""
    tensors, own = _fitting(model, checkpoint), _shapes(checkpoint)
    shards.load({name: tensor for name, tensor in tensors.items() if name not in own}, base_of(checkpoint))
    shards.load({name: tensors[name] for name in own}, checkpoint)


def map_model(model: nn.Module, checkpoint: Path, instead: str) -> Iterator[tuple[str, Tensor]]:
    """Make each of the model's tensors the stored one, in its dtype, and yield it. Most are read only when used.

    One that is also stored under the prefix `instead` is taken from there.
    """
    _fitting(model, checkpoint)
    indexes = _indexes(checkpoint)
    for name, tensor in (dict(model.named_parameters()) | persistent_buffers(model)).items():
        prefix = instead if f"{instead}{name}" in indexes[checkpoint] else "model/"
        tensor.data = _read(indexes, f"{prefix}{name}")
        yield name, tensor


def _fitting(model: nn.Module, checkpoint: Path) -> dict[str, Tensor]:
    """The model's tensors, if they are those that the checkpoint has."""
    tensors = frozen(model) | changing(model)
    fixed, own = _shapes(base_of(checkpoint)), _shapes(checkpoint)
    stored, wanted = fixed | own, {name: list(tensor.shape) for name, tensor in tensors.items()}
    differences = [
        f"{name} is {wanted.get(name, 'absent')} here and {stored.get(name, 'absent')} there"
        for name in sorted(stored.keys() | wanted.keys())
        if stored.get(name) != wanted.get(name)
    ]
    if any(parameter.requires_grad for parameter in model.parameters()):
        differences += [f"{name} is frozen in only one of them" for name in sorted(frozen(model).keys() ^ fixed.keys())]
    if differences:
        raise Refusal(
            f"The model is not the one in {checkpoint}: {differences[0]}. "
            "Undo the change to the model, or set another run.dir."
        )
    return tensors


def read_model(checkpoint: Path, averaged: bool) -> dict[str, Tensor]:
    """The stored tensors, or their moving averages, by the names that the model has before any `torch.compile`."""
    indexes = _indexes(checkpoint)
    paths = {path[6:]: path for index in indexes.values() for path in index if path.startswith("model/")}
    if averaged:
        paths |= {path.removeprefix(AVERAGE): path for path in indexes[checkpoint] if path.startswith(AVERAGE)}
    return {name.replace("_orig_mod.", ""): _read(indexes, path) for name, path in paths.items()}


def _indexes(checkpoint: Path) -> dict[Path, shards.Index]:
    """The checkpoint's own tensors win over those of its base."""
    return {folder: shards.read_index(folder) for folder in (checkpoint, base_of(checkpoint))}


def _read(indexes: dict[Path, shards.Index], name: str) -> Tensor:
    return next(shards.read(folder, index, name) for folder, index in indexes.items() if name in index)


def _shapes(folder: Path) -> dict[str, list[int]]:
    return {name: entry["shape"] for name, entry in shards.read_index(folder).items() if name.startswith("model/")}


def load_average(model: nn.Module, checkpoint: Path) -> None:
    """Put the checkpoint's average, if it has one, in place of the model's weights."""
    stored = shards.read_index(checkpoint)
    wanted = {f"{AVERAGE}{name}": parameter.detach() for name, parameter in model.named_parameters()}
    if averaged := {path: parameter for path, parameter in wanted.items() if path in stored}:
        shards.load(averaged, checkpoint)
