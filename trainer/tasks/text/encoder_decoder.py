"""What the tasks share whose model has an encoder and a decoder."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import GenerativeTask, Refusal
from samestep.trainer.tasks.text.causal_lm import IGNORE


class EncoderDecoder(GenerativeTask):
    """Examples have their target tokens as "labels", and their target text as "reference"."""

    has_plain_path = True

    def configure(self, config: Any) -> None:
        if not config.is_encoder_decoder:
            raise Refusal(
                f"Task {self.config.task} needs an encoder and a decoder, and {config.model_type} models have no such "
                "pair."
            )

    def batch_of(self, inputs: dict[str, Tensor], examples: list[Any]) -> Any:
        """From the encoder's inputs."""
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
