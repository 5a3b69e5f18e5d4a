"""The ways to hold a model in memory, from the fastest to the leanest."""

import itertools
from dataclasses import dataclass
from typing import Any

from samestep.configs.errors import Refusal
from samestep.configs.layout import Layout
from samestep.configs.schema import Config


@dataclass(frozen=True)
class Setting:
    shard: str = "none"
    within_node: bool = False
    offload: bool = False
    recompute: bool = False

    def shards(self, layout: Layout) -> int:
        """Among how many ranks one copy of the state is divided."""
        return 1 if self.shard == "none" else layout.per_node if self.within_node else layout.ranks

    def uses_fsdp(self, layout: Layout) -> bool:
        return self.offload or self.shards(layout) > 1

    def __str__(self) -> str:
        within = " within each node" * self.within_node
        return f"shard {self.shard}{within}, offload {self.offload}, recompute {self.recompute}".lower()


def ladder(config: Config, layout: Layout, *, training: bool, scalars: bool, blocks: bool) -> list[Setting]:
    """The settings that the user's own leave open, fastest first.

    `scalars` and `blocks` say whether the model has any parameter without dimensions, and any repeated block.
    """
    asked = config.memory

    def options(value: Any, *automatic: Any) -> tuple[Any, ...]:
        return automatic if value == "auto" else (value,)

    if asked.recompute is True and not blocks:
        raise Refusal("memory.recompute needs repeated blocks, and the model has none. Give the task a method blocks.")
    settings = [
        Setting(shard, within and shard != "none" and layout.ranks > layout.per_node, offload, recompute)
        for offload, recompute, within, shard in itertools.product(
            options(asked.offload, *[False, True][: 1 + (layout.device == "cuda")]),
            options(asked.recompute, *[False, True][: 1 + (training and blocks)]),
            options(asked.within_node, True, False),
            options(asked.shard, "none", "optimizer", "full"),
        )
    ]
    reason = "it has a parameter with no dimensions, which FSDP cannot divide; give that the shape [1]" * scalars
    if training and config.optim.name == "adafactor":
        reason = "Adafactor averages over whole rows and columns, which no rank would hold; use optim.name=adamw"
    possible = [setting for setting in dict.fromkeys(settings) if not (reason and setting.uses_fsdp(layout))]
    if not possible:
        raise Refusal(f"This model cannot be sharded or offloaded (memory.shard, memory.offload): {reason}.")
    return possible
