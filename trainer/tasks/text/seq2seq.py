"""Summarisation and translation, with an encoder and a decoder."""

from typing import Any

import numpy as np
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import Encoded, GenerativeTask, Refusal, Row, Size, Split
from samestep.trainer.tasks.text import overlap as text_scores
from samestep.trainer.tasks.text.causal_lm import IGNORE


class Seq2Seq(GenerativeTask):
    auto_class = transformers.AutoModelForSeq2SeqLM
    peft_task = "SEQ_2_SEQ_LM"
    has_plain_path = True
    metric_names = ("rouge1", "rouge2", "rougeL", "bleu", "chrf")

    def configure(self, config: Any) -> None:
        if not config.is_encoder_decoder:
            raise Refusal(
                f"Task seq2seq needs an encoder and a decoder, and {config.model_type} models have no such pair."
            )

    @property
    def target_length(self) -> int:
        return min(self.config.data.max_target_length, self.max_positions - 1)

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        data = self.config.data
        inputs = self.tokenize(self.max_length, text=[data.prefix + row.joined(data.inputs) for row in rows])
        if split == "test":
            return [[self._example(tokens, truncated)] for tokens, truncated in inputs]
        texts = [row.text(self.target) for row in rows]
        answers = self.tokenize(self.target_length, text_target=texts)
        return [
            [self._example(tokens, truncated or answer_truncated, answer["input_ids"], text)]
            for (tokens, truncated), (answer, answer_truncated), text in zip(inputs, answers, texts, strict=True)
        ]

    def _example(
        self, tokens: dict[str, Any], truncated: bool, labels: list[int] | None = None, text: str = ""
    ) -> Encoded:
        ids = tokens["input_ids"]
        fields: dict[str, Any] = {"ids": np.array(ids, dtype=np.int32)}
        if labels is None:
            return Encoded(fields, Size(len(ids), 0, self.target_length), self.token_counts(ids, truncated))
        fields |= {"labels": np.array(labels, dtype=np.int32), "reference": text}
        return Encoded(fields, Size(len(ids), len(labels), len(labels)), self.token_counts(ids + labels, truncated))

    def collate(self, examples: list[Any]) -> Any:
        inputs = kit.padded_inputs([example["ids"] for example in examples], self.tokenizer.pad_token_id)
        if "labels" not in examples[0]:
            return inputs, None, None
        labels = kit.pad([example["labels"] for example in examples], IGNORE)
        return inputs, labels, kit.token_targets(labels)

    def loss(self, model: Any, batch: Any) -> Tensor:
        inputs, labels, wanted = batch
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            inputs = inputs | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels)}
        elif not self.plain_path:
            filled = labels.masked_fill(labels == IGNORE, self.tokenizer.pad_token_id)
            shifted = F.pad(filled[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
            inputs = inputs | {"decoder_input_ids": shifted}
        if self.plain_path:
            logits = model(**inputs, labels=labels, use_cache=False).logits
            return F.cross_entropy(logits[0].float(), labels[0], reduction="sum")
        return kit.token_loss(model, inputs, wanted)

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        losses = [] if batch[1] is None else [self.loss(model, batch)]
        return losses + super().raw_outputs(model, batch[0])

    def predict(self, model: Any, batch: Any) -> list[Any]:
        rows = self.generate(model, batch[0], self.target_length)
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        return text_scores.overlap(predictions, dataset.column("reference"))

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        text = self.tokenizer.decode(example["ids"], skip_special_tokens=True)
        return {"input": text, "prediction": prediction, "target": example["reference"]}
