"""Choosing the fastest plan, with the largest micro-batches, that fits."""

import itertools
import math
from dataclasses import replace
from typing import Any

from samestep.configs import Refusal
from samestep.data.sources.source import Source, Sources
from samestep.trainer.memory.estimate import Estimator
from samestep.trainer.step.plan import Plan

# Padded tokens in a micro-batch. Below the first a device starts to idle. Past the second a pass gets
# no faster, and only takes more memory.
_BUSY = {"cuda": 2048, "cpu": 512}
_AMPLE = {"cuda": 65_536, "cpu": 3072}
_ACROSS_NODES = 4  # times as many, where each pass sends the weights between nodes
_BUSY_ROWS = 8  # for a task that gives no lengths


class Planner(Estimator):
    def plan(self, limit: int | None) -> Plan:
        """The best plan within `limit` or, if there is none, the one that needs least."""
        for offload in (False, True):
            cramped = []
            for plan in (self._filled(plan, limit) for plan in self.candidates() if plan.offload == offload):
                if self.estimate(plan).fits(limit):
                    if self._keeps_busy(plan):
                        return self._gathering(plan, limit)
                    cramped.append(plan)
            if cramped:
                return self._gathering(max(cramped, key=lambda plan: plan.budget), limit)
        return self.smallest(min(self.candidates(), key=self.least))

    def _gathering(self, plan: Plan, limit: int | None) -> Plan:
        """Under `full`, each generated token would gather the whole model again, unless there is room to keep it."""
        if plan.shard != "full" or not plan.uses_fsdp(self.mesh) or not self.task.generation_bytes(1, 1, "test"):
            return plan
        gathering = replace(plan, gather_to_generate=True)
        return gathering if self.estimate(gathering).fits(limit) else plan

    def candidates(self) -> list[Plan]:
        """The placements that the config leaves open, fastest first."""
        config, mesh, has_blocks = self.task.config, self.mesh, self.anatomy.block > 0
        asked = config.memory

        def choices(value: Any, automatic: list[Any]) -> list[Any]:
            return automatic if value == "auto" else [value]

        if asked.recompute is True and not has_blocks:
            raise Refusal(
                "memory.recompute needs repeated blocks, such as those of an nn.ModuleList, and the model has none."
            )
        plans = []
        for offload, recompute, within_node, shard in itertools.product(
            choices(asked.offload, [False, True] if mesh.on_gpu else [False]),
            choices(asked.recompute, [False, True] if self.train and has_blocks else [False]),
            choices(asked.within_node, [True, False]),
            choices(asked.shard, ["none", "optimizer", "full"]),
        ):
            within_node = within_node and shard != "none" and mesh.ranks > mesh.per_node
            placement = {"shard": shard, "within_node": within_node, "offload": offload, "recompute": recompute}
            plans.append(replace(self.base_plan, **placement))

        plans.sort(key=lambda plan: (plan.offload, self._spans_nodes(plan)))  # recomputing costs less than either
        obstacle = None
        if self.train and config.optim.name == "adafactor":
            obstacle = "Adafactor averages over whole rows and columns, which no rank would hold; use optim.name=adamw"
        elif self.anatomy.quantised:
            obstacle = "its 4-bit weights are held whole on every GPU; leave those keys at auto"
        elif self.anatomy.scalars:
            obstacle = "it has a parameter with no dimensions, which FSDP cannot divide; give that the shape [1]"
        possible = [plan for plan in dict.fromkeys(plans) if not (obstacle and plan.uses_fsdp(mesh))]
        if not possible:
            raise Refusal(f"This model cannot be sharded or offloaded (memory.shard, memory.offload): {obstacle}.")
        return possible

    def _spans_nodes(self, plan: Plan) -> bool:
        return plan.shards(self.mesh) > self.mesh.per_node

    def for_sources(self, sources: Sources) -> "Planner":
        return Planner(self.task, sources, self.mesh, lambda: self._model)

    def least(self, plan: Plan) -> int:
        """The peak with one group at a time."""
        return self.estimate(self.smallest(plan)).peak

    def smallest(self, plan: Plan) -> Plan:
        return replace(plan, budget=_tokens(self.train, 1), eval_budget=_tokens(self.evaluated, 1))

    def _filled(self, plan: Plan, limit: int | None) -> Plan:
        """The plan with the largest budgets that fit."""
        smallest = plan = self.smallest(plan)
        sources = [source for source in (self.train, self.evaluated) if source and self.estimate(plan).fits(limit)]
        for source in sources:
            plan = plan.with_budget(source, _tokens(source, self._useful_groups(source, plan)))
        if not (self.estimate(plan).fits(limit)):
            for source in sources:
                groups = self._useful_groups(source, plan)
                while limit is not None and groups > 1:
                    peak = self.estimate(smallest.with_budget(source, _tokens(source, groups))).peak
                    if peak <= limit:
                        break
                    least = self.least(plan)  # memory grows about in line with the rows
                    groups = 1 + (groups - 1) * max(limit - least, 0) // max(peak - least, 1)
                plan = plan.with_budget(source, _tokens(source, groups))
        return plan

    def _useful_groups(self, source: Source, plan: Plan) -> int:
        """How many of the longest groups a micro-batch has any use for."""
        share = math.ceil(source.most_rows // source.group / self.mesh.data_axis.size)
        # Under a loss over the whole step, every micro-batch but one goes forward twice.
        ample = _AMPLE[self.mesh.device_type] * (2 if source.is_coupled else 1) // max(_tokens(source, 1), 1)
        return max(min(share, len(source.known.shapes), plan.limits(source, self.mesh).groups, ample), 1)

    def _keeps_busy(self, plan: Plan) -> bool:
        if self.train is None or not plan.traits.is_cut_free:
            return True
        enough = _BUSY[self.mesh.device_type] if self.train.known.lengths.max() > 1 else _BUSY_ROWS
        enough *= _ACROSS_NODES if self._spans_nodes(plan) else 1
        return plan.budget >= min(enough, _tokens(self.train, self._useful_groups(self.train, plan)))


def _tokens(source: Source | None, groups: int) -> int:
    """The padded tokens of a micro-batch of the longest groups."""
    return source.worst.longest(groups).padded if source else 0
