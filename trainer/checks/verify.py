"""`samestep check --verify`: the checks of step 1, on the CPU and with more rows."""

import logging

from samestep.configs.errors import Refusal
from samestep.trainer.checkpoint import resume, state
from samestep.trainer.checks.exactness import announce, choose_groups, examine
from samestep.trainer.export import try_export
from samestep.trainer.job import Job
from samestep.trainer.model import create_model
from samestep.trainer.parallel.replicated import Replicated
from samestep.trainer.world import ALONE

log = logging.getLogger(__name__)

_GROUPS = 6


def verify(job: Job) -> float | None:
    """The relative difference of two cuts' gradients. None for a model that takes each row alone."""
    try_export(job.task)
    model = create_model(job.task)
    if job.task._stored is not None and (found := resume.newest_whole(job.folder, ALONE)):
        state.load_model(model, found[0])
    verdict = examine(job, Replicated(model, ALONE), ALONE, choose_groups(job, _GROUPS), any_cut=True)
    if verdict.fault:
        raise Refusal(verdict.fault)
    if verdict.unchecked and not job.task._one_at_a_time:
        raise Refusal(f"Nothing could be verified: {verdict.unchecked}")
    announce(job, verdict)
    if verdict.difference is not None:
        log.info("Verified: two cuts of real examples give the same gradient, within %.1e.", verdict.difference)
    return verdict.difference
