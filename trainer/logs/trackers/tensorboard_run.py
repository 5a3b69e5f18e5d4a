"""TensorBoard, whose event files go into the run's tensorboard/ folder."""

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from samestep.data.privacy import restrict
from samestep.trainer.logs.trackers.tracker import Tracker


class TensorBoardTracker(Tracker):
    name = "tensorboard"

    def start(self) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(self.folder / self.name))

    def write(self, step: int, when: float, metrics: dict[str, float]) -> None:
        for name, value in metrics.items():
            self._writer.add_scalar(name, value, step, when)
        self._writer.flush()

    def show(self, step: int, samples: list[dict[str, Any]], origins: list[Path]) -> None:
        restrict(self.folder / self.name, origins)
        for at, sample in enumerate(samples):
            for name, value in sample.items():
                if isinstance(value, Image.Image):
                    self._writer.add_image(
                        f"samples/{at}/{name}", np.array(value.convert("RGB")), step, dataformats="HWC"
                    )
                else:  # as a block of code, or it would be read as Markdown
                    self._writer.add_text(f"samples/{at}/{name}", textwrap.indent(str(value), "    "), step)

    def finish(self, has_failed: bool) -> None:
        self._writer.close()
