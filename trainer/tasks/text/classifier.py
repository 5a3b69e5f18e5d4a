"""What the classifiers of texts, images and clips share: a head that fits the data's targets."""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, Literal

import torch
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, HuggingFaceTask, Pretrained, Refusal, Row, Split, option
from samestep.trainer.tasks.text import labels
from samestep.trainer.tasks.text.targets import Number, OneClass, Relevance, SeveralClasses, balanced_weights

_MULTI_LABEL = "multi_label_classification"
_OF_CROSS_ENCODERS = ("sentence_transformers", "sbert_ce_default_activation_function")  # keys of their configs
_WEIGHTS = "class_weights"
_SEVERAL = "multi_label"  # a key of the model's config. problem_type alone does not say how a head was trained


@dataclass(frozen=True)
class TargetOptions:
    regression: bool | Literal["auto"] = option("auto", "`auto`: if the targets are numbers, and not all whole.")
    labels: list[str] = option([], "The classes, in order. Default: the model's own if they fit, else the data's.")
    decimal: Literal["auto", "point", "comma"] = option("auto", "The decimal mark of regression targets.")
    multi_label: bool | Literal["auto"] = option("auto", "A row may have several classes. `auto`: if cells are lists.")
    class_weights: Literal["balanced"] | dict[str, float] | None = option(
        None, "The weight of each class in the loss, by default 1. `balanced` makes up for how rare each is."
    )


