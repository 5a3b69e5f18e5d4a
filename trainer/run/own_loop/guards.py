"""Mistakes in a user's loop that would otherwise train the wrong thing, or lose state on a resume, in silence."""

import contextlib
import weakref
from collections.abc import Iterator, Sized
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from samestep.configs import Refusal
from samestep.trainer.step.checksums import checksums
from samestep.trainer.step.parallel import leaves
from samestep.wording import IMPORTANT, listed

_REPLACED = (
    "The optimizer was made before the Loop, which has sharded the model and so replaced its parameters. "
    "Create the optimizer after samestep.Loop(...), from model.parameters()."
)
_OUTSIDE = (
    "The optimizer trains a tensor that the loss uses but that is not a parameter of the Loop's model, so its gradient "
    "is neither summed over the ranks nor saved. Give the Loop one module that holds all that trains, such as an "
    "nn.ModuleDict."
)


class Guards:
    """`before` has the model's parameters from before it was spread over the ranks. `kept` is what is saved."""

    def __init__(self, model: nn.Module, before: list[nn.Parameter], kept: dict[str, Any]) -> None:
        self._model, self._kept, self._own = model, kept, set(model.parameters())
        self._trained = self._names_that_train()
        self._untrainable = WeakIdKeyDictionary({old: _REPLACED for old in before if old not in self._own})
        self._checked = weakref.WeakSet[Optimizer]()
        self._first_weights = self._weights()
        self.expects_gradients = False
        self.updates = 0  # steps of torch optimizers so far

    def note_loss(self, loss: Tensor) -> None:
        self._untrainable.update(dict.fromkeys(leaves(loss) - self._own, _OUTSIDE))

    def check_model(self) -> None:
        if changed := sorted(self._trained ^ self._names_that_train()):
            raise Refusal(
                f"Parameters were frozen, unfrozen, added or removed after the Loop was made: {listed(changed)}. "
                "Do that before samestep.Loop(...). To hold a parameter still for some steps, set its .grad to None "
                "after step.backward."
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

    @contextlib.contextmanager
    def watching_optimizers(self) -> Iterator[None]:
        with register_optimizer_step_pre_hook(lambda optimizer, *_: self._before_step(optimizer)):
            yield

    def _before_step(self, optimizer: Optimizer) -> None:
        self.updates += 1
        if self.expects_gradients and all(parameter.grad is None for parameter in self._own):
            IMPORTANT.warning(
                "optimizer.step() found no gradients. Call zero_grad() after it, or before step.backward."
            )
        self.expects_gradients = False
        if optimizer in self._checked:
            return
        self.check_optimizer(optimizer)
        self._checked.add(optimizer)
        if self._own.isdisjoint(_parameters(optimizer)):
            return
        kept = self._kept.values()
        if not any(isinstance(each, Optimizer) and each.state is optimizer.state for each in kept):
            IMPORTANT.warning("A resume would lose the optimizer's state. Save it with loop.keep(optimizer=optimizer).")
        has_scheduler = any("initial_lr" in group for group in optimizer.param_groups)
        if has_scheduler and not any(hasattr(each, "optimizer") and not isinstance(each, Optimizer) for each in kept):
            IMPORTANT.warning("A resume would lose the scheduler's state. Save it with loop.keep(scheduler=scheduler).")

    def _names_that_train(self) -> set[str]:
        return {name for name, parameter in self._model.named_parameters() if parameter.requires_grad}


class DatasetGuard:
    """Loader workers hold copies of the dataset, and whether there are any depends on the machine."""

    def __init__(self, dataset: Any, may_change: bool) -> None:
        self._dataset, self._may_change = dataset, may_change
        self.note()

    def note(self) -> None:
        """Before the script's own code runs. Loading rows may have changed the dataset too, as a cache does."""
        self._before = self._outline()

    def check(self) -> None:
        changed = [name for name, value in self._outline().items() if self._before.get(name) != value]
        if changed and not self._may_change:
            raise Refusal(
                f"The script has changed the dataset ({listed(changed)}) after giving it to the Loop, which loader "
                "workers would not see. Random augmentation needs no epoch: it is seeded for each epoch and row. For "
                'any other change, pass settings={"data.workers": 0}.'
            )

    def _outline(self) -> dict[str, Any]:
        members = getattr(self._dataset, "__dict__", {}).items()
        plain = {name: repr(value) if isinstance(value, int | float | str) else id(value) for name, value in members}
        return plain | {"its length": len(self._dataset) if isinstance(self._dataset, Sized) else None}


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
