"""A class, several classes or a number for a clip."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor

from samestep.tasks import BadRow, Encoded, Row, Size, Split
from samestep.trainer.tasks.audio import acoustic
from samestep.trainer.tasks.audio.listening import Listening
from samestep.trainer.tasks.text.classifier import Classifier, TargetOptions

_FRAMES = 100  # a second, of a spectrogram


class AudioClassification(Listening, Classifier):
    auto_class = transformers.AutoModelForAudioClassification
    self_contained = freezes_batch_norm = True
    takes_template = False
    tokenizer = None
    Options = TargetOptions

    @cached_property
    def window(self) -> int | None:
        """The samples that the model hears, if it pads or cuts all clips to one length."""
        frames = getattr(self.extractor, "max_length", None) if hasattr(self.extractor, "num_mel_bins") else None
        return getattr(self.extractor, "n_samples", frames and frames * self.extractor.sampling_rate // _FRAMES)

    @property
    def one_at_a_time(self) -> bool:  # type: ignore[override]
        return not (self.window or acoustic.takes_padding(self.model_config))

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        return [[self.with_target(self._clip(row), row, split)] for row in rows]

    def _clip(self, row: Row) -> Encoded:
        clip = self.clip_of(row, self.only_input("clips"))
        rate = self.extractor.sampling_rate
        samples, length = len(clip.fields["audio"]), f"has a clip of {self.duration(clip.fields['audio'])}"
        if samples < rate // 20:
            raise BadRow(f"{length}, too short for the model.")
        if self.window and samples > self.window:
            clip.counts.update(self.leave_out("long_clips", f"{length}, but the model hears {self.window / rate:g} s."))
        is_counted = acoustic.takes_padding(self.model_config)
        usual = (self.window or samples) * _FRAMES // rate
        frames = acoustic.frames_of(self.skeleton, samples) if is_counted else usual
        return replace(clip, fields=clip.fields | {"frames": frames}, size=Size(frames))

    def collate(self, examples: list[Any]) -> Any:
        clips = [self.features(example["audio"]) for example in examples]
        if not acoustic.takes_padding(self.model_config):
            return {name: torch.cat([clip[name] for clip in clips]) for name in clips[0]}, self.labels_of(examples)
        lengths = [len(example["audio"]) for example in examples], [example["frames"] for example in examples]
        return (acoustic.padded_inputs(clips), *lengths), self.labels_of(examples)

    def logits(self, model: Any, inputs: Any) -> Tensor:
        if isinstance(inputs, dict):
            return super().logits(model, inputs)
        return acoustic.padded_logits(model, *inputs).float()

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        return [(self._described(example), False), (str(self.kind.shown(example["label"])), True)]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        return self.sample(self._described(example), example, prediction)

    def _described(self, example: Any) -> str:
        return f"[{self.duration(example['audio'])} of audio]"
