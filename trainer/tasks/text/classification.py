"""A class, several classes or a number for one text or a pair."""

from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

from samestep import tasks as kit
from samestep.tasks import Encoded, Refusal, Row, Size, Split
from samestep.trainer.tasks.text.classifier import Classifier, TargetOptions


class Classification(Classifier):
    self_contained = True
    takes_template = False
    auto_class = transformers.AutoModelForSequenceClassification
    peft_task = "SEQ_CLS"
    Options = TargetOptions

    def configure(self, config: Any) -> None:
        # Decoders find a row's last token by it.
        config.get_text_config().pad_token_id = config.pad_token_id = self.tokenizer.pad_token_id
        super().configure(config)

    def model(self) -> nn.Module:
        model: Any = super().model()
        if kit.quirks(self.model_config).classifies_from == "first":
            self._keep_first_tokens(model.base_model)
        return model  # type: ignore[no-any-return]

    def _keep_first_tokens(self, backbone: Any) -> None:
        """No token sees another after the last attention, so from its queries on, one token of each row is enough."""
        layer, given = (getattr(backbone, "encoder", None) or backbone.transformer).layer[-1], dict[str, Any]()

        def note(_: Any, inputs: tuple[Tensor, ...], options: dict[str, Any]) -> Any:
            given["packing"] = options.get("packing")
            return inputs, options | ({"first_queries": True} if given["packing"] else {})

        def firsts(_: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            packing = given.pop("packing")
            if self.plain_path:
                return inputs
            return tuple(packing.firsts(states) if packing else states[:, :1] for states in inputs)

        layer.attention.register_forward_pre_hook(note, with_kwargs=True)
        (getattr(layer.attention, "output", None) or layer.sa_layer_norm).register_forward_pre_hook(firsts)

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        columns = self.config.data.inputs
        if len(columns) > 2:
            raise Refusal(f"data.input has {len(columns)} columns, but classification takes a text or a pair.")
        texts = {"text": [self.prefixed(self.config.data.prefix, row.text(columns[0])) for row in rows]}
        if len(columns) == 2:
            texts["text_pair"] = [row.text(columns[1]) for row in rows]
        examples = []
        for row, (tokens, truncated) in zip(rows, self.tokenize(self.max_length, **texts), strict=True):
            fields: dict[str, Any] = {"input_ids": np.array(ids := tokens["input_ids"], np.int32)}
            if "token_type_ids" in tokens:
                fields["token_type_ids"] = np.array(tokens["token_type_ids"], np.int32)
            example = Encoded(fields, Size(len(ids)), self.token_counts(ids, truncated), opening=kit.opening_of(ids))
            examples.append([self.with_target(example, row, split)])
        return examples

    def shortened(self, example: Any, most: int) -> Any:
        kept = self.kept_of(example["input_ids"], most)
        return example | {name: example[name][kept] for name in ("input_ids", "token_type_ids") if name in example}

    def collate(self, examples: list[Any]) -> Any:
        left = kit.quirks(self.model_config).classifies_from == "last"
        inputs = kit.padded_inputs([e["input_ids"] for e in examples], self.tokenizer.pad_token_id, left=left)
        if "token_type_ids" in examples[0]:
            inputs["token_type_ids"] = kit.pad([e["token_type_ids"] for e in examples], 0, left=left)
        return inputs, self.labels_of(examples)

    def pack(self, examples: list[Any], share: float) -> Any:
        inputs, labels = self.collate(examples)
        return self.packed(inputs, share), labels

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        return [(self.tokenizer.decode(example["input_ids"]), False), (str(self.kind.shown(example["label"])), True)]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        return self.sample(self.tokenizer.decode(example["input_ids"], skip_special_tokens=True), example, prediction)
