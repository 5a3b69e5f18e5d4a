import csv
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import samestep


class MyTask(samestep.Task):
    """Which of three spirals is a point on?"""

    @dataclass
    class Options:
        width: int = 64  # set it with options.width=128

    def dataset(self, split: str) -> Any:
        path = getattr(self.config.data, split)
        if path is None:
            return None
        with open(path, newline="") as file:
            rows = list(csv.DictReader(file))
        points = torch.tensor([[float(row["x"]), float(row["y"])] for row in rows])
        labels = torch.tensor([int(row["label"]) for row in rows])
        return torch.utils.data.TensorDataset(points, labels)

    def model(self) -> nn.Module:
        width = self.options.width
        return nn.Sequential(nn.Linear(2, width), nn.GELU(), nn.Linear(width, 3))

    def loss(self, model: nn.Module, batch: Any) -> torch.Tensor:
        points, labels = batch
        return nn.functional.cross_entropy(model(points), labels, reduction="sum")  # not the mean

    def predict(self, model: nn.Module, batch: Any) -> Any:
        return model(batch[0]).argmax(dim=1)

    def metrics(self, predictions: list[int], dataset: Any) -> dict[str, float]:
        right = [guess == dataset[row][1].item() for row, guess in enumerate(predictions)]
        return {"accuracy": sum(right) / len(right)}
