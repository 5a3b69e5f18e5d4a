"""NLLB-MoE's experts take only so many tokens of a forward pass, and drop the rest."""

from functools import partial
from typing import Any

from samestep.configs import Refusal

_FAMILY = "nllb-moe"
_NO_LIMIT = 10**9  # tokens: more than any pass holds


def check(config: Any, together: int | None) -> None:
    """The few short rows of the check before step 1 would not fill an expert."""
    if config.model_type == _FAMILY and config.expert_capacity < _NO_LIMIT and not together:
        raise Refusal(
            f"The step would depend on how the batch is cut. In training, the experts of {_FAMILY} models drop the "
            f"tokens of a pass that exceed their capacity. Set model.config.expert_capacity={_NO_LIMIT} in a new run "
            "to drop none, or batch.together=N, so that each pass holds the same N rows on any machine."
        )


def keep(model: Any) -> None:
    """A router overwrites its capacity in every eval pass, and would go on training with that one."""
    if model.config.model_type == _FAMILY:
        for router in (module for module in model.modules() if hasattr(module, "expert_capacity")):
            router.register_forward_hook(partial(_restore, router.expert_capacity))


def _restore(capacity: int, router: Any, *_: Any) -> None:
    router.expert_capacity = capacity
