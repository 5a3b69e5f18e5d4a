"""Telling apart the datasets that a script evaluates on, so that no two share a curve or the best score."""

from samestep.configs import Config, Refusal
from samestep.data.sources.fingerprint import Fingerprint, fingerprint, is_same
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint.progress import Progress


def name_of(source: Source, config: Config, progress: Progress, in_loop: bool) -> str | None:
    """For a set that was given no name. The first within the loop is the run's own, and needs none."""
    own, known = fingerprint(source, config), progress.eval_sets
    at = next((at for at, other in enumerate(known) if is_same(other, own)), len(known))
    if at and in_loop and config.eval.best and "/" not in config.eval.best:
        raise Refusal(
            f"loop.evaluate has been given two datasets, and eval.best is {config.eval.best!r}, which may be of "
            'either. Give the one that does not choose the best model a name, as in loop.evaluate(..., name="train").'
        )
    if at == len(known) and (in_loop or known):
        known.append(own)
    return f"set{at + 1}" if at else None


def same_as(before: Fingerprint | None, source: Source, config: Config, name: str) -> Fingerprint:
    """The fingerprint of the named set that chooses the best step, which has to stay what it was."""
    own = fingerprint(source, config)
    if before and not is_same(before, own):
        raise Refusal(f"loop.evaluate has been given two datasets as {name!r}, which eval.best names. Rename one.")
    return own
