"""Mistakes in a user's loop that would otherwise train the wrong thing, or lose state on a resume, in silence."""

import contextlib
import gc
import weakref
import zlib
from collections.abc import Iterator, Sized
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.optim import SGD, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from samestep.configs import Config, Refusal
from samestep.trainer.checkpoint.changes import refuse_unless_accepted
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.module_state import checksums
from samestep.trainer.step.parallel import leaves, local
from samestep.wording import listed

_REPLACED = (
    "The optimizer was made before the Loop, which has sharded the model and so replaced its parameters. "
    "Create the optimizer after samestep.Loop(...), from model.parameters()."
)
_OUTSIDE = (
    "The optimizer trains a tensor that the loss uses but that is not a parameter of the Loop's model, so its gradient "
    "is neither summed over the ranks nor saved. Give the Loop one module that holds all that trains, such as an "
    "nn.ModuleDict."
)
_NO_GRADIENTS = "optimizer.step() found no gradients. Call zero_grad() after it, or before step.backward."
DROPPED = (
    "{steps} steps in a row have ended without an update: optimizer.step() was not called, or found no gradients. Call "
    "it after step.backward and before zero_grad(). If those steps are dropped on purpose, set run.dead_steps=null."
)
_REPLACED_GRADIENT = (
    "step.backward was called again with no optimizer.step() in between, and each call replaces the gradients. To "
    "train on several losses at once, add them up in one function. To drop the first gradient, call zero_grad()."
)
_NO_UPDATE = (
    "A step ended without optimizer.step(), so its gradient is lost. step.backward does not accumulate over steps: "
    "make batch_size the whole batch of an update, and samestep cuts it to fit. To drop a step, call zero_grad()."
)


