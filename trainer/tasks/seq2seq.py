"""Summarisation and translation, with an encoder and a decoder."""

from typing import Any

import numpy as np
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep.configs.errors import Refusal
from samestep.configs.schema import Split
from samestep.data.batches import pad, padded_inputs
from samestep.data.prepare import Encoded
from samestep.data.row import Row
from samestep.data.sizes import Size
from samestep.trainer.tasks import text_scores
from samestep.trainer.tasks.generative import GenerativeTask
from samestep.trainer.tasks.token_loss import IGNORE, targets, token_loss


class Seq2Seq(GenerativeTask):
    auto = transformers.AutoModelForSeq2SeqLM
    peft_task = "SEQ_2_SEQ_LM"
    _scores = ("rouge1", "rouge2", "rougeL", "bleu", "chrf")

    def configure(self, config: Any) -> None:
        if not config.is_encoder_decoder:
            raise Refusal(
                f"Task seq2seq needs an encoder and a decoder, and {config.model_type} models have no such pair."
            )

    @property
    def target_length(self) -> int:
        return min(self.config.data.max_target_length, self.positions - 1)

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        data = self.config.data
        sources = self.fitted(self.max_length, text=[data.prefix + row.joined(data.inputs) for row in rows])
        if split == "test":
            return [[self._example(source, cut)] for source, cut in sources]
        texts = [row.text(self.target) for row in rows]
        answers = self.fitted(self.target_length, text_target=texts)
        return [
            [self._example(source, cut or answer_cut, answer["input_ids"], text)]
            for (source, cut), (answer, answer_cut), text in zip(sources, answers, texts, strict=True)
        ]

    def _example(self, source: dict[str, Any], cut: bool, labels: list[int] | None = None, text: str = "") -> Encoded:
        ids = source["input_ids"]
        fields: dict[str, Any] = {"ids": np.array(ids, dtype=np.int32)}
        if labels is None:
            return Encoded(fields, Size(len(ids), 0, self.target_length), self.tally(ids, cut))
        fields |= {"labels": np.array(labels, dtype=np.int32), "reference": text}
        return Encoded(fields, Size(len(ids), len(labels), len(labels)), self.tally(ids + labels, cut))

    def collate(self, examples: list[Any]) -> Any:
        inputs = padded_inputs([example["ids"] for example in examples], self.tokenizer.pad_token_id)
        if "labels" not in examples[0]:
            return inputs, None, None
        labels = pad([example["labels"] for example in examples], IGNORE)
        return inputs, labels, targets(labels)

    def loss(self, model: Any, batch: Any) -> Tensor:
        inputs, labels, wanted = batch
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            inputs = inputs | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels)}
        elif not self._plain:
            filled = labels.masked_fill(labels == IGNORE, self.tokenizer.pad_token_id)
            inputs = inputs | {
                "decoder_input_ids": F.pad(filled[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
            }
        if self._plain:
            logits = model(**inputs, labels=labels, use_cache=False).logits
            return F.cross_entropy(logits[0].float(), labels[0], reduction="sum")
        return token_loss(model, inputs, wanted)

    def _outputs(self, model: Any, batch: Any) -> list[Tensor]:
        losses = [] if batch[1] is None else [self.loss(model, batch)]
        return losses + super()._outputs(model, batch[0])

    def predict(self, model: Any, batch: Any) -> list[Any]:
        rows = self.generate(model, batch[0], self.target_length)
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        return text_scores.overlap(predictions, dataset.column("reference"))

    def _sample(self, example: Any, prediction: Any) -> dict[str, Any]:
        source = self.tokenizer.decode(example["ids"], skip_special_tokens=True)
        return {"input": source, "prediction": prediction, "target": example["reference"]}
