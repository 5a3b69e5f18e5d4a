"""The task's model and its objective, made ready to train."""

import fnmatch
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import nn

from samestep.compat import of_torch, of_transformers
from samestep.configs import Refusal, did_you_mean
from samestep.data.generators import Purpose, reseed
from samestep.trainer.models.hub_kernels import built_without_hub_kernels
from samestep.trainer.step.batch_norm import unsynchronise
from samestep.trainer.step.coupled import Coupled
from samestep.trainer.step.devices import CPU
from samestep.trainer.step.loss import Loss, weighted_sum
from samestep.trainer.step.precision import hold
from samestep.trainer.tasks.task import Task


def create_model(task: Task) -> nn.Module:
    """The task's model in fp32, on the CPU."""
    return hold(build_model(task))


def build_model(task: Task, device: torch.device = CPU, is_sharded: bool = False) -> nn.Module:
    """The same weights on every rank, in the dtypes that they come in.

    Those in 4 bits are quantised on `device`. If they are to be sharded, it need not hold them all.
    """
    if task.capabilities.given_model is not None:
        return task.capabilities.given_model
    reseed(task.config.seed, Purpose.SETUP)
    model = built_without_hub_kernels(task.model)
    if not isinstance(model, nn.Module):
        raise Refusal(f"{type(task).__name__}.model() returned {type(model).__name__}, not an nn.Module.")
    for buffer in (buffer for buffer in model.buffers() if buffer.is_floating_point()):
        buffer.data = buffer.float()
    _enter_train_mode(model)
    configured(model, task)
    if has_4_bits(task):
        _quantise(task, model, device, CPU if is_sharded else device)
    return model


def has_4_bits(task: Task) -> bool:
    """Whether the task's model has layers in 4 bits. A merged export has none, and is not quantised again."""
    if task.restored_from:
        return is_quantised(task.restored_from.parameters or ())
    if (held := task.capabilities.pretrained) and held.source.files.is_in_4_bits and not held.merges_adapter:
        return True
    return task.config.model.frozen_dtype == "nf4"


def _quantise(task: Task, model: nn.Module, device: torch.device, home: torch.device) -> None:
    from samestep.trainer.models import nf4  # it imports transformers

    if task.restored_from:
        nf4.quantise_as_stored(model, task.restored_from.parameters or ())
    elif not nf4.use_published(model):
        nf4.quantise(model, device, home)


def is_quantised(names: Iterable[str]) -> bool:
    """Whether a model with these parameters has layers in 4 bits."""
    names = set(names)
    return any(name.endswith(".packed") and name.replace(".packed", ".scales") in names for name in names)


def weight_count(model: nn.Module) -> int:
    """A packed byte holds two weights, and their scales are none."""
    named = dict(model.named_parameters())
    layers = {name.removesuffix(".packed") for name in named if name.endswith(".packed")}
    parts = ((parameter, *name.rpartition(".")) for name, parameter in named.items())
    return sum(p.numel() * ({"packed": 2, "bias": 1}.get(own, 0) if at in layers else 1) for p, at, _, own in parts)


def configured(model: nn.Module, task: Task) -> nn.Module:
    """Frozen as `model.train_only` and `model.batch_norm` say."""
    _freeze(model, task.config.model.train_only)
    unsynchronise(model)
    if task.config.batch_norm(task.freezes_batch_norm) == "frozen":
        _freeze_statistics(model)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Refusal("The model has no parameter to train.")
    return model


def load_model(task: Task, folder: Path) -> nn.Module:
    """The model that the task exported into `folder`."""
    return built_without_hub_kernels(lambda: task.load(folder))


def _enter_train_mode(model: nn.Module) -> None:
    """Call `train()`, but not on frozen modules that the task left in eval mode, such as a teacher."""

    def is_frozen(module: nn.Module) -> bool:
        return {parameter.requires_grad for parameter in module.parameters()} == {False}

    steady = [module for module in model.modules() if not module.training and is_frozen(module)]
    modes = {part: part.training for module in steady for part in module.modules()}
    model.train()
    for module, training in modes.items():
        module.training = training


def _freeze(model: nn.Module, patterns: list[str]) -> None:
    named = dict(model.named_parameters(remove_duplicate=False))
    chosen = {id(named[name]) for pattern in patterns for name in matching(named, pattern, "model.train_only")}
    if patterns:
        for parameter in named.values():
            parameter.requires_grad_(id(parameter) in chosen)
    for module in model.modules():
        of_transformers.stop_input_gradients(module)


def _freeze_statistics(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, of_torch.BatchNorm):
            if module.running_mean is None:
                raise Refusal(
                    f"model.batch_norm is frozen, but {name} keeps no statistics (track_running_stats=False)."
                )
            module.register_forward_pre_hook(_use_stored_statistics)


def _use_stored_statistics(norm: nn.Module, _: object) -> None:
    """Put batch norm into eval mode before each call, because any `model.train()` would undo it."""
    norm.training = False


def matching(names: Collection[str], pattern: str, key: str) -> list[str]:
    """The parameter names that contain `pattern`, which the setting `key` holds."""
    if matches := fnmatch.filter(names, f"*{pattern}*"):
        return matches
    parts = dict.fromkeys(part for name in names for part in name.split(".") if not part.isdigit())
    hint = did_you_mean(pattern, [*parts, *names]) or f" Their names are made of {', '.join(parts)}."
    raise Refusal(f"{key}: no parameter matches {pattern!r}.{hint}")


def objective_of(task: Task) -> Loss:
    """Called with a model and a micro-batch, it always gives sums over rows."""
    if task.capabilities.has_step_loss:
        return Coupled(
            forward=lambda model, batch, _: ({"loss": 0.0}, task.outputs(model, batch)),
            step_loss=task.step_loss,
            stand_in=lambda model, batch: weighted_sum(task.outputs(model, batch)),
        )
    if task.capabilities.balances_experts():
        from samestep.trainer.models.balancing import with_balancing  # it imports transformers

        return with_balancing(task.loss)
    return task.loss
