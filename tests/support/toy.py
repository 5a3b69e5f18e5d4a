"""A task with a very small model, for tests that are about the loop and not about a model."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from samestep.configs.load import dump, load
from samestep.data.sources.examples import Size
from samestep.trainer.step.passes import running
from samestep.trainer.tasks.task import Task


def is_planned():
    """Whether the pass under way is one of a step or of the trial, and not of a check or a memory trace."""
    return running().micro.tokens > 0


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first = nn.Linear(7, 13)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(13, 13), nn.Tanh(), nn.Dropout(dropout)) for _ in range(2))
        self.rare = nn.Linear(13, 13)  # only row 0 goes through it
        self.head = nn.Linear(13, 2)

    def forward(self, x, rows):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        if (rows == 0).any():
            x = x + self.rare(x) * (rows == 0)[:, None]
        return self.head(x)


class Toy(Task):
    @dataclass
    class Options:
        rows: int = 50
        dropout: float = 0.0
        shift: float = 0.0

    def dataset(self, split):
        count = self.options.rows if split == "train" else 11
        x = torch.randn(count, 7, generator=torch.Generator().manual_seed(len(split))) + self.options.shift
        return [{"x": x[row], "y": int(x[row].sum() > 0), "row": row} for row in range(count)]

    def model(self):
        return Net(self.options.dropout)

    def size(self, example):
        return Size(length=1 + example["row"] % 5 * 40)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch["x"], batch["row"]), batch["y"], reduction="sum")

    def predict(self, model, batch):
        return model(batch["x"], batch["row"]).argmax(dim=1)

    def metrics(self, predictions, dataset):
        return {"accuracy": sum(guess == dataset[row]["y"] for row, guess in enumerate(predictions)) / len(dataset)}


class Wide(Task):
    """Few weights, and 16 MiB of activations for each row."""

    def dataset(self, split):
        return torch.ones(256, 1, 1) if split == "train" else None

    def model(self):
        return nn.Linear(1, 1024)

    def loss(self, model, batch):
        return model(batch).expand(-1, 1024, -1).sin().cos().square().sum() / 2**20


class Speaker(nn.Module):
    """A language model without layers. `tail` is what it does to its logits."""

    def __init__(self, tail=lambda _, logits: logits, tied=True):
        super().__init__()
        self.embed, self.head, self.tail = nn.Embedding(3000, 8), nn.Linear(8, 3000), tail
        self.heat = nn.Parameter(torch.tensor(0.7))
        if tied:
            self.head.weight = self.embed.weight

    def get_output_embeddings(self):
        return self.head

    def forward(self, ids, use_cache=False):
        return SimpleNamespace(logits=self.tail(self, self.head(self.embed(ids))))


def toy(*overrides):
    settings = {
        "device": "cpu",
        "batch": {"size": 12},
        "optim": {"lr": 0.01},
        "run": {"dir": "run", "epochs": 3},
        "log": {"every": 1},
        "wandb": {"mode": "disabled"},
    }
    return load(settings, overrides)


def toy_file(*overrides):
    Path("toy.yaml").write_text(dump(toy("task=support.faults:Faulty", *overrides)))
    return "toy.yaml"


def weights(run="run"):
    tensors = load_file(f"{run}/model/model.safetensors")
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def distance(run, other):
    """Relative to the size of the weights' update."""
    from samestep.trainer.tasks.model import create_model

    start = torch.cat([p.flatten() for _, p in sorted(create_model(Toy(toy())).state_dict().items())])
    return ((weights(run) - weights(other)).norm() / (weights(other) - start).norm()).item()
