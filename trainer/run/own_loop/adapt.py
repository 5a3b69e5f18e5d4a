"""A script's model, dataset and functions in the forms that a Trainer takes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from samestep.configs import Config, Refusal, Split
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.hub_kernels import built_without_hub_kernels
from samestep.trainer.tasks.model import configured


def script_task(config: Config, datasets: dict[Split, Any], **methods: Callable[..., Any] | None) -> Task:
    """The class belongs to the script, so that a resume notices when the script has been edited."""

    def dataset(split: Split) -> Any:
        if isinstance(datasets.get(split), DataLoader):
            raise Refusal(
                "A Loop makes the batches itself. Give it the DataLoader's dataset, and its collate_fn as collate=."
            )
        return datasets.get(split)

    members = {name: staticmethod(method) for name, method in (methods | {"dataset": dataset}).items() if method}
    task: Task = type("Script", (Task,), {"__module__": "__main__", **members})(config)
    return task


def prepared_model(model: nn.Module, config: Config, mesh: Mesh) -> nn.Module:
    """With no weights in half precision, and with those of rank 0, since a script need not seed its model."""
    if not isinstance(model, nn.Module):
        raise Refusal(f"A Loop takes an nn.Module as its first argument, not {type(model).__name__}.")
    wrappers = nn.DataParallel, nn.parallel.DistributedDataParallel
    if any(isinstance(module, wrappers) or hasattr(module, "reshard") for module in model.modules()):
        raise Refusal("The model is wrapped or sharded already. Give the Loop a plain model: it does that itself.")
    if any(parameter.dtype in (torch.float16, torch.bfloat16) for parameter in model.parameters()):
        model.float()
    built_without_hub_kernels(lambda: model)
    if mesh.ranks > 1:
        tensors = [*model.cpu().parameters(), *model.buffers()]
        shapes = mesh.gather([(tensor.shape, tensor.dtype) for tensor in tensors])
        for rank in (rank for rank, own in enumerate(shapes) if own != shapes[0]):
            raise Refusal(
                f"Rank {rank} has built a model with other parameters than rank 0. Build the same on all ranks."
            )
        for tensor in tensors:
            agreed = tensor.detach().contiguous()
            dist.broadcast(agreed, src=0, group=mesh.host_group)
            tensor.detach().copy_(agreed)
    return configured(model, config.model)


@dataclass
class DictState:
    """A plain dict that is saved, and restored in place."""

    values: dict[str, Any]

    def state_dict(self) -> dict[str, Any]:
        return self.values

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.values.update(state)
