"""What the tasks share whose rows are clips."""

from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from samestep.tasks import HuggingFaceTask


class Listening(HuggingFaceTask):
    length_unit = "frames"
    rows_at_once = 16

    @cached_property
    def extractor(self) -> Any:
        files = self.files.holding("preprocessor_config.json", "processor_config.json")
        return files.load(transformers.AutoFeatureExtractor)

    @cached_property
    def skeleton(self) -> nn.Module:
        """The model without its weights, which can say how many frames it makes of a clip."""
        with torch.device("meta"):
            return self.without_weights()

    def features(self, audio: Any, **settings: Any) -> Any:
        """The features of one clip alone, so that its normalisation never sees padding."""
        return self.extractor(audio, sampling_rate=self.extractor.sampling_rate, **{"return_tensors": "pt"} | settings)

    def duration(self, audio: Any) -> str:
        return f"{len(audio) / self.extractor.sampling_rate:.2f} s"

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self.extractor.save_pretrained(folder)
