"""One classifier as a user's task and, when it runs as a script, as a Loop. commands.py times both."""

import json
import os
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

import samestep

NAME, LENGTH, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 64, 8


def examples_in(path: Path) -> list[dict[str, Tensor]]:
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    words = transformers.AutoTokenizer.from_pretrained(NAME)
    inputs = words([row["text"] for row in rows], max_length=LENGTH, padding="max_length", truncation=True)
    return [
        {"input_ids": torch.tensor(ids), "attention_mask": torch.tensor(mask), "label": torch.tensor(row["label"])}
        for row, ids, mask in zip(rows, inputs["input_ids"], inputs["attention_mask"], strict=True)
    ]


def classifier() -> Any:
    return transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2).train()


def summed_loss(model: nn.Module, batch: Any) -> Tensor:
    return F.cross_entropy(model(batch["input_ids"], batch["attention_mask"]).logits, batch["label"], reduction="sum")


class Posts(samestep.Task):
    def dataset(self, split: str) -> Any:
        return examples_in(Path(path)) if (path := getattr(self.config.data, split)) else None

    def model(self) -> Any:
        return classifier()

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return summed_loss(model, batch)

    def predict(self, model: nn.Module, batch: Any) -> Any:
        return model(batch["input_ids"], batch["attention_mask"]).logits.argmax(dim=1)


if __name__ == "__main__":
    folder, model = Path(os.environ["FOLDER"]), classifier()
    rows, settings = examples_in(folder / "train.jsonl"), json.loads(os.environ["SETTINGS"])
    loop = samestep.Loop(model, rows, BATCH, dir=str(folder / "run"), settings=settings)
    loop.keep(optimizer=(optimizer := torch.optim.AdamW(model.parameters(), 5e-5)))
    for step in loop:
        step.backward(summed_loss)
        optimizer.step()
        optimizer.zero_grad()
