"""A class, several classes or a number for an image."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import transformers
from torch import nn

from samestep.tasks import Encoded, Row, Size, Split, option
from samestep.trainer.tasks.text.classifier import Classifier, TargetOptions
from samestep.trainer.tasks.vision import images

_AUGMENTATIONS = {"crop": images.cropped, "flip": images.flipped}


class ImageClassification(Classifier):
    self_contained = True
    takes_template = False
    auto_class = transformers.AutoModelForImageClassification
    tokenizer = None
    freezes_batch_norm = True
    rows_at_once = 16

    @dataclass(frozen=True)
    class Options(TargetOptions):
        augment: list[Literal["crop", "flip"]] = option([], "Random changes to each training image, in this order.")

    @cached_property
    def processor(self) -> Any:
        files = self.files.holding("preprocessor_config.json", "processor_config.json")
        return files.load(transformers.AutoImageProcessor)

    def model(self) -> nn.Module:
        model = super().model()
        for name, parameter in model.named_parameters():
            if name.endswith(".mask_token"):  # which served only in pretraining
                parameter.requires_grad_(False)
        return model

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self.processor.save_pretrained(folder)

    def model_key(self) -> str | None:
        key = super().model_key()
        return key and key + self.processor.to_json_string()

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        return [[self._example(row, split)] for row in rows]

    def _example(self, row: Row, split: Split) -> Encoded:
        content = images.checked_content(row.path(row.text(self.only_input("images"))), self.config.data.pixel_range)
        return self.with_target(Encoded({"image": content}, Size()), row, split)

    def load_example(self, stored: Callable[[int], dict[str, Any]], index: int, split: Split) -> dict[str, Any]:
        example = stored(index)
        image = images.decoded(example["image"], self.config.data.pixel_range)
        if split == "train":
            for name in self.options.augment:
                image = _AUGMENTATIONS[name](image)
        return example | {"image": image}

    def collate(self, examples: list[Any]) -> Any:
        inputs = self.processor([example["image"] for example in examples], return_tensors="pt")
        return dict(inputs), self.labels_of(examples)

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        image, shape = example["image"], list(next(iter(self.collate([example])[0].values())).shape[1:])
        described = f"[an image of {image.width} x {image.height} pixels, as a tensor of {shape}]"
        return [(described, False), (str(self.kind.shown(example["label"])), True)]

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        return self.sample(example["image"], example, prediction)
