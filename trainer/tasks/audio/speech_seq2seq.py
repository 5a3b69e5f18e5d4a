"""Speech recognition and translation with an encoder and a decoder, as in Whisper."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import regex
import transformers
from torch import Tensor

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.audio import whisper
from samestep.trainer.tasks.audio.listening import Listening
from samestep.trainer.tasks.text import overlap as text_scores
from samestep.trainer.tasks.text.encoder_decoder import EncoderDecoder
from samestep.trainer.tasks.text.languages import Languages

_MULTILINGUAL = 51865  # tokens, at least
_LANGUAGE_COLUMNS = ("language", "lang", "locale", "source_lang", "source_language", "src_lang")
_FRAMES = 50  # a second, as Whisper's encoder has them


class SpeechSeq2Seq(Listening, EncoderDecoder):
    self_contained = True
    generated_rows = 32
    auto_class = transformers.AutoModelForSpeechSeq2Seq
    metric_names = ("wer", "cer")
    freezes_batch_norm = True

    @dataclass(frozen=True)
    class Options:
        language: str | None = option(
            None, "For a multilingual Whisper: the spoken language, such as `ko`, or the column that has each row's."
        )
        task: Literal["transcribe", "translate"] = option("transcribe", "For Whisper. It translates into English.")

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
    def languages(self) -> Languages | None:
        """Those of a multilingual Whisper. None for any other model."""
        is_large = self.is_whisper and self.pretrained_config.vocab_size >= _MULTILINGUAL
        if not (self.is_whisper and getattr(self._whisper, "is_multilingual", is_large)):
            if self.options.task != "transcribe" or (self.options.language or "en").lower() not in ("en", "english"):
                raise Refusal(f"{self.files.name} has no tokens for options.language and options.task. Remove them.")
            return None
        if not getattr(self._whisper, "lang_to_id", None):
            raise Refusal(
                f"The generation_config.json of {self.files.name} is outdated, and names no languages. Download the "
                "model into a folder, and replace that file by the one of the Whisper that it was trained from."
            )
        codes, saved = whisper.codes_among(self._whisper.lang_to_id), getattr(self._whisper, "language", None)
        return Languages(self, "language", codes, _LANGUAGE_COLUMNS, saved)

    def load_tokenizer(self) -> Any:
        if not self.is_whisper:
            return super().load_tokenizer()
        chosen: Any = {
            "language": self.languages and self.languages.for_all,
            "task": self.languages and self.options.task,
            "predict_timestamps": False,
        }
        return self.files.holding("tokenizer_config.json").load(transformers.AutoTokenizer, **chosen)

    def configure_generation(self, settings: Any) -> None:
        if self.languages:  # with no one language, the export detects each clip's
            settings.language, settings.task = self.languages.for_all, self.options.task
            settings.forced_decoder_ids = None
        if self.is_whisper:  # whose `generate` takes one end token
            settings.eos_token_id, settings.return_timestamps = self.tokenizer.eos_token_id, False

    def cache_key(self) -> Any:
        return [super().cache_key(), self.languages and self.languages.for_all]

    @property
    def new_tokens(self) -> int:
        return min(super().new_tokens, self.max_target_positions - 4)  # after Whisper's first four

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        return [[self._clip(row, split)] for row in rows]

    def _clip(self, row: Row, split: Split) -> Encoded:
        rate, window = self.extractor.sampling_rate, getattr(self.extractor, "n_samples", None)
        clip = self.clip_of(row, self.only_input("clips"))
        audio, counts = clip.fields["audio"], clip.counts
        if window and len(audio) > window:
            raise BadRow(
                f"has a clip of {self.duration(audio)}, but the model hears only {window / rate:g} s. Split it "
                "into several rows, each with its own text, offset and duration."
            )
        if not window and len(audio) < rate // 10:
            raise BadRow(f"has a clip of {self.duration(audio)}, too short for the model.")
        frames = (window or len(audio)) * _FRAMES // rate
        cell = "" if split == "test" else row.text(self.target)
        given = whisper.Transcript.of(cell) if self.is_whisper else whisper.Transcript(self._unmarked(cell), None, None)
        if given.stray:
            fault = f"has <|{given.stray}|> in its text, where a transcript cannot have it. Remove that token."
            counts |= self.leave_out("control_tokens", fault)
        task = str(row.peek("task")).strip().lower()
        if task in whisper.TASKS and task != (given.task or self.options.task):
            fault = f"has the task {task}, which is not options.task. Set that, or start such texts with <|{task}|>."
            counts |= self.leave_out("task", fault)
        language = self.languages.of(row, given.language, counts) if self.languages else None
        fields = {"audio": audio, "language": language or ""}
        if split == "test":
            return Encoded(fields, Size(frames, 0, self.new_tokens), counts, warnings=clip.warnings)
        labels = self._labels(given, language)
        if len(labels) > (most := self.max_target_positions):
            raise BadRow(f"has a text of {len(labels)} tokens, but the model writes at most {most}.")
        warnings = list(clip.warnings)
        if split == "eval" and self.config.data.max_target_length != "auto" and len(labels) > self.new_tokens:
            warnings.append("the text is longer than what is generated. Raise data.max_target_length.")
        fields |= {"labels": np.array(labels, dtype=np.int32), "reference": given.words}
        size = Size(frames, len(labels), len(labels))
        return Encoded(fields, size, counts | self.token_counts(labels, False), len(labels), warnings)

    @cached_property
    def _unmarked(self) -> Callable[[str], str]:
        return kit.without_tokens([self.tokenizer.bos_token, self.tokenizer.eos_token])

    def _labels(self, given: whisper.Transcript, language: str | None) -> list[int]:
        """The labels, without the token that the decoder is given first, and with the end token."""
        tokenizer, end = self.tokenizer, self.tokenizer.eos_token_id
        if self.is_whisper:
            opening = tokenizer.convert_tokens_to_ids(given.opening(language, self.options.task))
            return [*opening, *tokenizer(given.text, add_special_tokens=False)["input_ids"], end]
        ids = tokenizer(given.text)["input_ids"]
        ids = ids[1:] if ids[0] == self.model_config.decoder_start_token_id else ids
        return list(ids if ids[-1:] == [end] else [*ids, end])

    def collate(self, examples: list[Any]) -> Any:
        clips = [self.features(e["audio"], return_attention_mask=True, return_tensors="np") for e in examples]
        inputs = {name: kit.pad([clip[name][0] for clip in clips], 0) for name in clips[0]}
        return *self.batch_of(inputs, examples), [example["language"] for example in examples]

    def raw_outputs(self, model: Any, batch: Any) -> list[Tensor]:
        if batch[1] is not None:
            return [self.loss(model, batch)]
        features = next(iter(batch[0].values()))
        start = features.new_full((len(features), 1), self.model_config.decoder_start_token_id).long()
        return [model(**batch[0], decoder_input_ids=start).logits.sum(dim=0)]

    def predict(self, model: Any, batch: Any) -> list[Any]:
        # Otherwise Whisper goes on from a timestamp that it has written, as for a long recording.
        more: dict[str, Any] = {"force_unique_generate_call": True} if self.is_whisper else {}
        more |= {"language": batch[3]} if self.languages else {}
        rows = self.generate(model, batch[0], self.new_tokens, **more)
        return [self.tokenizer.decode(ids, skip_special_tokens=True).strip() for ids in rows]

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        return text_scores.error_rates(list(map(_plain, predictions)), list(map(_plain, dataset.column("reference"))))

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        clip = f"[{self.duration(example['audio'])} of audio]"
        tokens = self.tokenizer.convert_ids_to_tokens(example["labels"].tolist())  # `decode` would hide timestamps
        return [(clip, False), (self.tokenizer.convert_tokens_to_string(tokens), True)]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        return {"prediction": prediction, "target": example["reference"]}


def _plain(text: str) -> str:
    """Letter case and punctuation are not errors."""
    return " ".join(regex.sub(r"\p{P}", " ", regex.sub("['\u2019]", "", text.casefold())).split())
