"""A class or a number for one text or a pair."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, HuggingFaceTask, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.text import labels

_READ_THE_FIRST_TOKEN = ("bert", "roberta", "xlm-roberta", "camembert", "electra")


class Classification(HuggingFaceTask):
    auto_class = transformers.AutoModelForSequenceClassification
    peft_task = "SEQ_CLS"
    has_plain_path = True

    @dataclass(frozen=True)
    class Options:
        regression: bool | Literal["auto"] = option("auto", "`auto`: if the targets are numbers, and not all whole.")
        labels: list[str] = option([], "The classes, in order. Default: the model's own if they fit, else the data's.")
        decimal: Literal["auto", "point", "comma"] = option("auto", "The decimal mark of regression targets.")

    @property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("mse", "mae") if self.regression else ("accuracy", "f1")

    @property
    def regression(self) -> bool:
        return bool(self.model_config.num_labels == 1)

    def configure(self, config: Any) -> None:
        # Decoders find a row's last token by it.
        config.get_text_config().pad_token_id = config.pad_token_id = self.tokenizer.pad_token_id
        has_head = any("ForSequenceClassification" in name for name in config.architectures or [])
        if not self.config.data.train and has_head:
            return
        if not self.options.labels and self._is_regression(has_head and config.num_labels == 1):
            config.id2label, config.label2id, config.problem_type = {0: "value"}, {"value": 0}, "regression"
            return
        names = self.options.labels or labels.class_names(self._targets("train"))
        if has_head and config.num_labels > 1 and not self.options.labels and labels.covers(config.id2label, names):
            return
        if len(names) == 1:
            raise Refusal(f"Every training row has the label {names[0]!r}. Check data.target.")
        config.id2label = dict(enumerate(names or ["0", "1"]))  # with no label at all, encoding says what is wrong
        config.label2id = {name: index for index, name in config.id2label.items()}
        config.problem_type = "single_label_classification"

    def model(self) -> nn.Module:
        model: Any = super().model()
        if self.model_config.model_type in _READ_THE_FIRST_TOKEN:
            # After the last attention no token sees another, so the rest of that layer serves one token only.
            last = model.base_model.encoder.layer[-1].attention.output
            last.register_forward_pre_hook(
                lambda _, states: None if self.plain_path else tuple(s[:, :1] for s in states)
            )
        return model  # type: ignore[no-any-return]

    def _targets(self, split: Split) -> dict[str, int]:
        return self.count_values(split, "targets", lambda row: [row.text(self.target).strip()])

    def _is_regression(self, head_regresses: bool) -> bool:
        if self.options.regression != "auto":
            return bool(self.options.regression)
        cells, mark = self._targets("train"), self._mark("train") or ","
        numbers = [number for cell in cells if (number := labels.read_number(cell, mark)) is not None]
        return len(numbers) > len(cells) / 2 and (head_regresses or not all(map(float.is_integer, numbers)))

    @cached_property
    def _mark(self) -> Callable[[Split], str | None]:
        """The decimal mark of a split's targets."""
        given = {"point": ".", "comma": ","}.get(self.options.decimal)
        return cache(lambda split: given or labels.decimal_mark(self._targets(split)))

    @cached_property
    def classes(self) -> labels.Classes:
        return labels.Classes(self.model_config.id2label)

    def cache_key(self) -> Any:
        return [super().cache_key(), self.model_config.id2label]

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        columns = self.config.data.inputs
        if len(columns) > 2:
            raise Refusal(f"data.input has {len(columns)} columns, but classification takes a text or a pair.")
        texts = {"text": [self.config.data.prefix + row.text(columns[0]) for row in rows]}
        if len(columns) == 2:
            texts["text_pair"] = [row.text(columns[1]) for row in rows]
        examples = []
        for row, (tokens, truncated) in zip(rows, self.tokenize(self.max_length, **texts), strict=True):
            names, ids = tokens.keys() & {"input_ids", "token_type_ids"}, tokens["input_ids"]
            fields: dict[str, Any] = {name: np.array(tokens[name], dtype=np.int32) for name in sorted(names)}
            counts = self.token_counts(ids, truncated)
            if split != "test":
                cell = row.text(self.target).strip()
                fields["label"] = self._value(cell, split) if self.regression else self._class(cell, counts)
                fields |= {} if self.regression else {"class": self.model_config.id2label[fields["label"]]}
            examples.append([Encoded(fields, Size(len(ids)), counts)])
        return examples

    def _value(self, cell: str, split: Split) -> float:
        mark = self._mark(split)
        if mark is None and "," in cell:
            raise BadRow(
                f"has the target {cell!r}, which can be read in two ways. Set options.decimal: point or comma."
            )
        if (number := labels.read_number(cell, mark or ".")) is None:
            raise BadRow(f"has the target {cell[:80]!r}, but regression needs a number (options.regression, .decimal).")
        return number

    def _class(self, cell: str, counts: dict[str, int]) -> int:
        names = self.model_config.id2label
        if (index := self.classes.index(cell)) is None:
            hint = kit.did_you_mean(cell[:80], names.values())
            raise BadRow(f"has the label {cell[:80]!r}, which is not a training label.{hint}")
        if cell != names[index]:
            counts[f"labelled {cell!r} count as {names[index]!r}"] = 1
        return index

    def collate(self, examples: list[Any]) -> Any:
        left = self.model_config.model_type == "xlnet"  # it classifies from the last position
        inputs = kit.padded_inputs([e["input_ids"] for e in examples], self.tokenizer.pad_token_id, left=left)
        if "token_type_ids" in examples[0]:
            inputs["token_type_ids"] = kit.pad([e["token_type_ids"] for e in examples], 0, left=left)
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
        guesses = [self.classes.index(label) for label in predictions]
        f1 = metrics.f1_score(truth, guesses, average="macro", zero_division=0)
        return {"accuracy": metrics.accuracy_score(truth, guesses), "f1": f1}

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        return [
            (self.tokenizer.decode(example["input_ids"]), False),
            (str(example.get("class", example["label"])), True),
        ]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        text = self.tokenizer.decode(example["input_ids"], skip_special_tokens=True)
        return {"input": text, "prediction": prediction, "target": example.get("class", example["label"])}

    def _logits(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        no_cache = {"use_cache": False} if getattr(model.config, "use_cache", False) else {}
        logits: Tensor = model(**inputs, **no_cache).logits
        return logits.float()

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        return [self._logits(model, batch[0]).sum(dim=0)]

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.regression:
            return F.mse_loss(logits[:, 0], targets.float(), reduction="sum")
        return F.cross_entropy(logits, targets, reduction="sum")

    def _decide(self, logits: Tensor) -> list[Any]:
        if self.regression:
            return logits[:, 0].tolist()
        return [self.model_config.id2label[index] for index in logits.argmax(dim=1).tolist()]
