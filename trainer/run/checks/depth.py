"""What happens when a check runs out of memory."""

from collections.abc import Callable
from dataclasses import replace

from samestep.trainer.step.mesh import T
from samestep.trainer.step.out_of_memory import OutOfMemory, is_out_of_memory
from samestep.trainer.step.plan import Depth
from samestep.trainer.step.stepper import Stepper


def within_memory(stepper: Stepper, check: Callable[[], T]) -> T:
    """`check()`, at the greatest depth that fits. It may talk to other ranks only if they are in lockstep.

    Those cannot go on after one has failed, since it has left out collectives. They start again.
    """
    while True:
        try:
            return check()
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
        plan, cause = stepper.plan, f"Rank {stepper.mesh.rank} ran out of memory in the checks."
        shallower = replace(plan, depth=Depth(plan.depth - 1)) if plan.depth else None
        if not shallower or stepper.strategy.lockstep:
            raise OutOfMemory(cause, shallower, in_place=False)
        stepper.plan = shallower


def if_it_fits(stepper: Stepper, least: Depth, check: Callable[[], T]) -> T | None:
    """The same for a check that has no shallower form. None where memory allows less than the depth `least`."""
    plan = stepper.plan
    try:
        return within_memory(stepper, lambda: check() if stepper.plan.depth >= least else None)
    finally:
        stepper.plan = plan
