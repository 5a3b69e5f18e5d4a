"""Trying the promise on a task: real examples, cut in two ways, must give one gradient."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from samestep.configs.errors import Refusal
from samestep.data.batches import map_tensors
from samestep.data.sampler import StepSampler
from samestep.data.seeds import Stream, reseed
from samestep.trainer.job import Job
from samestep.trainer.model import create_model

Group = list[Any]

_GROUPS = 6
_TOLERANCE = 1e-4  # fp32 noise in a deep pretrained model stays below this


def verify(job: Job) -> float:
    """The relative difference of the two gradients, or a Refusal that names why they differ."""
    examples, trial = job.examples["train"], _Trial(job)
    _, chosen = StepSampler(len(examples.shapes), _GROUPS, job.config.seed, job.config.data.shuffle).batch(0)
    groups = [[examples.dataset[row] for row in examples.rows(chosen[[at]]).tolist()] for at in range(len(chosen))]
    if len(groups) < 2 or job.task._one_at_a_time:
        return 0.0
    try:
        difference = trial.difference(groups)
    except RuntimeError as error:
        raise Refusal(
            f"The task fails on a micro-batch of {examples.group} or of {examples.group * len(groups)} rows: {error}\n"
            "If the model folds several rows into one, set batch.group (or the task's `group`) to their number."
        ) from None
    if difference <= _TOLERANCE:
        return difference
    raise Refusal(f"The gradient changes by {difference:.1e} (relative) with the cut. {_cause(trial, groups)}")


class _Trial:
    """The model in fp32 on the CPU, without dropout. Batch norm behaves as it does in training."""

    def __init__(self, job: Job) -> None:
        self.task, self.model = job.task, create_model(job.task).eval()
        self.norms = {
            n: m.train() for n, m in self.model.named_modules() if isinstance(m, nn.modules.batchnorm._BatchNorm)
        }
        self.passes = 0

    def loss(self, groups: list[Group]) -> Tensor:
        self.passes += 1
        reseed(0, Stream.PASS, self.passes)
        return self.task.loss(self.model, self.task.collate([row for group in groups for row in group]))

    def value(self, *groups: Group) -> float:
        with torch.no_grad():
            return float(self.loss(list(groups)))

    def gradient(self, cut: list[list[Group]]) -> list[Tensor]:
        self.model.zero_grad()
        for micro in cut:
            self.loss(micro).backward()
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in self.model.parameters() if p.requires_grad]

    def difference(self, groups: list[Group]) -> float:
        """Between all groups in one micro-batch and each by itself."""
        try:
            together, apart = self.gradient([groups]), self.gradient([[group] for group in groups])
        except ValueError:
            if any(norm.training for norm in self.norms.values()):
                return math.inf  # batch norm rejects a single row
            raise
        norm = torch.nn.utils.get_total_norm
        return float(norm([a - b for a, b in zip(together, apart, strict=True)]) / norm(apart).clamp(min=1e-30))

    def elements(self, group: Group) -> int:
        sizes: list[int] = []
        map_tensors(lambda tensor: sizes.append(tensor.numel()), self.task.collate(group))
        return sum(sizes)


def _cause(trial: _Trial, groups: list[Group]) -> str:
    def same(a: float, b: float) -> bool:
        return math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-7)

    for norm in trial.norms.values():
        norm.eval()
    if trial.norms and trial.difference(groups) <= _TOLERANCE:
        return f"The cause is batch norm ({next(iter(trial.norms))}), which mixes rows. Use layer norm or group norm."
    first, *rest = sorted(groups, key=trial.elements, reverse=True)
    alone = trial.value(first)
    if not same(alone, trial.value(first)):
        return "The loss is random even in eval mode. Draw random numbers in the data set, where they follow the row."
    if alone and same(alone, trial.value(first, first)):
        return (
            "The loss is a mean where a sum is due: an example twice gives the same loss as once. Use reduction='sum'."
        )
    # Padding to one width leaves the rows independent, so their losses still add up.
    added = sum(trial.value(first, group) - alone for group in rest)
    if trial.elements(first) > trial.elements(rest[-1]) and same(trial.value(first, *rest), alone + added):
        return (
            "Padding leaks: a row's loss changes when it is padded. Mask the padding, or set batch.micro to one group."
        )
    return (
        "The model or the loss mixes examples, as a fold across rows or in-batch negatives do. "
        "If consecutive rows belong together, set batch.group (or the task's `group`) to their number."
    )
