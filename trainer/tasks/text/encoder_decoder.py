"""What the tasks share whose model has an encoder and a decoder."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import GenerativeTask, Refusal
from samestep.trainer.tasks.text.causal_lm import IGNORE
from samestep.trainer.tasks.text.causality import check_causal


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
        """The batch that has these inputs of the encoder."""
        if "labels" not in examples[0]:
            return inputs, None, None
        labels = kit.pad([example["labels"] for example in examples], IGNORE)
        return inputs, labels, kit.token_targets(labels)

    def loss(self, model: Any, batch: Any) -> Tensor:
        inputs, labels, wanted = batch[:3]
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            inputs = inputs | {"decoder_input_ids": model.prepare_decoder_input_ids_from_labels(labels=labels)}
        elif not self.plain_path:
            filled = labels.masked_fill(labels == IGNORE, self.tokenizer.pad_token_id)
            shifted = F.pad(filled[:, :-1], (1, 0), value=model.config.decoder_start_token_id)
            inputs = inputs | {"decoder_input_ids": shifted}
        if self.plain_path:
            output = model(**inputs, labels=labels, use_cache=False)
            if "logits_ngram" in output:  # ProphetNet's own loss is also on the tokens that it predicts further ahead
                return output.loss * labels.numel()  # type: ignore[no-any-return]
            return F.cross_entropy(output.logits[0].float(), labels[0], reduction="sum")
        return kit.token_loss(model, inputs, wanted)

    def check_model(self, model: Any, batch: Any) -> None:
        inputs, labels = batch[:2]

        def logits_of(ids: Tensor) -> Any:
            return model(**inputs, decoder_input_ids=ids, use_cache=False).logits

        if labels is not None:
            check_causal(logits_of, labels[:, [0, 0]], labels.new_ones(1), self.tokenizer, model.config)
