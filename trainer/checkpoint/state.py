"""The tensors of a run, by the names under which they are stored."""

from pathlib import Path

from torch import Tensor, nn

from samestep.configs.errors import Refusal
from samestep.trainer.checkpoint import shards
from samestep.trainer.checkpoint.manifest import base_folder
from samestep.trainer.model import buffers
from samestep.trainer.optim import Optimizer


def frozen(model: nn.Module) -> dict[str, Tensor]:
    return {f"model/{name}": p.detach() for name, p in model.named_parameters() if not p.requires_grad}


def changing(model: nn.Module) -> dict[str, Tensor]:
    trained = {name: p.detach() for name, p in model.named_parameters() if p.requires_grad}
    return {f"model/{name}": tensor for name, tensor in (trained | buffers(model)).items()}


def of_optimizer(optimizer: Optimizer) -> dict[str, Tensor]:
    return {f"optimizer/{name}": tensor for name, tensor in optimizer.state().items()}


def stored_parameters(checkpoint: Path) -> dict[str, bool]:
    """The names of the model's tensors, and for each whether it is not among the frozen ones."""
    base, own = _shapes(base_folder(checkpoint.parents[1])), _shapes(checkpoint)
    return {name.removeprefix("model/"): name not in base for name in base | own}


def frozen_that_changed(checkpoint: Path) -> set[str]:
    """A checkpoint holds these too, and its values win over those of the base."""
    return _shapes(base_folder(checkpoint.parents[1])).keys() & _shapes(checkpoint).keys()


def load_model(model: nn.Module, checkpoint: Path) -> None:
    base, tensors = base_folder(checkpoint.parents[1]), frozen(model) | changing(model)
    fixed, own = _shapes(base), _shapes(checkpoint)
    stored, wanted = fixed | own, {name: list(tensor.shape) for name, tensor in tensors.items()}
    for name in sorted(stored.keys() | wanted.keys()):
        if stored.get(name) != wanted.get(name):
            raise _other_model(
                checkpoint, f"{name} is {wanted.get(name, 'absent')} here and {stored.get(name, 'absent')} there"
            )
    trains = any(parameter.requires_grad for parameter in model.parameters())
    for name in sorted(frozen(model).keys() ^ fixed.keys()) if trains else ():
        raise _other_model(checkpoint, f"{name} is frozen in only one of them")
    shards.load({name: tensors[name] for name in fixed.keys() - own.keys()}, base)
    shards.load({name: tensors[name] for name in own}, checkpoint)


def _other_model(checkpoint: Path, difference: str) -> Refusal:
    return Refusal(
        f"The model is not the one in {checkpoint}: {difference}. Undo the change to the model, or set another run.dir."
    )


def _shapes(folder: Path) -> dict[str, list[int]]:
    return {name: entry["shape"] for name, entry in shards.read_index(folder).items() if name.startswith("model/")}


def load_optimizer(optimizer: Optimizer, checkpoint: Path) -> None:
    tensors = of_optimizer(optimizer)
    shards.load(tensors, checkpoint)
    optimizer.load({name.removeprefix("optimizer/"): tensor for name, tensor in tensors.items()})
