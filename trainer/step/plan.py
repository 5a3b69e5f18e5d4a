"""How a step is carried out on given hardware. No part of a plan changes which step is taken."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

from samestep.data.cut import Limits
from samestep.data.passes import Traits
from samestep.data.sources.source import Source
from samestep.trainer.step.mesh import Mesh

# What one more pass costs, in tokens: a GPU wants few and full micro-batches, a CPU takes many.
_OVERHEAD = {"cuda": 1024, "cpu": 64}
_NEW_TOKENS = 32  # of a usual answer. Each is a pass of its own
_UNLIMITED = 2**62
_FOR_LONG_ROWS = "tiles", "offload_activations", "context_parallel"
_PLACEMENT = "shard", "within_node", "offload", "recompute", *_FOR_LONG_ROWS


class Depth(IntEnum):
    """What the checks compare. Each takes less memory than the one above it, and allows fewer shortcuts."""

    GRADIENTS = 2
    LOSSES = 1
    NOTHING = 0  # each group has a pass to itself


@dataclass(frozen=True)
class Plan:
    shard: str = "none"  # or optimizer, or full
    within_node: bool = False
    offload: bool = False
    recompute: bool = False  # activation checkpointing
    tiles: bool = False  # feed-forward layers, norms and masked attention take some of the tokens at a time
    offload_activations: bool = False  # the blocks' inputs wait on the host
    context_parallel: int = 1  # ranks over which a row that is over the budget is split
    splits_all: bool = False  # and every other one too
    precision: str = "fp32"
    frozen_dtype: str = "fp32"  # of the matrices that do not train
    gather_to_generate: bool = False  # under `full`, the weights stay gathered from one generated token to the next
    budget: int = 1  # most tokens in a train micro-batch, padding included. A single group may exceed it
    eval_budget: int = 1
    micro: int | None = None  # most rows in a micro-batch
    rows_alone: bool = False  # the model cannot take a padded batch
    packs: bool = False  # it is exact with its rows laid end to end
    reuses_prefixes: bool = False  # and with their common prefixes laid once
    unoptimised: bool = False  # it is exact only without the task's shortcuts
    speeds: tuple[float, ...] = ()  # of each rank, if they differ
    depth: Depth = Depth.GRADIENTS
    traits: Traits = Traits()
    eval_traits: Traits = Traits()

    @property
    def placement(self) -> dict[str, Any]:
        """Where the model's state and its activations are held."""
        return {name: getattr(self, name) for name in _PLACEMENT}

    def shards(self, mesh: Mesh) -> int:
        """Among how many ranks one copy of the state is divided."""
        return 1 if self.shard == "none" else mesh.shard_axis(self.within_node).size

    def uses_fsdp(self, mesh: Mesh) -> bool:
        return self.offload or self.shards(mesh) > 1

    def budget_for(self, source: Source) -> int:
        return self.budget if source.training else self.eval_budget

    def with_budget(self, source: Source, budget: int) -> "Plan":
        return replace(self, budget=budget) if source.training else replace(self, eval_budget=budget)

    def traits_for(self, source: Source) -> Traits:
        return self.traits if source.training else self.eval_traits

    def may_split(self, source: Source) -> bool:
        return self.context_parallel > 1 and source.split != "test"

    def limits(self, source: Source, mesh: Mesh) -> Limits:
        traits, most = self.traits_for(source), source.most_rows // source.group
        if self.rows_alone:
            groups = 1
        elif traits.together:
            groups = min(max(traits.together // source.group, 1), most)
        elif traits.batch_norm == "step":
            groups = -(-most // mesh.data_axis.size)
        else:
            groups = min((self.micro or source.most_rows) // source.group, most)
        budget = self.budget_for(source) if traits.is_cut_free else _UNLIMITED
        packs = self.packs and source.may_pack
        ways = self.rows_alone, packs, packs and self.reuses_prefixes and not traits.is_random_by_row, self.unoptimised
        overhead = _OVERHEAD[mesh.device_type] * (_NEW_TOKENS if source.generates else 1)
        is_usual = traits.is_cut_free and not (traits.axes or self.unoptimised or self.uses_fsdp(mesh))
        limits = Limits(budget, groups, overhead, self.uses_fsdp(mesh), *ways, traits)
        limits = replace(limits, speeds=self.speeds, tiled=self.tiles, refills=source.refills and is_usual)
        if not (packs and traits.is_keyable and self.may_split(source)):
            return limits
        longest = 0 if self.splits_all else self.budget_for(source)
        return replace(limits, context_parallel=self.context_parallel, longest_whole=longest)

    def __str__(self) -> str:
        shard = f"{self.shard} within each node" if self.within_node else self.shard
        further = [
            f", {name} {getattr(self, name)}" for name in _FOR_LONG_ROWS if getattr(self, name) != getattr(Plan, name)
        ]
        return f"shard {shard}, offload {self.offload}, recompute {self.recompute}{''.join(further)}".lower()
