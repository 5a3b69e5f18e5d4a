"""The task's model, made ready to train."""

import contextlib
import fnmatch
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from samestep.configs.errors import Refusal, did_you_mean
from samestep.data.seeds import Stream, reseed
from samestep.trainer.devices import CPU
from samestep.trainer.hub_kernels import built_without_hub_kernels
from samestep.trainer.optim import local
from samestep.trainer.task import Task
from samestep.trainer.world import World


def create_model(task: Task) -> nn.Module:
    """The same weights on every rank, in fp32, frozen as `model.train_only` says."""
    reseed(task.config.seed, Stream.SETUP)
    model = built_without_hub_kernels(task.model)
    if not isinstance(model, nn.Module):
        raise Refusal(f"{type(task).__name__}.model() returned {type(model).__name__}, not an nn.Module.")
    model.float()
    _enter_train_mode(model)
    _freeze(model, task.config.model.train_only)
    if task._stored is not None and task._takes_lora:
        _conform(model, task._stored)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Refusal("The model has no parameter to train.")
    return model


def load_model(task: Task, folder: Path) -> nn.Module:
    """The model that the task exported into `folder`."""
    return built_without_hub_kernels(lambda: task.load(folder))


def _enter_train_mode(model: nn.Module) -> None:
    """But for frozen modules that the task left in eval mode, such as a teacher."""

    def is_frozen(module: nn.Module) -> bool:
        return {parameter.requires_grad for parameter in module.parameters()} == {False}

    steady = [module for module in model.modules() if not module.training and is_frozen(module)]
    modes = {part: part.training for module in steady for part in module.modules()}
    model.train()
    for module, training in modes.items():
        module.training = training


def _conform(model: nn.Module, stored: dict[str, bool]) -> None:
    """Tie and freeze as the run did. A model that is built from its config may differ from a loaded one in both."""
    distinct = dict(model.named_parameters())
    for name, _ in list(model.named_parameters(remove_duplicate=False)):
        if name in stored and name not in distinct:
            untie(model, name)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(stored.get(name, parameter.requires_grad))


def untie(model: nn.Module, name: str) -> None:
    owner, _, attribute = name.rpartition(".")
    shared = model.get_parameter(name)
    setattr(model.get_submodule(owner), attribute, nn.Parameter(shared.detach().clone(), shared.requires_grad))


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    named = dict(model.named_parameters(remove_duplicate=False))
    chosen: set[int] = set()
    for pattern in patterns:
        matches = fnmatch.filter(named, f"*{pattern}*")
        if not matches:
            parts = dict.fromkeys(part for name in named for part in name.split(".") if not part.isdigit())
            hint = did_you_mean(pattern, [*parts, *named]) or f" Their names are made of {', '.join(parts)}."
            raise Refusal(f"model.train_only: no parameter matches {pattern!r}.{hint}")
        chosen.update(id(named[name]) for name in matches)
    for parameter in named.values() if patterns else ():
        parameter.requires_grad_(id(parameter) in chosen)
    for module in model.modules():
        # wav2vec2 and its kin make their input require a gradient, which records every frozen layer.
        if getattr(module, "_requires_grad", False):
            module._requires_grad = False  # type: ignore[assignment]


def buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that are part of the model's state, such as batch norm's statistics."""
    kept = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in kept}


class BufferCopy:
    """Lets passes that do not count leave no trace in statistics such as batch norm's."""

    def __init__(self, tensors: Iterable[Tensor], device: torch.device | None = None) -> None:
        self._copies = [(tensor, tensor.to(device, copy=True)) for tensor in tensors]

    def restore(self) -> None:
        with torch.no_grad():
            for buffer, copy in self._copies:
                if buffer.shape == copy.shape:
                    buffer.copy_(copy)


@contextlib.contextmanager
def keeping_modes(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        model.train(modes[model])  # a model may do more there than set its flags
        for module, training in modes.items():
            module.training = training


@contextlib.contextmanager
def leaving_no_trace(task: Task, model: nn.Module) -> Iterator[None]:
    """For passes that do not count. A user's loss may update frozen parameters too, such as an EMA copy."""
    frozen = [local(p.detach()) for p in model.parameters() if not p.requires_grad and not task._has_plain_path]
    # Those of a large teacher would not fit in host memory for each rank.
    copy = BufferCopy([*model.buffers(), *(frozen if sum(p.nbytes for p in frozen) < 2**31 else ())], CPU)
    with keeping_modes(model):
        yield
    copy.restore()


def share_buffers(model: nn.Module, world: World) -> None:
    """Each rank's statistics follow its own rows. Before they are used or saved, all take rank 0's."""
    if world.size > 1:
        with torch.no_grad():
            for buffer in buffers(model).values():
                agreed = buffer.contiguous()
                dist.broadcast(agreed, src=0)
                buffer.copy_(agreed)
