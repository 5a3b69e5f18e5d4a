"""A run's plan: chosen or recalled at the start, and lowered when memory runs out all the same."""

import contextlib
import json
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NoReturn

from samestep.configs import Refusal, Restart
from samestep.configs.schema import MEMORY, settings_with
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.examples import Examples, Size
from samestep.data.sources.source import Source, Sources
from samestep.text_files import replace_file
from samestep.trainer.checkpoint.disk import writing
from samestep.trainer.checks.hardware import time_collectives
from samestep.trainer.checks.splitting import CannotSplit
from samestep.trainer.logs import tables
from samestep.trainer.logs.terminal import table
from samestep.trainer.memory import usage
from samestep.trainer.memory.advice import advice
from samestep.trainer.memory.estimate import base_plan
from samestep.trainer.memory.planner import Planner
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.out_of_memory import OutOfMemory, is_out_of_memory
from samestep.trainer.step.plan import Depth, Plan
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task
from samestep.wording import show_bytes

log = logging.getLogger(__name__)

_GROWTH = 1.2  # of the longest row, from which on its memory is estimated again
_SHRUNK = 0.98  # of the memory that a remembered plan had. Below that, it is estimated again
_BUDGETS = ("budget", "eval_budget", "gather_to_generate")


class PlanManager:
    """All ranks create it together. It gives the `first` plan, and the stepper owns that from then on.

    A run remembers its plan for as long as its layout stays. `stored` is the `record` that a checkpoint holds.
    """

    def __init__(self, task: Task, sources: Sources, mesh: Mesh, stored: dict[str, Any] | None) -> None:
        config = task.config
        self.task, self.sources, self.mesh, self.planner = task, sources, mesh, Planner(task, sources, mesh)
        self._file = config.run.folder / "logs" / f"plan-{next(iter(sources.values())).split}.json"
        try:
            has_norms = mesh.on_gpu and mesh.broadcast(mesh.leads and self.planner.anatomy.norms_in_training)
            time_collectives(mesh, has_norms)
        except RuntimeError as error:
            fault = f"Rank {mesh.rank} ran out of memory before it had loaded anything. See what else is using its GPU."
            raise Refusal(fault) if is_out_of_memory(error) else error from None
        self.limit = min(mesh.gather(usage.limit_of(config.memory, mesh, mesh.device)))
        self._host_room = min(mesh.gather(usage.host_room()))
        usage.enforce(config.memory, mesh.device)
        self._longest = 0  # tokens
        self.is_roomy = False  # a new plan's estimate is traced, and at most half of the limit
        self._memory_rows: list[list[str]] | None = None  # if the plan is a new one
        first = (self._recall(stored) or self._choose()) if mesh.leads else Plan()
        self.first, self.planner.may_split, self.is_roomy = mesh.broadcast(
            (first, self.planner.may_split, self.is_roomy)
        )
        if mesh.leads:
            log.info(table(tables.geometry_rows(config, sources, mesh, self.first)))

    def _choose(self) -> Plan:
        planner, limit = self.planner, self.limit
        estimate = planner.estimate(plan := planner.plan(limit, self._host_room))
        if estimate.is_hopeless(limit):
            raise Refusal(f"{tables.memory_table(planner, plan, limit)}\n{tables.shortfall(planner, plan, limit)}")
        if fault := tables.host_shortfall(estimate, plan, self._host_room):
            raise Refusal(f"{tables.memory_table(planner, plan, limit)}\n{fault}")
        amounts = show_bytes(estimate.peak), show_bytes(limit)
        log.info("Memory: about %s per rank of %s, with %s", *amounts, tables.describe(plan, planner))
        self.is_roomy = not estimate.rough and estimate.fits(limit // 2)
        if not estimate.fits(limit):
            log.warning("That is over the limit, but the estimate may be too high, so the run tries it.")
        self._memory_rows = tables.memory_rows(estimate, limit)
        return plan

    def _recall(self, stored: dict[str, Any] | None) -> Plan | None:
        """Reusing the plan makes a resume cut its steps alike."""
        records = [stored] if stored else []
        with contextlib.suppress(OSError, ValueError):
            records.insert(0, json.loads(self._file.read_text()))
        # A checkpoint settles the model, whose key changes with the release and with where the config is read from.
        settled = {"model": self.task.model_key()} if stored else {}
        for record in (record for record in records if record["layout"] | settled == self.layout()):
            self.planner.may_split = record.get("may_split", True)
            budgets = {name: record[name] for name in _BUDGETS}
            budgets["depth"] = Depth(record.get("depth", Depth.GRADIENTS))
            plan = replace(self.planner.base_plan, **record["setting"], **budgets)
            if self.limit < _SHRUNK * record["limit"] and not self.planner.estimate(plan).fits(self.limit):
                continue  # as when another job has taken a part of the card
            log.info("Memory: as before, with %s", tables.describe(plan, self.planner))
            return plan
        return None

    def record(self, plan: Plan) -> dict[str, Any]:
        budgets = {name: getattr(plan, name) for name in _BUDGETS} | {"may_split": self.planner.may_split}
        return {"layout": self.layout(), "setting": plan.placement, "limit": self.limit} | budgets

    def describe(self, plan: Plan) -> dict[str, Any]:
        """What starts.jsonl records of a plan."""
        config = self.task.config
        return {
            "job": tables.title(config),
            "hardware": tables.hardware(self.mesh, plan.precision),
            "plan": tables.describe(plan, self.planner),
            "geometry": tables.geometry_rows(config, self.sources, self.mesh, plan),
            "memory": self._memory_rows,
        }

    def outgrown(self, plan: Plan, examples: Examples) -> OutOfMemory | None:
        """The error for a step of a stream whose rows are too long for the plan, if it is one. All ranks call it."""
        if not (source := self.sources["train"]).is_sampled:
            return None
        if (longest := examples.longest(1)).padded <= _GROWTH * max(self._longest, source.worst.longest(1).padded):
            return None
        rows, size = source.load_all(longest), Size(*longest.sizes.max(axis=0).tolist())
        alone = DatasetSource(rows, "train", len(rows), size=lambda _: size, is_coupled=source.is_coupled)
        planner, self._longest = self.planner.for_sources({"train": alone}), longest.padded
        if not self.mesh.broadcast(self.mesh.leads and planner.estimate(plan).is_hopeless(self.limit)):
            return None
        self.planner = planner
        cause = f"The row {source.names(longest.rows)} is longer than those that were planned for."
        return OutOfMemory(cause, finer=None, in_place=False)

    def lowered(self, plan: Plan, source: Source) -> None:
        """The ranks have agreed on a lower budget, and go on."""
        budget = plan.budget_for(source)
        log.info("Out of memory: %s micro-batches now hold at most %d %s.", source.split, budget, source.unit)
        if self.mesh.leads:
            self._remember(plan)

    def past_checks(self, plan: Plan) -> None:
        """The run has got past its checks, so a later start tries them in full again."""
        if self.mesh.leads and plan.depth < Depth.GRADIENTS:
            self._remember(replace(plan, depth=Depth.GRADIENTS))

    @contextlib.contextmanager
    def recovering(self, stepper: Stepper | None = None) -> Iterator[None]:
        """Where a finer cut in place cannot help, leave a better plan for the next start."""
        try:
            yield
        except OutOfMemory as error:
            plan = stepper.plan if stepper else self.first
            if error.finer and error.finer.depth < plan.depth:
                self._restart(error.finer, error.cause, "checks that take less")
            if plan.gather_to_generate:
                self._restart(replace(plan, gather_to_generate=False), error.cause, "less held while generating")
            if error.finer:
                self._restart(error.finer, error.cause, "smaller micro-batches")
            self._step_down(plan, error.cause)
        except CannotSplit as refusal:
            self.planner.may_split = False
            estimate = self.planner.estimate(plan := self.planner.plan(self.limit, self._host_room))
            if estimate.is_hopeless(self.limit) or estimate.host_tensors > self._host_room:
                raise
            self._restart(plan, f"This model cannot be split, since {refusal.cause}.", str(plan))
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            cause = f"Rank {self.mesh.rank} ran out of memory outside a pass."
            self._step_down(stepper.plan if stepper else self.first, cause)

    def _step_down(self, failed: Plan, cause: str) -> NoReturn:
        planner, now = self.planner, self.planner.least(failed)
        for plan in (replace(failed, **each.placement, depth=Depth.GRADIENTS) for each in planner.candidates()):
            smallest = planner.smallest(plan)
            if (estimate := planner.estimate(smallest)).peak < now and estimate.host_tensors <= self._host_room:
                if plan.context_parallel != failed.context_parallel:  # the budget says which rows are split
                    plan = replace(smallest, eval_budget=smallest.eval_budget or smallest.budget)
                self._restart(plan, cause, str(plan))
        fault = "Not even one example at a time fits"
        if failed.limits(next(iter(self.sources.values())), self.mesh).groups > 1 and not failed.traits.is_cut_free:
            fault = "That pass cannot be cut, and does not fit"
        room = min(self.limit, now * 9 // 10)
        ways = advice(planner, room, failed.traits)
        raise Refusal(f"{cause} {fault} in {show_bytes(self.limit)}, with {failed}.\n{ways}") from None

    def _restart(self, plan: Plan, cause: str, change: str) -> NoReturn:
        self._remember(plan)
        log.debug("Out of memory, and starting again. %s", cause)  # the Restart is shown only on the terminal
        raise Restart(f"{cause} The next start goes on from the last checkpoint, with {change}.") from None

    def _remember(self, plan: Plan) -> None:
        with writing(self._file):
            replace_file(self._file, json.dumps(self.record(plan) | {"depth": plan.depth}).encode())

    def layout(self) -> dict[str, Any]:
        """All that a plan depends on. Without a checkpoint, the model and the rows may have changed too."""
        mesh, plan = self.mesh, base_plan(self.task, self.mesh)
        hardware = [devices.name(replace(mesh, local_rank=0).device), mesh.ranks, mesh.per_node]
        longest = [int(source.worst.lengths.max()) for source in self.sources.values()][:2]
        work = {"model": self.task.model_key(), "longest": longest, "dtypes": [plan.precision, plan.frozen_dtype]}
        return {"hardware": hardware} | work | settings_with(MEMORY, self.task.config)
