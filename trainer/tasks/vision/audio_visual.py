"""Whether sound and picture are in sync. Rows are frames, and the model takes them five at a time."""

import inspect
import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.audio_utils import mel_filter_bank

from samestep.tasks import BadRow, Encoded, Refusal, Row, Size, Split, TableTask, find_code, option, read_video
from samestep.trainer.tasks.audio.listening import unused_times
from samestep.trainer.tasks.vision.sync_model import AUDIO_FEATURES, GROUP, SyncModel

_RATE, _WINDOW = 16_000, 1024


class AudioVisual(TableTask):
    self_contained = True
    takes_template = False
    group = GROUP
    rows_at_once = 1
    metric_names = ("accuracy",)
    length_unit = "frames"

    @dataclass(frozen=True)
    class Options:
        fps: int = option(25, "Every video is read at this many frames a second.", low=1)
        frame_size: int = option(32, "Frames are resized to a square of this side.", low=8)

    def model(self) -> nn.Module:
        name, settings = self.config.model.name, self.config.model.config
        kind = find_code(name, "model.name") if name else SyncModel
        if kind is None:
            raise Refusal(f"model.name is {name}, but audio_visual takes FILE.py:Class, or null for its own model.")
        try:
            inspect.signature(kind).bind(**settings)
        except TypeError as error:
            raise Refusal(f"model.config does not fit {kind.__name__}: {error}.") from None
        return kind(**settings)

    def blocks(self, model: Any) -> list[nn.Module]:
        return [model.see, model.hear] if isinstance(model, SyncModel) else super().blocks(model)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        if config.data.stream:
            raise Refusal("Task audio_visual makes its examples from whole videos, so it cannot take data.stream.")

    def load_example(self, stored: Any, index: int, split: Split) -> dict[str, Any]:
        """A frame with the sound of another time in the same video too.

        Sound from other rows would make the cut matter.
        """
        example: dict[str, Any] = stored(index)
        if split == "test":
            return example
        start, last = example["at"] // GROUP * GROUP, example["count"] - GROUP
        before, after = range(start - GROUP + 1), range(start + GROUP, last + 1)
        # `random` is seeded by group and epoch, so the five rows agree.
        pick = random.randrange(len(before) + len(after))
        other = before[pick] if pick < len(before) else after[pick - len(before)]
        return example | {"shifted": stored(index + other - start)["audio"]}

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        return [self._video(row, split) for row in rows]

    def _video(self, row: Row, split: Split) -> list[Encoded]:
        path = row.path(row.text(self.config.data.inputs[0]))
        frames, sound = read_video(path, self.options.fps, self.options.frame_size, _RATE)
        count, least = len(frames) // GROUP * GROUP, GROUP if split == "test" else 2 * GROUP
        if count < least:
            raise BadRow(f"names {path}, which has {len(frames)} frames. It needs at least {least}.")
        audio, times = _log_mel(sound, count, self.options.fps), unused_times(self, row, len(sound) / _RATE, _RATE)
        return [
            Encoded(
                {"frame": frames[at], "audio": audio[at], "at": at, "count": count},
                # A group has two loss terms, for its own sound and for the shifted one.
                Size(terms=0 if at % GROUP else 2),
                {} if at else {"frames left over at the ends of videos": len(frames) - count} | times,
            )
            for at in range(count)
        ]

    def collate(self, examples: list[Any]) -> Any:
        names = examples[0].keys() & {"frame", "audio", "shifted"}
        return {name: torch.from_numpy(np.stack([example[name] for example in examples])) for name in sorted(names)}

    def loss(self, model: Any, batch: Any) -> Tensor:
        return self.evaluate(model, batch)[0]

    def evaluate(self, model: Any, batch: Any) -> tuple[Tensor, Tensor]:
        frames = _pixels(batch)
        own, shifted = model(torch.cat([frames, frames]), torch.cat([batch["audio"], batch["shifted"]])).view(2, -1)
        return F.softplus(-own.float()).sum() + F.softplus(shifted.float()).sum(), (own - shifted).sign()

    def predict(self, model: Any, batch: Any) -> Tensor:
        return torch.sigmoid(model(_pixels(batch), batch["audio"]).float().view(-1))

    def metrics(self, predictions: list[Any], dataset: Any) -> dict[str, float]:
        """How often a group's own sound scores above the shifted one. A tie counts half."""
        return {"accuracy": (float(np.mean(predictions)) + 1) / 2}


def _pixels(batch: Any) -> Tensor:
    pixels: Tensor = batch["frame"].permute(0, 3, 1, 2) / 127.5 - 1
    return pixels


def _log_mel(sound: Any, frames: int, fps: int) -> Any:
    """The spectrum of the 64 ms around the middle of each frame."""
    starts = np.round((np.arange(frames) + 0.5) * _RATE / fps).astype(int)
    padded = np.pad(sound, (_WINDOW // 2, max(starts[-1] + _WINDOW - len(sound), 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW)[starts] * np.hanning(_WINDOW)
    filters = mel_filter_bank(_WINDOW // 2 + 1, AUDIO_FEATURES, 0, _RATE / 2, _RATE, mel_scale="slaney")
    return (np.log10(np.abs(np.fft.rfft(windows)) ** 2 @ filters + 1e-6) / 3).astype(np.float32)
