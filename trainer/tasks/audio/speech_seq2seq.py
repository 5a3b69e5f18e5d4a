"""Speech recognition and translation with an encoder and a decoder, as in Whisper."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import regex
import transformers
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.audio import manifest
from samestep.trainer.tasks.text import overlap as text_scores
from samestep.trainer.tasks.text.encoder_decoder import EncoderDecoder

_MULTILINGUAL = 51865  # tokens, at least
_FRAMES = 50  # a second, as Whisper's encoder has them


class SpeechSeq2Seq(EncoderDecoder):
    auto_class = transformers.AutoModelForSpeechSeq2Seq
    metric_names = ("wer", "cer")
    length_unit = "frames"
    rows_at_once = 16
    freezes_batch_norm = True

    @dataclass(frozen=True)
    class Options:
        language: str | None = option(
            None, "For a multilingual Whisper: the spoken language, such as `ko` or `korean`."
        )
        task: Literal["transcribe", "translate"] = option("transcribe", "For Whisper. It translates into English.")

    @cached_property
    def extractor(self) -> Any:
        files = self.files.holding("preprocessor_config.json", "processor_config.json")
        return files.load(transformers.AutoFeatureExtractor)

    @property
    def is_whisper(self) -> bool:
        return bool(self.pretrained_config.model_type == "whisper")

    @cached_property
    def _whisper(self) -> Any:
        """Its settings for generation, which name its languages."""
        files = self.files.holding("generation_config.json")
        is_there = (files.folder() / "generation_config.json").exists()
        return files.load(transformers.GenerationConfig) if is_there else None

    @cached_property
    def language(self) -> str | None:
        """The code of a multilingual Whisper's. None for any other model."""
        asked = self.options.language
        is_large = self.is_whisper and self.pretrained_config.vocab_size >= _MULTILINGUAL
        if not (self.is_whisper and getattr(self._whisper, "is_multilingual", is_large)):
            if self.options.task != "transcribe" or (asked or "en").lower() not in ("en", "english"):
                raise Refusal(f"{self.files.name} has no tokens for options.language and options.task. Remove them.")
            return None
        if not getattr(self._whisper, "lang_to_id", None):
            raise Refusal(
                f"The generation_config.json of {self.files.name} is outdated, and names no languages. Download the "
                "model into a folder, and replace that file by the one of the Whisper that it was trained from."
            )
        if not (name := str(asked or getattr(self._whisper, "language", None) or "").lower().strip("<|>")):
            raise Refusal(f"{self.files.name} has to be told the spoken language. Set options.language, such as en.")
        if f"<|{(code := TO_LANGUAGE_CODE.get(name, name))}|>" not in self._whisper.lang_to_id:
            hint = kit.did_you_mean(name, [*LANGUAGES, *TO_LANGUAGE_CODE])
            raise Refusal(f"options.language is {asked!r}, which the model does not know.{hint}")
        return str(code)

    def load_tokenizer(self) -> Any:
        if not self.is_whisper:
            return super().load_tokenizer()
        chosen: Any = {
            "language": self.language,
            "task": self.language and self.options.task,
            "predict_timestamps": False,
        }
        return self.files.holding("tokenizer_config.json").load(transformers.AutoTokenizer, **chosen)

    def configure_generation(self, settings: Any) -> None:
        if self.language:
            settings.language, settings.task, settings.forced_decoder_ids = self.language, self.options.task, None
        if self.is_whisper:  # whose `generate` takes one end token
            settings.eos_token_id, settings.return_timestamps = self.tokenizer.eos_token_id, False

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self.extractor.save_pretrained(folder)

    def cache_key(self) -> Any:
        return [self.config_values(), super().cache_key(), self.extractor.to_dict(), self.language]

    @cached_property
    def max_targets(self) -> int:
        return int(getattr(self.pretrained_config, "max_target_positions", None) or self.max_positions)

    @property
    def new_tokens(self) -> int:
        return min(self.config.data.max_target_length, self.max_targets - 4)  # after Whisper's first four

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        data = self.config.data
        if data.inputs[1:] or data.prefix or data.template:
            raise Refusal("Task speech_seq2seq takes one column of clips as data.input, and no prefix or template.")
        return [[self._clip(row, split)] for row in rows]

    def _clip(self, row: Row, split: Split) -> Encoded:
        rate, window = self.extractor.sampling_rate, getattr(self.extractor, "n_samples", None)
        audio, counts = manifest.clip_of(row, row.path(row.text(self.config.data.inputs[0])), rate)
        if window and len(audio) > window:
            raise BadRow(
                f"has a clip of {len(audio) / rate:.2f} s, but the model hears only {window / rate:g} s. Split it "
                "into several rows, each with its own text, offset and duration."
            )
        if not window and len(audio) < rate // 10:
            raise BadRow(f"has a clip of {len(audio) / rate:.2f} s, too short for the model.")
        frames = (window or len(audio)) * _FRAMES // rate
        if split == "test":
            return Encoded({"audio": audio}, Size(frames, 0, self.new_tokens), counts)
        labels = self._labels(text := row.text(self.target))
        if len(labels) > self.max_targets:
            raise BadRow(f"has a text of {len(labels)} tokens, but the model writes at most {self.max_targets}.")
        if len(labels) > self.new_tokens and split == "eval":
            counts["warning: the text is longer than what is generated. Raise data.max_target_length."] = 1
        fields = {"audio": audio, "labels": np.array(labels, dtype=np.int32), "reference": text}
        return Encoded(fields, Size(frames, len(labels), len(labels)), counts | self.token_counts(labels, False))

    def _labels(self, text: str) -> list[int]:
        """Without the token that the decoder is given first, and with the end token."""
        ids, end = self.tokenizer(text)["input_ids"], self.tokenizer.eos_token_id
        ids = ids[1:] if ids[0] == self.model_config.decoder_start_token_id else ids
        return list(ids if ids[-1:] == [end] else [*ids, end])

    def collate(self, examples: list[Any]) -> Any:
        # Each clip alone, so that its normalisation never sees padding.
        settings = {"sampling_rate": self.extractor.sampling_rate, "return_attention_mask": True}
        clips = [self.extractor(example["audio"], **settings, return_tensors="np") for example in examples]
        return self.batch_of({name: kit.pad([clip[name][0] for clip in clips], 0) for name in clips[0]}, examples)

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        if batch[1] is not None:
            return [self.loss(model, batch)]
        features = next(iter(batch[0].values()))
        start = features.new_full((len(features), 1), self.model_config.decoder_start_token_id).long()
        return [model(**batch[0], decoder_input_ids=start).logits.sum(dim=0)]

    def predict(self, model: Any, batch: Any) -> list[Any]:
        # Otherwise Whisper goes on from a timestamp that it has written, as for a long recording.
        once = {"force_unique_generate_call": True} if self.is_whisper else {}
        rows = self.generate(model, batch[0], self.new_tokens, **once)
        return [self.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in rows]

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        return text_scores.error_rates(list(map(_plain, predictions)), list(map(_plain, dataset.column("reference"))))

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        clip = f"[{len(example['audio']) / self.extractor.sampling_rate:.2f} s of audio]"
        return [(clip, False), (self.tokenizer.decode(example["labels"]), True)]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        return {"prediction": prediction, "target": example["reference"]}


def _plain(text: str) -> str:
    """Letter case and punctuation are not errors."""
    return " ".join(regex.sub(r"\p{P}", " ", regex.sub("['\u2019]", "", text.casefold())).split())
