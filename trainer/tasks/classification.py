"""A class or a number for one text or a pair."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep.configs.errors import Refusal, nearest
from samestep.configs.schema import Auto, Split, setting
from samestep.data.batches import pad, padded_inputs
from samestep.data.prepared import Encoded
from samestep.data.row import BadRow, Row
from samestep.data.sizes import Size
from samestep.trainer.tasks.pretrained import PretrainedTask


class Classification(PretrainedTask):
    auto = transformers.AutoModelForSequenceClassification

    @dataclass(frozen=True)
    class Options:
        regression: bool | Auto = setting("auto", "`auto`: if the targets are numbers, and not all whole.")

    @property
    def _scores(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("mse", "mae") if self.regression else ("accuracy", "f1")

    @property
    def regression(self) -> bool:
        return bool(self.model_config.num_labels == 1)

    def configure(self, config: Any) -> None:
        config.pad_token_id = self.tokenizer.pad_token_id  # decoders find a row's last token by it
        has_head = any("ForSequenceClassification" in name for name in config.architectures or [])
        if self.config.data.train is None and has_head:
            return
        found = self.distinct("train", lambda row: [_label(row.text(self.target))])
        numbers = [number for label in found if (number := _number(label)) is not None]
        regression = self.options.regression
        if regression == "auto":
            fractions = not all(number.is_integer() for number in numbers)
            regression = len(numbers) > len(found) / 2 and (fractions or (has_head and config.num_labels == 1))
        if regression:
            config.id2label, config.label2id, config.problem_type = {0: "value"}, {"value": 0}, "regression"
        elif not (has_head and config.num_labels > 1 and _covers(config.id2label, found)):
            if len(found) == 1:
                raise Refusal(f"Every training row has the label {found[0]!r}. Check data.target.")
            # With no label at all, every row is bad, and encoding says why.
            names = sorted(found, key=float) if len(numbers) == len(found) else found
            config.id2label = dict(enumerate(names or ["0", "1"]))
            config.label2id = {name: index for index, name in config.id2label.items()}
            config.problem_type = "single_label_classification"

    @cached_property
    def classes(self) -> dict[str, int]:
        return _spellings(self.model_config.id2label)

    def encoding(self) -> Any:
        return [super().encoding(), self.model_config.id2label]

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        columns = self.config.data.inputs
        if len(columns) > 2:
            raise Refusal(f"data.input has {len(columns)} columns, but classification takes a text or a pair.")
        texts = {"text": [self.config.data.prefix + row.text(columns[0]) for row in rows]}
        if len(columns) == 2:
            texts["text_pair"] = [row.text(columns[1]) for row in rows]
        examples = []
        for row, (tokens, cut) in zip(rows, self.fitted(self.max_length, **texts), strict=True):
            names, ids = tokens.keys() & {"input_ids", "token_type_ids"}, tokens["input_ids"]
            fields: dict[str, Any] = {name: np.array(tokens[name], dtype=np.int32) for name in sorted(names)}
            if split != "test":
                fields["label"] = self._target(row)
            examples.append([Encoded(fields, Size(len(ids)), self.tally(ids, cut))])
        return examples

    def _target(self, row: Row) -> float:
        label = _label(row.text(self.target))
        if self.regression:
            if (number := _number(label)) is None:
                raise BadRow(f"has the target {label!r}, but regression needs a number (options.regression).")
            return number
        if label not in self.classes and label.casefold() not in self.classes:
            known = self.model_config.id2label.values()
            raise BadRow(f"has the label {label!r}, which is not a training label. Is {nearest(label, known)!r} meant?")
        return self.classes[label if label in self.classes else label.casefold()]

    def collate(self, examples: list[Any]) -> Any:
        left = self.model_config.model_type == "xlnet"  # it classifies from the last position
        inputs = padded_inputs([e["input_ids"] for e in examples], self.tokenizer.pad_token_id, left=left)
        if "token_type_ids" in examples[0]:
            inputs["token_type_ids"] = pad([e["token_type_ids"] for e in examples], 0, left=left)
        return inputs, torch.tensor([e["label"] for e in examples]) if "label" in examples[0] else None

    def loss(self, model: Any, batch: Any) -> Tensor:
        return self._loss(self._logits(model, batch[0]), batch[1])

    def predict(self, model: Any, batch: Any) -> list[Any]:
        return self._decide(self._logits(model, batch[0]))

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, list[Any]]:
        logits = self._logits(model, batch[0])
        return self._loss(logits, batch[1]), self._decide(logits)

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        from sklearn import metrics

        truth = dataset.column("label")
        if self.regression:
            errors = np.subtract(predictions, truth)
            return {"mse": np.square(errors).mean(), "mae": np.abs(errors).mean()}
        guesses = [self.classes[label] for label in predictions]
        f1 = metrics.f1_score(truth, guesses, average="macro", zero_division=0)
        return {"accuracy": metrics.accuracy_score(truth, guesses), "f1": f1}

    def _logits(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        no_cache = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
        logits: Tensor = model(**inputs, **no_cache).logits
        return logits.float()

    def _loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if self.regression:
            return F.mse_loss(logits[:, 0], labels.float(), reduction="sum")
        return F.cross_entropy(logits, labels, reduction="sum")

    def _decide(self, logits: Tensor) -> list[Any]:
        if self.regression:
            return logits[:, 0].tolist()
        return [self.model_config.id2label[index] for index in logits.argmax(dim=1).tolist()]


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and "_" not in text else None


def _label(cell: str) -> str:
    return cell.strip()


def _spellings(id2label: dict[int, str]) -> dict[str, int]:
    """The ways in which data may name each class: by its name in any case, or by its index."""
    named = {name: index for index, name in id2label.items()}
    by_index = {} if any(_number(name) is not None for name in named) else {str(i): i for i in id2label}
    return by_index | {name.casefold(): index for name, index in named.items()} | named


def _covers(id2label: dict[int, str], labels: list[str]) -> bool:
    """Whether a trained head already has the data's classes."""
    names = {name.casefold() for name in id2label.values()}
    by_name = all(label.casefold() in names for label in labels)
    return by_name or set(labels) == set(map(str, id2label))
