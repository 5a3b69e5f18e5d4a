"""Steps and epochs. Where an epoch has a fixed number of steps, the step tells the epoch. Elsewhere the cursor does."""

from samestep.configs import Refusal
from samestep.configs.schema import Run
from samestep.data.sources.source import Cursor, Source


def total_steps(source: Source, run: Run) -> int:
    if steps := run.steps or source.steps_in(run.epochs):
        return steps
    cause = "its steps are measured in tokens" if source.tokens else "its rows are not known in advance"
    raise Refusal(f"The steps in an epoch of this data cannot be counted, since {cause}. Set run.steps.")


def epochs_done(source: Source, step: int, cursor: Cursor) -> float:
    return step / source.steps_per_epoch if source.steps_per_epoch else source.epochs_at(cursor)


def ends_epoch(source: Source, step: int, cursor: Cursor) -> bool:
    is_exact = bool(source.steps_per_epoch) or source.ends_step_with_epoch
    return is_exact and epochs_done(source, step, cursor).is_integer()
