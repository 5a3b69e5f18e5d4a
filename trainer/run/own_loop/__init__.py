"""A loop of the user's own, on the same Trainer and Stepper as a task's."""
