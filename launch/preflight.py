"""What is checked and shown before any device is taken."""

import logging
from collections import Counter
from collections.abc import Sequence

from samestep.configs.layout import Layout
from samestep.configs.schema import Split
from samestep.data.prepared import Prepared
from samestep.trainer.job import Job, prepare_job
from samestep.trainer.task import Task

log = logging.getLogger(__name__)

ALL_SPLITS: tuple[Split, ...] = ("train", "eval", "test")


def preflight(task: Task, layout: Layout, splits: Sequence[Split] = ALL_SPLITS) -> Job:
    if task.config.device == "auto" and layout.device == "cpu":
        log.info("No GPU was found, so this runs on the CPU.")
    job = prepare_job(task, layout, splits)
    ranks = f"{layout.ranks} {layout.device} rank{'s' * (layout.ranks > 1)}"
    log.info(
        "%s on %s, %s",
        " of ".join(filter(None, [job.config.task, job.config.model.name])),
        ranks,
        job.precision,
    )
    for caution in task._cautions(job.precision):
        log.warning(caution)
    for split, examples in job.examples.items():
        if isinstance(examples.dataset, Prepared):
            _note_tally(split, examples.dataset.tally.copy())
    return job


def _note_tally(split: Split, tally: Counter[str]) -> None:
    unknown, tokens = tally.pop("unknown", 0), tally.pop("tokens", 0)
    if unknown > tokens / 100:
        log.warning(
            "%.0f%% of data.%s becomes the unknown token. Does the model know this language?",
            100 * unknown / tokens,
            split,
        )
    for what, count in (+tally).items():
        log.info("data.%s: %d %s", split, count, what)
