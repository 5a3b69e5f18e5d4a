"""The plan for a run that is about to start, the same on every rank."""

import logging
from typing import Any

from samestep.configs.errors import Refusal
from samestep.configs.units import show_bytes
from samestep.trainer.job import Job
from samestep.trainer.logs.tables import choice, geometry_rows, memory_table, shortfall
from samestep.trainer.logs.terminal import table
from samestep.trainer.memory import usage
from samestep.trainer.memory.plan import Planner
from samestep.trainer.memory.recovery import Allowance, recall
from samestep.trainer.world import World

log = logging.getLogger(__name__)


def choose_plan(job: Job, world: World, checkpointed: dict[str, Any] | None = None) -> Allowance:
    limit = min(world.gather(usage.limit_of(job.config.memory, job.layout, world.device)))
    usage.enforce(job.config.memory, world.device)
    plan, forecast = None, None
    if world.leads and (plan := recall(job, checkpointed)):
        log.info("Memory: as before, %s", choice(job, plan))
    elif world.leads:
        planner = Planner(job)
        forecast = planner.forecast(limit)
        if forecast.hopeless:
            raise Refusal(f"{memory_table(job, forecast)}\n{shortfall(planner, forecast)}")
        room = f"about {show_bytes(forecast.estimate.peak)} per rank of {show_bytes(limit)}"
        log.info("Memory: %s, %s", room, choice(job, plan := forecast.plan))
    agreed: Any = world.leaders(plan)
    if world.leads:
        log.info(table(geometry_rows(job, agreed)))
    return Allowance(job, agreed, world.rank, limit, forecast)
