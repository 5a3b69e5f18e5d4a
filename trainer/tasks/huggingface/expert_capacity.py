"""NLLB-MoE's experts take only so many tokens of a forward pass, and drop the rest."""

from functools import partial
from typing import Any

_FAMILY = "nllb-moe"
_NO_LIMIT = 10**9  # tokens: more than any pass holds


def warnings(config: Any) -> list[str]:
    """The check before step 1 cannot see this, since eval mode lifts the limit."""
    if config.model_type != _FAMILY or config.expert_capacity >= _NO_LIMIT:
        return []
    return [
        f"THE STEP DEPENDS ON HOW THE BATCH IS CUT. In training, the experts of {_FAMILY} models drop the tokens of a "
        f"micro-batch that exceed their capacity. Set model.config.expert_capacity={_NO_LIMIT} in a new run to "
        "drop none."
    ]


def keep(model: Any) -> None:
    """A router overwrites its capacity in every eval pass, and would go on training with that one."""
    if model.config.model_type == _FAMILY:
        for router in (module for module in model.modules() if hasattr(module, "expert_capacity")):
            router.register_forward_hook(partial(_restore, router.expert_capacity))


def _restore(capacity: int, router: Any, *_: Any) -> None:
    router.expert_capacity = capacity
