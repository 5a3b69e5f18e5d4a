"""A script's model, dataset and functions in the forms that a Trainer takes."""

import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from samestep.configs import Config, Refusal, Split
from samestep.trainer.models import script_files
from samestep.trainer.models.families import overflows_fp16
from samestep.trainer.models.hub_kernels import built_without_hub_kernels
from samestep.trainer.step.loss import Loss, Outputs, Sums
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import configured


class ScriptTask(Task):
    """Its loss is that of the script's call that is under way."""

    _loss: Loss | None = None
    _outputs: Any = None
    returns_names = False  # whether its last result was a mapping

    def __init__(self, config: Config, model: nn.Module, dataset: Any, collate: Any, size: Any, sampler: Any) -> None:
        super().__init__(config)
        self.datasets: dict[Split, Any] = {"train": dataset}
        self.collate, self.size = collate or self.collate, size or self.size  # type: ignore[method-assign]
        own: Any = {"given_model": model, "sampler": sampler, "module": "__main__", "takes_arguments": True}
        self.capabilities = replace(self.capabilities, **own)
        self.use(None)

    def dataset(self, split: Split) -> Any:
        return self.datasets.get(split)

    def save_assets(self, folder: Path) -> None:
        script_files.save(self.capabilities.given_model, folder)

    def use(self, loss: Loss | None, outputs: Callable[[Any, Any], Outputs] | None = None) -> None:
        self._loss, self._outputs = loss, outputs
        self.capabilities = replace(self.capabilities, has_step_loss=outputs is not None)

    def loss(self, model: Any, batch: Any) -> Sums:
        if self._loss is None:
            raise LookupError("The memory plan is made before the script has shown its loss.")
        self.returns_names = isinstance(sums := self._loss(model, batch), Mapping)
        return sums

    def outputs(self, model: Any, batch: Any) -> Outputs:
        return self._outputs(model, batch)

    def step_loss(self, model: Any, outputs: Outputs) -> Sums:
        return self.loss(model, outputs)


def prepared_model(model: nn.Module, task: Task, mesh: Mesh) -> nn.Module:
    """With no weights in half precision, and with those of rank 0, since a script need not seed its model."""
    if not isinstance(model, nn.Module):
        raise Refusal(f"A Loop takes an nn.Module as its first argument, not {type(model).__name__}.")
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    if any(isinstance(module, wrappers) or hasattr(module, "reshard") for module in model.modules()):
        raise Refusal(
            "The model is wrapped or sharded already, by the script or by an earlier Loop. Give the Loop a plain "
            "model. For a second stage, build a new one and load the first Loop's export into it."
        )
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        model.float()
    task.overflows_fp16 = any(overflows_fp16(vars(module).get("config")) for module in model.modules())
    built_without_hub_kernels(lambda: model)
    if mesh.ranks > 1:
        tensors = [*model.cpu().parameters(), *model.buffers()]
        shapes = mesh.gather([(tensor.shape, tensor.dtype) for tensor in tensors])
        if rank := next((rank for rank, own in enumerate(shapes) if own != shapes[0]), 0):
            raise Refusal(
                f"Rank {rank} has built a model with other parameters than rank 0. Build the same on all ranks."
            )
        for tensor in tensors:
            agreed = tensor.detach().contiguous()
            dist.broadcast(agreed, src=0, group=mesh.host_group)
            tensor.detach().copy_(agreed)
    return configured(model, task)


@dataclass
class DictState:
    """A plain dict that is saved, and restored in place."""

    values: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.values

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _restored_in_place(self.values, state)


def _restored_in_place(present: Any, stored: Any) -> Any:
    """The script may hold the lists, dicts and tensors of a kept dict under names of their own."""
    if isinstance(present, dict) and isinstance(stored, dict):
        for key, value in stored.items():
            present[key] = _restored_in_place(present.get(key), value)
    elif isinstance(present, list) and isinstance(stored, list):
        present[:] = stored
    elif isinstance(present, set) and isinstance(stored, set):
        present.clear()
        present |= stored
    elif torch.is_tensor(present) and torch.is_tensor(stored) and _kind(present) == _kind(stored):
        present.detach().copy_(stored)
    else:
        return stored
    return present


def identity_of(function: Any) -> Hashable:
    """What stays the same of a loss function from step to step, although a script may make it anew."""
    if isinstance(function, functools.partial):
        return identity_of(function.func)
    identity: Hashable = getattr(function, "__code__", None) or type(function).__qualname__
    return identity


def _kind(tensor: torch.Tensor) -> Any:
    return tensor.shape, tensor.dtype