class Guards:
    """`before` has the model's parameters from before it was spread over the ranks. `kept` is what is saved."""

    def __init__(
        self, model: nn.Module, before: list[nn.Parameter], kept: dict[str, Any], config: Config, is_new: bool
    ) -> None:
        self._is_new = is_new  # the run does not resume
        self._model, self._kept, self._config, self._own = model, kept, config, set(model.parameters())
        self._names = set(dict(model.named_parameters()))
        self._untrainable = WeakIdKeyDictionary({old: _REPLACED for old in before if old not in self._own})
        self._checked = weakref.WeakSet[Optimizer]()
        self._first_weights = self._weights()
        self.expects_gradients = self._has_unused_gradient = self._has_used_gradient = False
        self._dropped = 0  # steps in a row
        self.updates = self._updates_at_backward = 0  # steps of torch optimizers so far

    def note_loss(self, loss: Tensor) -> None:
        self._untrainable.update(dict.fromkeys(leaves(loss) - self._own, _OUTSIDE))

    def check_model(self) -> None:
        if changed := sorted(self._names ^ dict(self._model.named_parameters()).keys()):
            raise Refusal(
                f"Parameters were added or removed after the Loop was made: {listed(changed)}. Build the whole model "
                "before samestep.Loop(...), and freeze what is not to train yet."
            )

    def check_first_weights(self) -> None:
        if changed := [name for name, checksum in self._weights().items() if self._first_weights.get(name) != checksum]:
            raise Refusal(
                f"The model's weights were changed between samestep.Loop(...) and its first step: {listed(changed)}. "
                "On a resume, that would overwrite what was trained. Load, initialise or cast them before the Loop."
            )

    def _weights(self) -> dict[str, int]:
        return checksums({name: parameter.detach() for name, parameter in self._model.named_parameters()})

    def check_optimizer(self, optimizer: Optimizer) -> None:
        for parameter in _parameters(optimizer):
            if parameter in self._untrainable:
                raise Refusal(self._untrainable[parameter])

    def has_skipped_update(self, since: int) -> bool:
        """Whether the script has a torch optimizer, which has not stepped since `updates` was `since`."""
        has_optimizer = self.updates or any(isinstance(kept, Optimizer) for kept in self._kept.values())
        return bool(has_optimizer) and self.updates == since

    @property
    def awaits_update(self) -> bool:
        """Whether no optimizer has stepped since the last backward pass."""
        return self.has_skipped_update(self._updates_at_backward)

    def end_step(self, since: int) -> int:
        """How many steps in a row have now ended without an update. A script may drop some, but not all."""
        self._has_unused_gradient = self.awaits_update
        is_dropped = self.has_skipped_update(since) or (self.updates > since and not self._has_used_gradient)
        self._dropped, self._has_used_gradient = self._dropped + 1 if is_dropped else 0, False
        return self._dropped

    def lost_gradient(self, mesh: Mesh, is_first: bool) -> Refusal | None:
        """The refusal of a backward pass that would replace a gradient which plain PyTorch would have added to."""
        is_unused = self._has_unused_gradient if is_first else self.updates == self._updates_at_backward
        self._has_unused_gradient, self._updates_at_backward = False, self.updates
        if not is_unused:
            return None
        is_left = any(local(parameter.grad).any() for parameter in self._own if parameter.grad is not None)
        is_lost = any(mesh.gather(is_left))  # a rank has only its shard
        return Refusal(_NO_UPDATE if is_first else _REPLACED_GRADIENT) if is_lost else None

    @contextlib.contextmanager
    def watching_optimizers(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(lambda optimizer, *_: self._before_step(optimizer)):
            yield

    def _before_step(self, optimizer: Optimizer) -> None:
        self.updates += 1
        if self.expects_gradients:
            is_empty = all(parameter.grad is None for parameter in self._own)
            self._has_used_gradient |= not is_empty
            if is_empty and self._is_new and self.updates == 1:
                raise Refusal(_NO_GRADIENTS)
        self.expects_gradients = False
        if optimizer in self._checked:
            return
        self.check_optimizer(optimizer)
        self._checked.add(optimizer)
        if self._own.isdisjoint(_parameters(optimizer)):
            return
        kept = self._kept.values()
        is_kept = any(isinstance(each, Optimizer) and each.state is optimizer.state for each in kept)
        has_scheduler = _has_scheduler(optimizer)
        is_plain = type(optimizer) is SGD and not any(group["momentum"] for group in optimizer.param_groups)
        lost = [] if is_kept or (is_plain and not has_scheduler) else ["optimizer"]
        if has_scheduler and not any(map(_schedules, kept)):
            lost.append("scheduler")
        if lost:
            way = f"Before the loop, call loop.keep({', '.join(f'{name}={name}' for name in lost)})."
            refuse_unless_accepted(self._config, f"A resume would lose the {' and the '.join(lost)}'s state.", way)


class DatasetGuard:
    """Loader workers hold copies of the dataset, and whether there are any depends on the machine."""

    def __init__(self, dataset: Any, may_change: bool, sampler: Any) -> None:
        self._dataset, self._may_change, self._sampler = dataset, may_change, sampler
        self._sampler_before = _outline(sampler, with_values=True)
        self.note()

    def note(self) -> None:
        """Note the dataset's state before the script's own code runs.

        Loading rows may have changed the dataset too, as a cache does.
        """
        self._before = _outline(self._dataset)

    def check_sampler(self) -> None:
        """This reads all of its weights, so it is for the end of an epoch."""
        if changed := _differences(self._sampler_before, _outline(self._sampler, with_values=True), "epoch"):
            raise Refusal(
                f"The script has changed the sampler ({listed(changed)}), which a resume could not repeat. Let its "
                "order follow from the epoch, in a method set_epoch(epoch), which the Loop calls."
            )

    def check(self) -> None:
        changed = _differences(self._before, _outline(self._dataset))
        if changed and not self._may_change:
            raise Refusal(
                f"The script has changed the dataset ({listed(changed)}) after giving it to the Loop, which loader "
                "workers would not see. Random augmentation needs no epoch: it is seeded for each epoch and row. For "
                'any other change, pass settings={"data.workers": 0}.'
            )


def _outline(thing: Any, with_values: bool = False) -> dict[str, Any]:
    """What is quick to compare of an object's attributes. `with_values`, tensors and arrays count by their content."""

    def outline(value: Any) -> Any:
        if with_values and isinstance(value, Tensor | np.ndarray):
            return zlib.crc32(np.ascontiguousarray(value.cpu() if isinstance(value, Tensor) else value).data)
        return repr(value) if isinstance(value, int | float | str) else id(value)

    members = {name: outline(value) for name, value in getattr(thing, "__dict__", {}).items()}
    return members | {"its length": len(thing) if isinstance(thing, Sized) else None}


def _differences(before: dict[str, Any], now: dict[str, Any], *ignored: str) -> list[str]:
    return [name for name, value in now.items() if before.get(name) != value and name not in ignored]


def _has_scheduler(optimizer: Optimizer) -> bool:
    """An optimizer does not know of its scheduler, but that refers to it, perhaps through its `__dict__`."""
    holders = gc.get_referrers(optimizer)
    holders += gc.get_referrers(*(each for each in holders if isinstance(each, dict) and "optimizer" in each))
    steppers = (each for each in holders if hasattr(type(each), "step") and hasattr(type(each), "load_state_dict"))
    return any(map(_schedules, steppers))


def _schedules(thing: Any) -> bool:
    return hasattr(thing, "optimizer") and not isinstance(thing, Optimizer | nn.Module)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
