"""A short rehearsal in one process, where breakpoint() works."""

import logging
import tempfile
from dataclasses import replace

import torch

from samestep.configs.errors import Failure
from samestep.configs.layout import Place
from samestep.configs.schema import Config
from samestep.launch.check import check
from samestep.trainer import loop
from samestep.trainer.build import build_run
from samestep.trainer.checkpoint import state
from samestep.trainer.folder import claim
from samestep.trainer.job import create_task, prepare_job
from samestep.trainer.logs.terminal import printing
from samestep.trainer.optim import local
from samestep.trainer.run import Run
from samestep.trainer.signals import StopRequest
from samestep.trainer.world import join

log = logging.getLogger(__name__)

_STEPS = 3
_EVAL_BATCHES = 2


def debug(config: Config, gpus: int) -> None:
    check(config, gpus, nodes=1)
    with tempfile.TemporaryDirectory(prefix="samestep-debug-") as scratch, printing(True):
        log.info("Debug: %d steps and a short evaluation in one process, in a scratch folder.", _STEPS)
        config = _rehearsal(config, scratch)
        with join(config, Place()) as world:
            job = prepare_job(create_task(config), world.layout, ["train", "eval"])
            # A loss scale overflows on purpose.
            anomalies = torch.autograd.set_detect_anomaly(True, check_nan=job.precision != "fp16")
            with claim(job.folder, world), anomalies:
                with build_run(job, world, StopRequest(), bar=False) as run:
                    for _ in loop.train(run):
                        pass
                    saved = _sums(run)
                del run
                with build_run(job, world, StopRequest(), bar=False) as run:
                    if _sums(run) != saved:
                        raise Failure("The checkpoint did not load as it was saved.")
        if job.task._warnings:
            log.warning("Debug ran to its end, but see the warnings above.")
            return
        log.info("Debug passed: training, evaluation, save, export and reload. The scratch folder is removed.")


def _rehearsal(config: Config, scratch: str) -> Config:
    rows = min(_EVAL_BATCHES * (config.batch.eval_size or config.batch.size), config.data.max_rows.eval or 2**62)
    return replace(
        config,
        data=replace(config.data, workers=0, max_rows=replace(config.data.max_rows, eval=rows)),
        run=replace(config.run, dir=scratch, steps=_STEPS),
        log=replace(config.log, every=1),
        eval=replace(config.eval, every=_STEPS),
        memory=replace(config.memory, shard="auto"),
        wandb=replace(config.wandb, mode="disabled"),
    )


def _sums(run: Run) -> dict[str, float]:
    tensors = state.changing(run.engine.strategy.model) | state.of_optimizer(run.optimizer)
    return {name: local(tensor).sum().item() for name, tensor in tensors.items()}
