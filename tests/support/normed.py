"""A task with batch norm, and its steps in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import nn

import samestep
from samestep.trainer.tasks import create_model
from support.toy import toy

IMAGES = torch.randn(26, 2, 4, 4, generator=torch.Generator().manual_seed(0)) + 3  # the last step has two rows


class Normed(samestep.Task):
    images = IMAGES

    def dataset(self, split):
        return list(self.images) if split == "train" else None

    def model(self):
        return nn.Sequential(
            nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten()),
            nn.Sequential(nn.Linear(12, 5), nn.BatchNorm1d(5, eps=0.1, momentum=None, affine=False), nn.Tanh()),
            nn.Linear(5, 2),
        )

    def loss(self, model, batch):
        return F.cross_entropy(model(batch), (batch.flatten(1)[:, 0] > 3).long(), reduction="sum")


def config(*settings):
    optim = "optim={name: sgd, lr: 0.2, momentum: 0.9, clip: null, schedule: constant}"
    return toy(optim, "data.shuffle=false", "run.epochs=2", *settings)


def plain(kind, steps=None, together=None, count=None):
    """With `together`, each pass starts from the step's buffers, and they become the passes' mean by rows."""
    task = kind(config())
    model, rows = create_model(task), task.dataset("train")
    optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.9)
    for step in steps or (2 * [rows[:12], rows[12:24], rows[24:]])[:count]:
        optimizer.zero_grad()
        start, ends = [buffer.clone() for buffer in model.buffers()], []
        for part in (step[at : at + (together or 99)] for at in range(0, len(step), together or 99)):
            for buffer, value in zip(model.buffers(), start, strict=True):
                buffer.copy_(value)
            (task.loss(model, task.collate(part)) / len(step)).backward()
            ends.append([buffer.double() * len(part) / len(step) for buffer in model.buffers()])
        for buffer, *values in zip(model.buffers(), *ends, strict=True):
            buffer.copy_(sum(values) if buffer.is_floating_point() else sum(values).round())
        optimizer.step()
    return model
