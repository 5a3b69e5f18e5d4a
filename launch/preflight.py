"""What is checked and shown before any device is taken."""

import logging
from collections.abc import Sequence

from samestep.configs.layout import Layout
from samestep.configs.schema import Split
from samestep.trainer.job import Job, prepare_job
from samestep.trainer.logs.data_report import show_data
from samestep.trainer.task import Task

log = logging.getLogger(__name__)

ALL_SPLITS: tuple[Split, ...] = ("train", "eval", "test")


def preflight(task: Task, layout: Layout, splits: Sequence[Split] = ALL_SPLITS) -> Job:
    if task.config.device == "auto" and layout.device == "cpu":
        log.info("No GPU was found, so this runs on the CPU.")
    job = prepare_job(task, layout, splits)
    log.info("%s on %s", job.title, job.hardware)
    for caution in task._cautions(job.precision):
        log.warning(caution)
    show_data(job)
    return job
