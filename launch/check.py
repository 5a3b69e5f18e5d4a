"""`samestep check`: the preflight and the memory plan, for a layout that need not be this machine's."""

import dataclasses
import logging
from typing import Any

import torch

from samestep.configs import Config, Refusal
from samestep.data.sources.source import Source
from samestep.launch import slurm
from samestep.trainer.checkpoint import weights
from samestep.trainer.checkpoint.resume import newest_whole, task_of_run
from samestep.trainer.checks.best_metric import best_is_a_named_sum, try_evaluating
from samestep.trainer.checks.remedies import check_one_pass
from samestep.trainer.checks.schedule import Checks
from samestep.trainer.export.model import try_export
from samestep.trainer.logs.data_report import as_text, data_facts, preview
from samestep.trainer.logs.tables import geometry_facts, geometry_rows, host_shortfall, memory_table, shortfall
from samestep.trainer.logs.terminal import printing, table
from samestep.trainer.memory.estimate import PROCESS
from samestep.trainer.memory.planner import Planner
from samestep.trainer.memory.usage import heap_bytes, host_room, limit_of
from samestep.trainer.run.sources import ALL_SPLITS, preflight
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.parallel.replicated import Replicated
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.rendezvous import choose_device
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import create_model

log = logging.getLogger(__name__)

_VERIFIED_GROUPS = 6


def check(
    config: Config,
    gpus: int,
    nodes: int,
    *,
    shown: bool = True,
    verified: bool = False,
    elsewhere: bool = False,
    rows: int = 1,
    elastic: bool = False,
) -> dict[str, Any]:
    """What `--json` prints. `problem` says why the job does not fit, if it does not.

    If the job will run `elsewhere`, this machine's free memory says nothing about it.
    """
    device = choose_device("auto", 1) if config.device == "auto" else config.device
    cards = [devices.gpu(index) for index in range(min(gpus, devices.gpu_count()))]
    here = [] if elsewhere else cards if device == "cuda" else [devices.CPU]
    origin = "--nodes x --gpus" if nodes > 1 else "--gpus"
    has_bf16 = all(map(devices.has_bf16, here))
    mesh = Mesh(gpus * nodes, gpus, origin=origin, is_elastic=elastic, device_type=device, bf16=has_bf16)
    with printing(shown):
        task, before = task_of_run(config), heap_bytes()
        sources = preflight(task, mesh)
        data_bytes = max(heap_bytes() - before, 0)  # a user's dataset may be held in memory, by every rank
        if shown_rows := preview(task, sources["train"], rows):
            log.info("%s", as_text(shown_rows))
        if best_is_a_named_sum(task):
            batch = task.collate(sources["eval"].load_all(sources["eval"].known.take([0])))
            with torch.no_grad():
                try_evaluating(task, create_model(task).eval(), batch)
        planner = Planner(task, sources, mesh)
        # A stated limit may be that of another card than this machine's.
        limit = config.memory.limit_bytes or min((limit_of(config.memory, mesh, each) for each in here), default=None)
        room = slurm.stated_memory(config) if elsewhere else host_room() if here else None
        estimate = planner.estimate(plan := planner.plan(limit, room))
        check_one_pass(plan, sources["train"], mesh.data_axis.size)
        log.info("%s\n%s", table(geometry_rows(config, sources, mesh, plan)), memory_table(planner, plan, limit))
        facts: dict[str, Any] = {
            "fits": estimate.fits(limit),
            "peak_bytes": estimate.peak,
            "limit_bytes": limit,
            "host_bytes": (estimate.host or gpus * (estimate.peak + PROCESS)) + gpus * data_bytes,
            "problem": None,
            "close_call": False,
            "device": device,
            "ranks": mesh.ranks,
            "precision": plan.precision,
            "setting": plan.placement | {"budget": plan.budget},
            "memory": dataclasses.asdict(estimate),
            "data": data_facts(config.data, sources),
            "preview": shown_rows,
            "geometry": {split: geometry_facts(config, source, mesh, plan) for split, source in sources.items()},
        }
        if limit is not None and not estimate.fits(limit):
            facts |= {"problem": shortfall(planner, plan, limit), "close_call": not estimate.is_hopeless(limit)}
        if fault := host_shortfall(estimate, plan, room):
            facts |= {"fits": False, "problem": fault, "close_call": False}
        if verified:
            facts["verified"] = _verify(planner, sources["train"], plan.budget)
        return facts


def download(config: Config) -> None:
    """Fetch what a job needs from the hub, so that its nodes need no internet."""
    with printing(True):
        task_of_run(config).fetch_files(ALL_SPLITS)


def _verify(planner: Planner, source: Source, budget: int) -> float | None:
    """The checks of step 1, on the CPU. The relative difference of two cuts' gradients, if there are two."""
    try_export(task := planner.task, planner)
    model, mesh, plan = create_model(task), Mesh(), Plan(budget=budget)
    if task.restored_from and (found := newest_whole(task.config.run.folder, mesh)):
        weights.load_model(model, found[0])
    checks = Checks(task, Stepper(Replicated(model, mesh, plan), mesh, plan))
    checks.first(source, _VERIFIED_GROUPS)
    checks.warn_of_unreached()
    result = checks.result
    if result.unchecked and not (task.one_at_a_time or task.config.batch.together):
        raise Refusal(f"Nothing could be verified: {result.unchecked}")
    if result.difference is not None:
        log.info("Verified: two cuts of real examples give the same gradient, within %.1e.", result.difference)
    return result.difference
