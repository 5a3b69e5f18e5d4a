"""A short trial run in one process, where breakpoint() works."""

import logging
import os
import socket
import sys
import tempfile
from dataclasses import replace

import torch

from samestep.configs import Config, Failure, yaml_text
from samestep.configs.load import dump, load
from samestep.data.sources.source import Sources
from samestep.launch.check import check
from samestep.launch.script import Script
from samestep.trainer.checkpoint import state, weights
from samestep.trainer.logs.terminal import collecting_warnings, printing, say
from samestep.trainer.memory.estimate import base_plan
from samestep.trainer.run import config_loop
from samestep.trainer.run.setup import at_work
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import open_sources
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.parallel import local
from samestep.trainer.step.rendezvous import join
from samestep.trainer.tasks import Task, create_task

log = logging.getLogger(__name__)

_STEPS = 3
_EVAL_BATCHES = 2


def debug(config: Config, gpus: int) -> None:
    check(config, gpus, nodes=1)
    with tempfile.TemporaryDirectory(prefix="samestep-debug-") as scratch, printing(True):
        log.info("Debug: %d steps and a short evaluation in one process, in a scratch folder.", _STEPS)
        rows = min(_EVAL_BATCHES * config.batch.size_of("eval"), config.data.max_rows.eval or 2**62)
        overrides = [*_short_run(scratch), f"data.max_rows.eval={rows}", f"eval.every={_STEPS}"]
        config = load(yaml_text.parse(dump(config), "The config"), overrides)
        mesh, task = join(Mesh(), config.device), create_task(config)
        sources = open_sources(task, mesh, ["train", "eval"])
        # A loss scale overflows on purpose.
        anomalies = torch.autograd.set_detect_anomaly(True, base_plan(task, mesh).precision != "fp16")
        with at_work(config, mesh, StopRequest()), anomalies, collecting_warnings([]) as warnings:
            if _final_sums(task, sources, mesh) != _final_sums(task, sources, mesh):  # the second run only resumes
                raise Failure("The checkpoint did not load as it was saved.")
        if warnings:
            log.warning("Debug ran to its end, but see the warnings above.")
            return
        log.info("Debug passed: training, evaluation, save, export and reload. The scratch folder is removed.")


def debug_script(script: Script) -> None:
    """A script without a Loop runs to its own end."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(probe.getsockname()[1]))
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    with tempfile.TemporaryDirectory(prefix="samestep-debug-") as scratch:
        say(f"Debug: {script.path} in one process. A Loop takes {_STEPS} steps, in a scratch folder.", sys.stdout)
        with torch.autograd.set_detect_anomaly(True, check_nan=False):
            replace(script, overrides=[*script.overrides, *_short_run(scratch)]).run()


def _short_run(scratch: str) -> list[str]:
    """The overrides that make a run a short one in a scratch folder."""
    fixed = ["data.workers=0", "log.every=1", "memory.shard=auto", "wandb.mode=disabled"]
    return [f"run.dir={scratch}", f"run.steps={_STEPS}", *fixed]


def _final_sums(task: Task, sources: Sources, mesh: Mesh) -> dict[str, float]:
    with config_loop.training(task, sources, mesh, StopRequest()) as (trainer, optimizer):
        if not trainer.start.checkpoint:
            for _ in config_loop.train(trainer, optimizer):
                pass
        tensors = weights.changing(trainer.model)
        state.flatten(trainer.state["optimizer"].state_dict(), "optimizer", tensors)
        return {name: local(tensor).sum().item() for name, tensor in tensors.items()}
