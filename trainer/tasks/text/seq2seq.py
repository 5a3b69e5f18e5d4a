"""Summarisation and translation, with an encoder and a decoder."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import Encoded, Row, Size, Split, option
from samestep.trainer.tasks.text import overlap as text_scores
from samestep.trainer.tasks.text.causal_lm import IGNORE
from samestep.trainer.tasks.text.encoder_decoder import EncoderDecoder
from samestep.trainer.tasks.text.languages import (
    Languages,
    choose,
    has_languages,
    start_of_generation,
    tags_of,
    translating,
    untagged,
)

_SIDES = ("src_lang", "tgt_lang")


class _Pair(NamedTuple):
    text: str
    answer: str
    languages: tuple[str, str] | None  # of both, if the tokenizer has to be told
    counts: dict[str, int]


class Seq2Seq(EncoderDecoder):
    self_contained = True
    generated_rows, packs_eval_rows = 256, False
    auto_class = transformers.AutoModelForSeq2SeqLM
    peft_task = "SEQ_2_SEQ_LM"
    metric_names = ("rouge1", "rouge2", "rougeL", "bleu", "chrf")

    @dataclass(frozen=True)
    class Options:
        source_language: str | None = option(
            None, "For NLLB, M2M100 and mBART: its code, such as `eng_Latn`, or the column that has each row's."
        )
        target_language: str | None = option(None, "The same for the target, also for a multilingual Marian model.")

    def load_tokenizer(self) -> Any:
        tokenizer = super().load_tokenizer()
        for name, languages in zip(_SIDES, self._languages_of(tokenizer), strict=True):
            if has_languages(tokenizer) and languages.for_all:
                choose(tokenizer, name, languages.for_all)
        return tokenizer

    def _languages_of(self, tokenizer: Any) -> tuple[Languages, Languages]:
        """The languages of a row's source and of its target."""
        codes = {code.lower(): code for code in tags_of(tokenizer)}
        source, target = (getattr(tokenizer, name, None) for name in _SIDES)
        return (
            Languages(self, "source_language", codes, ("source_language", "source_lang", "src_lang"), source),
            Languages(self, "target_language", codes, ("target_language", "target_lang", "tgt_lang"), target),
        )

    @cached_property
    def _languages(self) -> tuple[Languages, Languages]:
        return self._languages_of(self.tokenizer)

    @cached_property
    def _tags(self) -> dict[str, str]:
        return tags_of(self.tokenizer)

    def configure_generation(self, settings: Any) -> None:
        if has_languages(self.tokenizer) and self._languages[1].for_all:
            vars(settings).update(start_of_generation(self.tokenizer, self.model_config))

    def startup_warnings(self, precision: str) -> list[str]:
        asked, found = self.options, super().startup_warnings(precision)
        if (asked.source_language or asked.target_language) and not self._tags:
            found += [
                "This model has no language tokens, so the options for them have no effect. T5 takes data.prefix."
            ]
        return found

    def cache_key(self) -> Any:
        return [super().cache_key(), [getattr(self.tokenizer, name, None) for name in ("src_lang", "tgt_lang")]]

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        return [(self.tokenizer.decode(example[name]), name == "labels") for name in ("ids", "labels")]

    @property
    def target_length(self) -> int:
        asked = self.config.data.max_target_length
        return self.max_target_positions - 1 if asked == "auto" else min(asked, self.max_target_positions - 1)

    @property
    def new_tokens(self) -> int:
        return min(super().new_tokens, self.target_length)

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        pairs, examples = [self._pair(row, split) for row in rows], dict[int, Encoded]()
        for languages in dict.fromkeys(pair.languages for pair in pairs):
            alike = {at: pair for at, pair in enumerate(pairs) if pair.languages == languages}
            with translating(self.tokenizer, *languages) if languages else contextlib.nullcontext():
                start = start_of_generation(self.tokenizer, self.model_config) if languages else {}
                examples.update(zip(alike, self._examples(list(alike.values()), start, split), strict=True))
        return [[examples[at]] for at in range(len(rows))]

    def _pair(self, row: Row, split: Split) -> _Pair:
        text, answer, counts = self.prompt(row), "" if split == "test" else row.text(self.target), dict[str, int]()
        if not self._tags:
            return _Pair(text, answer, None, counts)
        sources, targets = self._languages
        text, tag = untagged(text, self._tags, self.tokenizer.eos_token)
        if not has_languages(self.tokenizer):  # Marian takes the target's tag before its input
            if self.restored_from and self.config.data.ignores("target_language") and not (tag or targets.for_all):
                return _Pair(text, answer, None, counts)
            return _Pair(f"{self._tags[targets.of(row, tag, counts)]} {text}", answer, None, counts)
        answer, its_tag = untagged(answer, self._tags, self.tokenizer.eos_token)
        target = targets.of(row, its_tag, counts)
        return _Pair(text, answer, (sources.of(row, tag, counts), target), counts)

    def _examples(self, pairs: list[_Pair], start: dict[str, int], split: Split) -> Iterator[Encoded]:
        """The examples of rows that have the same languages."""
        inputs = self.tokenize(self.max_length, text=[pair.text for pair in pairs])
        answers: list[Any] = [({"input_ids": []}, False)] * len(pairs)
        if split != "test":
            answers = self.tokenize(self.target_length, text_target=[pair.answer for pair in pairs])
        for pair, (given, truncated), (answer, answer_truncated) in zip(pairs, inputs, answers, strict=True):
            ids, labels = given["input_ids"], answer["input_ids"]
            fields: dict[str, Any] = {"ids": np.array(ids, dtype=np.int32), **start}
            if split != "test":
                fields |= {"labels": np.array(labels, dtype=np.int32), "reference": self.bare(pair.answer)}
            size = Size(len(ids), len(labels), self.new_tokens if split == "test" else len(labels))
            counts = self.token_counts(ids, truncated or answer_truncated, labels, prefix=self._prefix_tokens)
            counts |= {"with a truncated input": truncated, "with a truncated target": answer_truncated}
            yield Encoded(fields, size, pair.counts | counts, answer=len(labels))

    @cached_property
    def _prefix_tokens(self) -> int:
        return len(self.tokenizer(self.config.data.prefix or "", add_special_tokens=False)["input_ids"])

    def shortened(self, example: Any, most: int) -> Any:
        return example | {name: self.ends_of(example[name], most) for name in ("ids", "labels") if name in example}

    def collate(self, examples: list[Any]) -> Any:
        inputs = kit.padded_inputs([example["ids"] for example in examples], self.tokenizer.pad_token_id)
        return *self.batch_of(inputs, examples), self._language_starts(examples)

    def pack(self, examples: list[Any], share: float) -> Any:
        if share:
            raise ValueError("an encoder's rows cannot share a prefix")
        inputs, labels, _, starts = self.collate(examples)
        labels = F.pad(labels, (0, 1), value=IGNORE)
        return self.packed_with_targets(inputs, labels != IGNORE), labels, kit.token_targets(labels), starts

    def _language_starts(self, examples: list[Any]) -> dict[str, Any]:
        """The arguments with which each row's generation starts in its own language."""
        if "forced_bos_token_id" in examples[0]:
            first = self.model_config.decoder_start_token_id
            return {"decoder_input_ids": torch.tensor([[first, e["forced_bos_token_id"]] for e in examples])}
        name = "decoder_start_token_id"
        return {name: [example[name] for example in examples]} if name in examples[0] else {}

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        losses = [] if batch[1] is None else [self.loss(model, batch)]
        return losses + super().raw_outputs(model, batch[0])

    def predict(self, model: Any, batch: Any) -> list[Any]:
        given = "decoder_input_ids" in batch[3]  # the language's tag is one of the new tokens all the same
        rows = self.generate(model, batch[0], self.new_tokens - given, **batch[3])
        return [self.tokenizer.decode(ids, skip_special_tokens=True) for ids in rows]

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        return text_scores.overlap(predictions, dataset.column("reference"))

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        text = self.tokenizer.decode(example["ids"], skip_special_tokens=True)
        return {"input": text, "prediction": prediction, "target": example["reference"]}