class Classifier(HuggingFaceTask):
    """A subclass gives its examples to `with_target`. A batch is the model's inputs, and `labels_of` its examples."""

    has_plain_path = True

    def logits(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        logits: Tensor = self.forward(model, inputs).logits
        return logits.float()

    @property
    def metric_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.kind.metric_names

    def configure(self, config: Any) -> None:
        has_head = labels.has_head(config, self.auto_class)
        is_reranker = has_head and self._is_reranker(config)
        if is_reranker:
            config.problem_type = _MULTI_LABEL  # under which transformers takes the same loss
        elif self.config.data.train or not has_head:
            self._fit_head(config, has_head)
        for key in _SEVERAL, _WEIGHTS:
            vars(config).pop(key, None)
        if config.problem_type == _MULTI_LABEL and not is_reranker:
            setattr(config, _SEVERAL, True)
        if self.options.class_weights:  # in the config, so that evaluating later needs no training data
            setattr(config, _WEIGHTS, self._weights(config))

    def load_pretrained(self, files: Pretrained, config: Any) -> Any:
        model = super().load_pretrained(files, config)
        return labels.reorder_head(model, self.pretrained_config.id2label) if files == self.files else model

    def _is_reranker(self, head: Any) -> bool:
        """Whether a trained head has one logit, which was not for regression, and the labels are 0 and 1."""
        asked, data = self.options, self.config.data
        if head.num_labels != 1 or asked.labels or True in (asked.regression, asked.multi_label):
            return False
        if (head.problem_type == "regression" and asked.regression == "auto") or getattr(head, _SEVERAL, False):
            return False
        if not (data.train or data.eval):
            return bool(head.problem_type == _MULTI_LABEL)
        found = set(map(labels.plain, self._cells("train" if data.train else "eval")))
        if found <= labels.YES_OR_NO.keys() or not any(hasattr(head, key) for key in _OF_CROSS_ENCODERS):
            return found <= labels.YES_OR_NO.keys()
        if asked.regression == "auto" and any(labels.read_number(label) is not None for label in found):
            raise Refusal(
                f"{self.files.name} is a reranker, which takes the labels 0 and 1, and the data has "
                f"{min(found - labels.YES_OR_NO.keys())[:40]}. To fit its logit to them, set options.regression=true."
            )
        return False

    def _fit_head(self, config: Any, has_head: bool) -> None:
        asked = self.options
        if self._is_multi_label(config if has_head else None):
            flags = list(map(str, range(labels.flag_count(self._cells("train")))))
            found = flags or labels.class_names(self._label_counts(labels.labels_in))
            labels.fit_head(config, asked.labels, found, has_head)
            if flags and len(flags) != config.num_labels:
                raise Refusal(f"Each target has a 0 or a 1 for {len(flags)} classes. Name as many in options.labels.")
            config.problem_type = _MULTI_LABEL
        elif not asked.labels and self._is_regression(has_head and config.num_labels == 1):
            labels.name_outputs(config, ["value"])
            config.problem_type = "regression"
        else:
            labels.fit_head(config, asked.labels, labels.class_names(self._cells("train")), has_head)
            if config.num_labels == 1:
                cause = "data.max_rows takes the first rows" if self.config.data.max_rows.train else "Check data.target"
                raise Refusal(f"Every training row has the label {config.id2label[0]!r}. {cause}.")
            if asked.multi_label == "auto":
                for name in labels.combined(list(config.id2label.values()))[:1]:
                    raise Refusal(
                        f"The label {name!r} may list several classes. Set options.multi_label: true or false."
                    )
            config.problem_type = "single_label_classification"

    def _is_multi_label(self, head: Any) -> bool:
        """`head` is the config of a model that has a trained one."""
        asked, cells = self.options, self._cells("train")
        if asked.multi_label is True and asked.regression is True:
            raise Refusal("options.multi_label and options.regression are both true. Set only one of them.")
        if asked.multi_label != "auto" or asked.regression is True or asked.decimal != "auto":
            return asked.multi_label is True
        if labels.are_lists(cells):
            return True
        lists = [cell for cell in cells if len(labels.labels_in(cell)) > 1]
        found = list(self._label_counts(labels.labels_in))
        if lists and head and head.problem_type == _MULTI_LABEL and labels.covers(head.id2label, found):
            return True
        for cell in filter(labels.bracketed, lists):
            raise Refusal(
                f"The target {cell[:80]} is a list, but most are not. Set options.multi_label: true or false."
            )
        if not (head and head.num_labels == 1) and (doubtful := labels.list_or_number(cells)):
            raise Refusal(
                f"The target {doubtful!r} may list two labels, or be a number with a decimal comma. "
                "Set options.multi_label=true or options.regression=true."
            )
        return False

    def _is_regression(self, head_regresses: bool) -> bool:
        if self.options.regression != "auto":
            return bool(self.options.regression)
        cells, mark = self._cells("train"), self._mark("train") or ","
        numbers = [number for cell in cells if (number := labels.read_number(cell, mark)) is not None]
        return len(numbers) > len(cells) / 2 and (head_regresses or not all(map(float.is_integer, numbers)))

    def _cell(self, row: Row, *, optional: bool = False) -> str:
        """A list is given as JSON, as a CSV file would hold it."""
        if isinstance(row.value(target := self.target), list):
            return json.dumps(row.value(target, parse_json=True), ensure_ascii=False)
        return row.text(target, optional=optional).strip()

    def _once(self, compute: Callable[[Split], Any]) -> Callable[[Split], Any]:
        """The same function, computed once for a split's files. Each eval set has its own."""
        cached = cache(lambda split, *_: compute(split))
        return lambda split: cached(split, *self.config.data.paths(split))

    @cached_property
    def _cells(self) -> Callable[[Split], dict[str, int]]:
        """How often each target comes in a split."""
        return self._once(lambda split: self.count_values(split, "target cells", lambda row: [self._cell(row)]))

    @cached_property
    def _mark(self) -> Callable[[Split], str | None]:
        given = {"point": ".", "comma": ","}.get(self.options.decimal)
        return self._once(lambda split: given or labels.decimal_mark(self._cells(split)))

    def _label_counts(self, listed: Callable[[str], list[str]]) -> Counter[str]:
        counts = Counter[str]()
        for cell, count in self._cells("train").items():
            counts.update(dict.fromkeys(listed(cell), count))
        return counts

    def _reader(self, classes: labels.Classes) -> labels.Reader:
        return labels.Reader(classes, self._once(lambda split: labels.flag_count(self._cells(split))))

    @cached_property
    def kind(self) -> OneClass | SeveralClasses | Number | Relevance:
        config = self.model_config
        classes, weights = labels.Classes(config.id2label), getattr(config, _WEIGHTS, None)
        if getattr(config, _SEVERAL, False):
            return SeveralClasses(classes, weights, self._reader(classes))
        if config.num_labels > 1:
            return OneClass(classes, weights)
        return Relevance() if config.problem_type == _MULTI_LABEL else Number(self._mark)

    def _weights(self, config: Any) -> list[float]:
        asked, classes = self.options.class_weights, labels.Classes(config.id2label)
        is_multi_label, listed = getattr(config, _SEVERAL, False), self._reader(classes)
        if config.num_labels == 1 and not is_multi_label:
            raise Refusal(
                "options.class_weights is set, but the model has one output. List the classes in options.labels."
            )
        if asked == "balanced":
            rows, found = Counter[Any](), self._label_counts(lambda c: listed(c, "train") if is_multi_label else [c])
            for label, count in found.items():
                rows[classes.index(label)] += count
            total = sum(1 for _ in self.rows("train")) if is_multi_label else rows.total()
            return balanced_weights(rows, total, len(classes.names), is_multi_label)
        asked = {str(name): weight for name, weight in asked.items()}
        for name in (name for name in asked if classes.index(name) is None):
            hint = kit.did_you_mean(name, classes.names.values())
            raise Refusal(f"options.class_weights has {name!r}, which is not one of the classes.{hint}")
        given = {classes.index(name): weight for name, weight in asked.items()}
        weights = [given.get(index, 1.0) for index in range(len(classes.names))]
        if not any(weights) or not all(weight == 0 or 1e-3 <= weight <= 1e3 for weight in weights):
            raise Refusal(f"options.class_weights is {asked}, but a weight is 0, or from 0.001 to 1000. Not all are 0.")
        return weights

    def cache_key(self) -> Any:
        config = self.model_config
        return [super().cache_key(), config.id2label, config.problem_type, getattr(config, _WEIGHTS, None)]

    def with_target(self, example: Encoded, row: Row, split: Split) -> Encoded:
        """The example with the row's target as "label". It may add to the example's `counts`."""
        if split == "test":
            return example
        if not (cell := self._cell(row, optional=True)) and not isinstance(self.kind, SeveralClasses):
            raise BadRow(f"has nothing in column {self.target!r}.")
        label, class_name, terms = self.kind.read(cell, split, example.counts)
        size = example.size._replace(terms=terms)
        return replace(example, fields=example.fields | {"label": label}, size=size, class_name=class_name)

    def labels_of(self, examples: list[Any]) -> Tensor | None:
        return torch.tensor([example["label"] for example in examples]) if "label" in examples[0] else None

    def loss(self, model: Any, batch: Any) -> Tensor:
        return self.kind.loss(self.logits(model, batch[0]), batch[1])

    def predict(self, model: Any, batch: Any) -> list[Any]:
        return self.kind.decide(self.logits(model, batch[0]))

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, list[Any]]:
        logits = self.logits(model, batch[0])
        return self.kind.loss(logits, batch[1]), self.kind.decide(logits)

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        return [self.logits(model, batch[0]).sum(dim=0)]

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        return self.kind.metrics(predictions, dataset.column("label"))

    def sample(self, shown_input: Any, example: Any, prediction: Any) -> dict[str, Any]:
        target = self.kind.shown(example["label"])
        texts = [", ".join(each) if isinstance(each, list) else each for each in (prediction, target)]
        return {"input": shown_input, "prediction": texts[0], "target": texts[1]}
