"""Choosing the fastest plan, with the largest micro-batches, that fits."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from samestep.configs import Refusal
from samestep.data.packed_cut import usual_prefix
from samestep.data.sources.source import Source, Sources
from samestep.trainer.memory.estimate import Estimator
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.plan import Plan
from samestep.wording import counted

# Padded tokens in a micro-batch. Below the first a device starts to idle. Past the second a pass gets
# no faster, and only takes more memory.
_BUSY = {"cuda": 2048, "cpu": 512}
_AMPLE = {"cuda": 65_536, "cpu": 3072}
# A CPU is faster with passes that stay near its cache, unless each pass has work to repeat, such as a long prefix.
_CACHED, _LONG_PREFIX = 1024, 100
_ACROSS_NODES = 4  # times as many, where each pass sends the weights between nodes
_GENERATING = 8  # times as many, since a generated token's pass has only one of each row
_BUSY_ROWS = 8  # for a task that gives no lengths
LONG_ROW = 1024  # tokens. For shorter ones, tiles, the host and a split would save little


class Planner(Estimator):
    may_split = True  # unless the checks have found that it cannot be done

    def plan(self, limit: int | None, host_room: int | None = None) -> Plan:
        """The best plan within `limit` or, if there is none, the one that needs least.

        One that needs more than `host_room` is taken only if no other fits.
        """
        for _, plans in itertools.groupby(self.candidates(), self._cost):
            cramped = []
            for plan in (self._filled(plan, limit) for plan in plans):
                if (estimate := self.estimate(plan)).fits(limit) and estimate.host_tensors <= (host_room or math.inf):
                    if self._keeps_busy(plan):
                        return self._gathering(plan, limit)
                    cramped.append(plan)
            if cramped:
                return self._gathering(max(cramped, key=lambda plan: plan.budget), limit)
        return self.plan(limit) if host_room else self.smallest(min(self.candidates(), key=self.least))

    def _cost(self, plan: Plan) -> tuple[int, ...]:
        """A plan is taken only if none of a lower cost fits. Offload is last, since it slows every row."""
        width = plan.context_parallel
        return plan.offload, width > 1, bool(self.mesh.per_node % width), plan.offload_activations, plan.tiles, width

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

        if asked.recompute is True and not has_blocks:
            raise Refusal(
                "memory.recompute needs repeated blocks, such as those of an nn.ModuleList, and the model has none."
            )
        plans = []
        for offload, recompute, within_node, shard in itertools.product(
            _choices(asked.offload, [False, True] if mesh.on_gpu else [False]),
            _choices(asked.recompute, [False, True] if self.train and has_blocks else [False]),
            _choices(asked.within_node, [True, False]),
            _choices(asked.shard, ["none", "optimizer", "full"]),
        ):
            within_node = within_node and shard != "none" and mesh.ranks > mesh.per_node
            placement = {"shard": shard, "within_node": within_node, "offload": offload, "recompute": recompute}
            plans += [replace(self.base_plan, **placement, **more) for more in self._for_long_rows(recompute)]
        if not plans:
            raise Refusal("memory.offload_activations needs memory.recompute, and a model with repeated blocks.")

        plans.sort(key=lambda plan: (self._cost(plan), self._spans_nodes(plan)))  # recomputing costs less than that
        obstacle = None
        if self.train and config.optim.name == "adafactor":
            obstacle = "Adafactor averages over whole rows and columns, which no rank would hold; use optim.name=adamw"
        elif self.anatomy.scalars:
            obstacle = "it has a parameter with no dimensions, which FSDP cannot divide; give that the shape [1]"
        possible = [plan for plan in dict.fromkeys(plans) if not (obstacle and plan.uses_fsdp(mesh))]
        if not possible:
            raise Refusal(f"This model cannot be sharded or offloaded (memory.shard, memory.offload): {obstacle}.")
        return possible

    def _for_long_rows(self, recompute: bool) -> Iterator[dict[str, Any]]:
        """What may be added to a placement."""
        task, mesh, asked = self.task, self.mesh, self.task.config.memory
        is_long = max(_tokens(self.train, 1), _tokens(self.evaluated, 1)) >= LONG_ROW
        can_tile = task.has_plain_path and self.anatomy.has_tiled_layers
        if asked.tiles is True and not can_tile:
            raise Refusal(
                "memory.tiles is set, but this model has no layers that are known to work in tiles. Remove it."
            )
        tiles = _choices(
            asked.tiles, [False, True] if is_long and can_tile and (recompute or not self.train) else [False]
        )
        can_wait = mesh.on_gpu and bool(self.train)
        on_host = _choices(asked.offload_activations, [False, is_long and recompute]) if can_wait else [False]
        for tiled, waits, width in itertools.product(tiles, on_host, self._widths(is_long)):
            if not waits or (recompute and (tiled == tiles[-1])):
                yield {"tiles": tiled, "offload_activations": waits, "context_parallel": width}

    def _widths(self, is_long: bool) -> list[int]:
        """Over how many ranks a pass may be split."""
        task, ranks, asked = self.task, self.mesh.ranks, self.task.config.memory.context_parallel
        is_apart = task.one_at_a_time or task.config.batch.together
        can_split = task.splits_rows and self.may_pack and not is_apart
        if asked == "auto":
            return [
                width
                for width in range(1, ranks + 1 if can_split and is_long and self.may_split else 2)
                if not ranks % width
            ]
        if asked > 1 and not can_split:
            raise Refusal(
                "memory.context_parallel is for causal_lm and preference, with a model whose rows can be packed. "
                "Leave it at auto."
            )
        if ranks % asked and self.train:
            raise Refusal(f"memory.context_parallel is {asked}, which does not divide {counted(ranks, 'rank')}.")
        return [math.gcd(asked, ranks)]

    def _spans_nodes(self, plan: Plan) -> bool:
        return plan.shards(self.mesh) > self.mesh.per_node

    def for_sources(self, sources: Sources, mesh: Mesh | None = None) -> "Planner":
        other = Planner(self.task, sources, mesh or self.mesh, lambda: self._model)
        other.may_split = self.may_split
        return other

    def least(self, plan: Plan) -> int:
        """The peak with one group at a time."""
        return self.estimate(self.smallest(plan)).peak

    def smallest(self, plan: Plan) -> Plan:
        def least(source: Source | None) -> int:
            return -(-_tokens(source, 1) // (plan.context_parallel if source and plan.may_split(source) else 1))

        return replace(plan, budget=least(self.train), eval_budget=least(self.evaluated))

    def _filled(self, plan: Plan, limit: int | None) -> Plan:
        """The plan with the largest budgets that fit."""
        smallest = plan = self.smallest(plan)
        sources = list(filter(None, (self.train, self.evaluated)))
        for source in sources:
            plan = plan.with_budget(source, max(self._useful_tokens(source, smallest), smallest.budget_for(source)))
        if self.estimate(plan).fits(limit):  # the usual case, with one trace for each source
            return plan
        if not self.estimate(smallest).fits(limit):
            return smallest
        for source in sources:
            plan = plan.with_budget(source, self._most_tokens(source, smallest, plan.budget_for(source), limit))
        return plan

    def _most_tokens(self, source: Source, smallest: Plan, budget: int, limit: int | None) -> int:
        """Memory grows about in line with the tokens, so a few estimates find the budget. Each may take a trace."""
        fewest, least = smallest.budget_for(source), self.least(smallest)
        while limit and (peak := self.estimate(smallest.with_budget(source, budget)).peak) > limit:
            budget = fewest + (budget - fewest) * (limit - least) // (peak - least)
            if smallest.context_parallel == 1:  # whole rows
                budget = source.worst.longest(len(source.worst.terms), budget).padded
        return budget

    def _useful_tokens(self, source: Source, plan: Plan) -> int:
        """Those of as many of the longest groups as a micro-batch has any use for."""
        share = math.ceil(source.most_rows // source.group / self.mesh.data_axis.size)
        # Under a loss over the whole step, every micro-batch but one goes forward twice.
        times = 2 if source.is_coupled else _GENERATING if source.generates else 1
        tokens = _AMPLE[self.mesh.device_type] * times
        # Padded rows are cut finely as it is.
        if self.may_pack and not (self.mesh.on_gpu or times > 1 or plan.micro or plan.uses_fsdp(self.mesh)):
            cached = _CACHED * (1 + self.anatomy.is_encoder_decoder)  # a decoder's products are thin
            if usual_prefix(source.specimen) < _LONG_PREFIX:
                tokens = cached + _tokens(source, 1) // 2  # to round
        ample = tokens // max(_tokens(source, 1), 1)
        groups = min(share, len(source.known.shapes), plan.limits(source, self.mesh).groups, ample)
        return _tokens(source, max(groups, 1))

    def _keeps_busy(self, plan: Plan) -> bool:
        if self.train is None or not plan.traits.is_cut_free:
            return True
        enough = _BUSY[self.mesh.device_type] if self.train.known.lengths.max() > 1 else _BUSY_ROWS
        enough *= _ACROSS_NODES if self._spans_nodes(plan) else 1
        return plan.budget >= min(enough, self._useful_tokens(self.train, plan))


def _choices(value: Any, automatic: list[Any]) -> list[Any]:
    return automatic if value == "auto" else [value]


def _tokens(source: Source | None, groups: int) -> int:
    """The padded tokens of a micro-batch of the longest groups."""
    return source.worst.longest(groups).padded if source else 0
