"""What a step differentiates: a task's loss, in the form that the stepper takes."""

from samestep.trainer.step.coupled import Coupled
from samestep.trainer.step.loss import Loss
from samestep.trainer.step.outputs import weighted_sum
from samestep.trainer.tasks.model import is_hugging_face
from samestep.trainer.tasks.task import Task, overrides


def objective_of(task: Task) -> Loss:
    """Called with a model and a micro-batch, it always gives sums over rows."""
    if overrides(task, "step_loss"):
        return Coupled(
            forward=lambda model, batch, _: ({"loss": 0.0}, task.outputs(model, batch)),
            step_loss=task.step_loss,
            stand_in=lambda model, batch: weighted_sum(task.outputs(model, batch)),
        )
    if is_hugging_face(task) and task.balances_experts:
        from samestep.trainer.models.balancing import with_balancing  # it imports transformers

        return with_balancing(task.loss)
    return task.loss
