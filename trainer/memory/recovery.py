"""The plan that a run has come to, and what to do when memory runs out all the same."""

import dataclasses
import json
import logging
import os
from dataclasses import replace
from typing import Any, NoReturn

import torch

from samestep.configs.errors import Refusal, Restart
from samestep.configs.schema import Split
from samestep.configs.units import show_bytes
from samestep.data.loader import Micro
from samestep.trainer import devices
from samestep.trainer.disk import writing
from samestep.trainer.job import Job
from samestep.trainer.memory.plan import Forecast, Plan, Planner
from samestep.trainer.memory.setting import Setting

log = logging.getLogger(__name__)

_SIGNS = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: BaseException) -> bool:
    typed = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return typed or (isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS))


class Allowance:
    """The plan in force. Its budgets only fall, and a run remembers them for as long as its layout stays."""

    def __init__(self, job: Job, plan: Plan, rank: int, limit: int, forecast: Forecast | None) -> None:
        self.job, self.plan, self.rank, self.limit = job, plan, rank, limit
        self.forecast = forecast  # on rank 0, if the plan is a new one

    def budget(self, split: Split) -> int:
        return self.plan.budget if split == "train" else self.plan.eval_budget

    def lower(self, split: Split, budget: int) -> None:
        """All ranks call this together, since they must cut each batch alike."""
        if budget < self.budget(split):
            self.plan = self._with_budget(split, budget)
            log.info("Out of memory: %s micro-batches now hold at most %d %s.", split, budget, self.job.task._unit)
            if self.rank == 0:
                self._remember(self.plan)

    def after_failure(self, split: Split, micro: Micro, can_retry: bool) -> int:
        """A lower budget with which this rank can try `micro` again in place. If there is none, a restart."""
        examples = self.job.examples[split]
        cause = f"Rank {self.rank} ran out of memory on {split} rows {examples.name(micro.rows)}."
        if len(micro.rows) <= examples.group:
            self.step_down(cause)
        if not can_retry:
            self._restart(self._with_budget(split, micro.tokens // 2), cause, "with smaller micro-batches")
        return micro.tokens // 2

    def step_down(self, cause: str) -> NoReturn:
        """No finer cut is left, so restart with the next setting that needs less."""
        planner = Planner(self.job)
        now = planner.least(self.plan.setting)
        for setting in (setting for setting in planner.settings if planner.least(setting) < now):
            self._restart(replace(self.plan, setting=setting), cause, f"with {setting}")
        advice = planner.advice(min(self.limit, now * 9 // 10))
        within = f"{show_bytes(self.limit)}, with {self.plan.setting}"
        raise Refusal(f"{cause} Not even one example at a time fits in {within}.\n{advice}")

    def record(self, plan: Plan | None = None) -> dict[str, Any]:
        return {"layout": _layout(self.job)} | dataclasses.asdict(plan or self.plan)

    def _with_budget(self, split: Split, budget: int) -> Plan:
        return replace(self.plan, budget=budget) if split == "train" else replace(self.plan, eval_budget=budget)

    def _restart(self, plan: Plan, cause: str, change: str) -> NoReturn:
        self._remember(plan)
        raise Restart(f"{cause} The run goes on from its last checkpoint, {change}.")

    def _remember(self, plan: Plan) -> None:
        path = _file(self.job)
        draft = path.with_name(f".{self.rank}-{os.getpid()}.partial")  # several ranks may fail at once
        with writing(path):
            draft.write_text(json.dumps(self.record(plan)))
            draft.replace(path)


def recall(job: Job, checkpointed: dict[str, Any] | None) -> Plan | None:
    """The plan that this run last had on this layout. Reusing it makes a resume cut its steps alike."""
    try:
        lowered = json.loads(_file(job).read_text())
    except (OSError, ValueError):
        lowered = None
    for record in filter(None, [lowered, checkpointed]):
        # A checkpoint settles the model, whose key changes with the release and with where the config is read from.
        if record["layout"] | ({"model": job.task._model_key()} if checkpointed else {}) == _layout(job):
            return Plan(Setting(**record["setting"]), record["budget"], record["eval_budget"])
    return None


def _file(job: Job) -> Any:
    return job.folder / "logs" / f"plan-{next(iter(job.examples))}.json"


def _layout(job: Job) -> dict[str, Any]:
    """All that a plan depends on and that a resume may change."""
    layout, config = job.layout, job.config
    card = devices.name(devices.gpu(0) if layout.device == "cuda" else devices.CPU)
    batch = {"micro": config.batch.micro, "eval_size": config.batch.eval_size, "beams": config.eval.beams}
    place = {"device": card, "ranks": layout.ranks, "per_node": layout.per_node, "precision": job.precision}
    # Without a checkpoint, anything else may have changed too.
    work = {"model": job.task._model_key(), "longest": [int(e.lengths.max()) for e in job.examples.values()][:2]}
    return place | batch | work | {"size": config.batch.size} | dataclasses.asdict(config.memory)
