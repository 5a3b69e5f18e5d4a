"""Summarisation and translation, with an encoder and a decoder."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, Refusal, Row, Size, Split, did_you_mean, option
from samestep.trainer.tasks.text import languages
from samestep.trainer.tasks.text import overlap as text_scores
from samestep.trainer.tasks.text.encoder_decoder import EncoderDecoder


class Seq2Seq(EncoderDecoder):
    auto_class = transformers.AutoModelForSeq2SeqLM
    peft_task = "SEQ_2_SEQ_LM"
    metric_names = ("rouge1", "rouge2", "rougeL", "bleu", "chrf")

    @dataclass(frozen=True)
    class Options:
        source_language: str | None = option(None, "For NLLB, M2M100 and mBART: its code, such as `eng_Latn`.")
        target_language: str | None = option(None, "The same for the target, also for a multilingual Marian model.")

    def load_tokenizer(self) -> Any:
        tokenizer, asked = super().load_tokenizer(), self.options
        if not languages.has_languages(tokenizer):
            return tokenizer
        for side, code in ("source", asked.source_language), ("target", asked.target_language):
            if code:
                languages.choose(tokenizer, side, code)
        if not tokenizer.tgt_lang and not self.restored_from:
            raise Refusal(
                f"{self.files.name} translates between many languages, and has to be told which. "
                f"Set options.source_language and options.target_language, to codes such as {tokenizer.src_lang}."
            )
        return tokenizer

    def configure_generation(self, settings: Any) -> None:
        if languages.has_languages(self.tokenizer) and self.tokenizer.tgt_lang:
            languages.start_generation(self.tokenizer, self.model_config.model_type, settings)

    def startup_warnings(self, precision: str) -> list[str]:
        asked, found = self.options, super().startup_warnings(precision)
        if languages.has_languages(self.tokenizer) and not (asked.source_language and asked.target_language):
            found.append(
                f"The rows are taken to be translations from {self.tokenizer.src_lang} into {self.tokenizer.tgt_lang}. "
                "If they are not, set options.source_language and options.target_language."
            )
        has_use = languages.has_languages(self.tokenizer) or languages.marian_tags(self.tokenizer)
        if (asked.source_language or asked.target_language) and not has_use:
            found.append(
                "This model has no language tokens, so the options for them have no effect. T5 takes data.prefix."
            )
        return found

    def prompt(self, row: Row) -> str:
        text, tags, code = super().prompt(row), languages.marian_tags(self.tokenizer), self.options.target_language
        if len(tags) < 2 or text.startswith(">>") or (not code and self.restored_from):
            return text
        if not code:
            raise BadRow(f"names no target language. Set options.target_language, such as {tags[0][2:-2]}.")
        if f">>{code}<<" not in tags:
            hint = did_you_mean(code, [tag[2:-2] for tag in tags])
            raise Refusal(f"options.target_language is {code!r}, which the model does not know.{hint}")
        return f">>{code}<< {text}"

    def cache_key(self) -> Any:
        return [super().cache_key(), [getattr(self.tokenizer, name, None) for name in ("src_lang", "tgt_lang")]]

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        return [(self.tokenizer.decode(example[name]), name == "labels") for name in ("ids", "labels")]

    @property
    def target_length(self) -> int:
        return min(self.config.data.max_target_length, self.max_positions - 1)

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        inputs = self.tokenize(self.max_length, text=list(map(self.prompt, rows)))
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
        return self.batch_of(inputs, examples)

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
