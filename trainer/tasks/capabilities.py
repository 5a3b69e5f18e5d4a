"""What a task can do. It is read off the task's class once, and the rest of samestep asks only this record."""

import inspect
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch import nn

from samestep.trainer.tasks.user_code import code_checksum

if TYPE_CHECKING:
    from samestep.trainer.models.pretrained import PretrainedModel

_REPORTING = {"metrics", "preview_sample", "show_example", "startup_warnings"}  # methods that change no pass


@dataclass(frozen=True)
class Capabilities:
    # Which of `Task`'s optional methods it has.
    has_step_loss: bool
    has_size: bool
    has_metrics: bool
    has_state_dict: bool
    has_after_step: bool
    has_export: bool
    has_check_model: bool
    has_preview_sample: bool
    has_show_example: bool

    names_its_metrics: bool  # `metric_names`, unless it is None, has all that `metrics` returns
    replaces_loss: bool  # it has replaced `loss`, which the `evaluate` of its parent need not call
    predicts_in_eval: bool  # some metric needs predictions
    is_self_contained: bool  # see `Task.self_contained`
    code: tuple[str, ...]  # the name and the checksums of its source files, for the keys of caches
    module: str  # whose source a resume compares
    takes_arguments: bool = False  # the command line is the task's own, so a resume compares that too
    reads_tables: bool = False  # its `dataset` is that of `TableTask`, which leaves nothing on the task
    sampler: Any = None  # the order of its training rows
    given_model: nn.Module | None = None  # one that is built and ready, as a script's is
    pretrained: "PretrainedModel | None" = None
    pack: Callable[[list[Any], float], Any] | None = None
    precompute: Callable[[Any, Any], Any] | None = None
    balances_experts: Callable[[], bool] = lambda: False  # a function, since it needs the model's config


def capabilities_of(task: Any, base: type) -> Capabilities:
    """`base` has the defaults of the optional methods."""
    methods = (name.removeprefix("has_") for name in Capabilities.__annotations__ if name.startswith("has_"))
    has = {f"has_{name}": getattr(getattr(task, name), "__func__", None) is not getattr(base, name) for name in methods}
    kinds = [kind for kind in type(task).__mro__ if kind is not object]
    checksums = [code_checksum(kind) for kind in kinds]  # a notebook's classes have none
    return Capabilities(
        **has,  # type: ignore[arg-type]
        names_its_metrics="metric_names" in vars(_nearest(kinds, "metric_names", "metrics")),
        replaces_loss=_nearest(kinds, "evaluate") not in (base, _nearest(kinds, "evaluate", "loss")),
        predicts_in_eval=has["has_metrics"] or bool(task.config.eval.metrics),
        is_self_contained=all(checksums) and vars(next(filter(_has_a_say, kinds))).get("self_contained", False),
        reads_tables="_table" in vars(_nearest(kinds, "dataset")),
        # A `pack` that was inherited would go round a subclass's own `collate`.
        pack=task.pack if hasattr(task, "packed") and "pack" in vars(_nearest(kinds, "pack", "collate")) else None,
        module=type(task).__module__,
        code=(type(task).__qualname__, *(checksum or secrets.token_hex() for checksum in checksums)),
    )


def _nearest(kinds: list[type], *members: str) -> type:
    return next(kind for kind in kinds if vars(kind).keys() & members)


def _has_a_say(kind: type) -> bool:
    """What a class promises of its methods does not hold for a subclass that has others."""
    members = vars(kind)
    methods = {name for name, each in members.items() if inspect.isroutine(each) or inspect.isdatadescriptor(each)}
    return "self_contained" in members or bool(methods - _REPORTING - {"__dict__", "__weakref__"})
