"""What is checked and shown before any device is taken."""

import logging
from collections.abc import Sequence

from samestep.configs.layout import Layout
from samestep.configs.schema import Config, Split
from samestep.trainer.checkpoint.resume import task_of_run
from samestep.trainer.job import Job, prepare_job
from samestep.trainer.logs.data_report import show_data
from samestep.trainer.logs.terminal import printing
from samestep.trainer.task import Task

log = logging.getLogger(__name__)

ALL_SPLITS: tuple[Split, ...] = ("train", "eval", "test")


def download(config: Config) -> None:
    """Fetch what a job needs from the hub, so that its nodes need no internet."""
    with printing(True):
        task_of_run(config)._download(ALL_SPLITS)


def preflight(task: Task, layout: Layout, splits: Sequence[Split] = ALL_SPLITS) -> Job:
    if task.config.device == "auto" and layout.device == "cpu":
        log.info("No GPU was found, so this runs on the CPU.")
    job = prepare_job(task, layout, splits)
    log.info("%s on %s", job.title, job.hardware)
    if layout.device == "cuda" and not layout.bf16:
        if task.config.precision == "auto":
            log.info("Not every GPU has bf16, so all ranks use fp16.")
        elif job.precision in ("bf16", "tf32"):
            log.warning("Not every GPU has %s in hardware, so it brings no speed. Try precision=auto.", job.precision)
    for caution in task._cautions(job.precision):
        log.warning(caution)
    show_data(job)
    return job
