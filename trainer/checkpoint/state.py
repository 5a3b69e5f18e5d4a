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


def load_model(model: nn.Module, checkpoint: Path) -> None:
    for tensors, folder in (frozen(model), base_folder(checkpoint.parents[1])), (changing(model), checkpoint):
        stored = {
            name: entry["shape"] for name, entry in shards.read_index(folder).items() if name.startswith("model/")
        }
        wanted = {name: list(tensor.shape) for name, tensor in tensors.items()}
        for name in sorted(stored.keys() | wanted.keys()):
            if stored.get(name) != wanted.get(name):
                raise Refusal(
                    f"The model is not the one in {folder}: {name} is {wanted.get(name, 'absent')} here and "
                    f"{stored.get(name, 'absent')} there. Undo the change to the model, or set another run.dir."
                )
        shards.load(tensors, folder)


def load_optimizer(optimizer: Optimizer, checkpoint: Path) -> None:
    tensors = of_optimizer(optimizer)
    shards.load(tensors, checkpoint)
    optimizer.load({name.removeprefix("optimizer/"): tensor for name, tensor in tensors.items()})
