"""`samestep check`: the preflight and the memory plan, for a layout that need not be this machine's."""

import dataclasses
import logging
from typing import Any

from samestep.configs.layout import Layout
from samestep.configs.schema import Config
from samestep.launch.preflight import preflight
from samestep.trainer import devices
from samestep.trainer.checkpoint.resume import task_of_run
from samestep.trainer.checks.verify import verify
from samestep.trainer.logs.data_report import data_facts
from samestep.trainer.logs.tables import geometry_facts, geometry_rows, memory_table, shortfall
from samestep.trainer.logs.terminal import printing, table
from samestep.trainer.memory.plan import Planner
from samestep.trainer.memory.usage import limit_of
from samestep.trainer.world import choose_device

log = logging.getLogger(__name__)


def check(
    config: Config, gpus: int, nodes: int, *, shown: bool = True, verified: bool = False, elsewhere: bool = False
) -> dict[str, Any]:
    """What `--json` prints. `problem` says why the job does not fit, if it does not.

    If the job will run `elsewhere`, this machine's free memory says nothing about it.
    """
    device = choose_device(config, 1) if config.device == "auto" else config.device
    cards = [devices.gpu(index) for index in range(min(gpus, devices.gpu_count()))]
    here = [] if elsewhere else cards if device == "cuda" else [devices.CPU]
    origin = "--nodes x --gpus" if nodes > 1 else "--gpus"
    layout = Layout(device, gpus * nodes, gpus, origin, bf16=all(map(devices.has_bf16, here)))
    with printing(shown):
        job = preflight(task_of_run(config), layout)
        planner = Planner(job)
        limits = (limit_of(config.memory, layout, device) for device in here)
        forecast = planner.forecast(min(limits, default=config.memory.limit_bytes))
        log.info("%s\n%s", table(geometry_rows(job, forecast.plan)), memory_table(job, forecast))
        facts: dict[str, Any] = {
            "fits": forecast.fits,
            "peak_bytes": forecast.estimate.peak,
            "limit_bytes": forecast.limit,
            "problem": None if forecast.fits else shortfall(planner, forecast),
            "close_call": not forecast.fits and not forecast.hopeless,
            "device": device,
            "ranks": layout.ranks,
            "precision": job.precision,
            "setting": dataclasses.asdict(forecast.plan.setting) | {"budget": forecast.plan.budget},
            "memory": dataclasses.asdict(forecast.estimate),
            "data": data_facts(job),
            "geometry": {split: geometry_facts(job, split, forecast.plan) for split in job.geometry},
        }
        if verified:
            facts["verified"] = verify(job)
        return facts
