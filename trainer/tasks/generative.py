"""What the tasks that predict tokens share."""

from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from samestep.configs import Split
from samestep.data.readers.row import Row
from samestep.data.sources.prepared import Prepared
from samestep.data.sources.stream import StreamedTable
from samestep.trainer.models import families, packed_t5
from samestep.trainer.models.generation import Generation, generation_bytes
from samestep.trainer.tasks.hugging_face import HuggingFaceTask


class GenerativeTask(HuggingFaceTask):
    _has_task_head = False

    def _note_rows(self, split: Split, dataset: Prepared | StreamedTable) -> None:
        super()._note_rows(split, dataset)
        if self.config.data.max_target_length == "auto" and split != "test":
            self._generation.make_room(dataset.longest_answer)

    @cached_property
    def max_target_positions(self) -> int:
        """The longest sequence that the model's decoder takes."""
        return families.max_positions(self.pretrained_config, "decoder")

    @property
    def new_tokens(self) -> int:
        """The most that are generated for a row."""
        asked = self.config.data.max_target_length
        return self._generation.room if asked == "auto" else asked

    def _key(self, split: Split) -> Any:
        return [super()._key(split), self.new_tokens if split == "test" else None]

    @property
    def text_columns(self) -> list[str]:
        """Those of the inputs that make the prompt."""
        return self.config.data.inputs

    def prompt(self, row: Row) -> str:
        """`data.prefix`, and then `data.template` filled in, or else the input cells, one to a line."""
        data = self.config.data
        cells = row.joined(self.text_columns)  # at least one has to hold something
        pieces = (text + (self.bare(row.text(column, optional=True)) if column else "") for text, column in data.layout)
        return self.prefixed(data.prefix, "".join(pieces) if data.template else cells)

    def configure_generation(self, settings: Any) -> None:
        """Make generation start and stop as training teaches. It holds for metrics, predictions and the export."""

    @cached_property
    def _generation(self) -> Generation:
        generation = Generation(self.files, self.model_config, self.tokenizer, self.config.eval.beams)
        self.configure_generation(generation.settings)
        return generation

    @property
    def stop_tokens(self) -> list[int]:
        """Those at which generation ends."""
        return self._generation.stop_tokens

    def generate(self, model: Any, inputs: dict[str, Any], most: int, **more: Any) -> list[list[int]]:
        """Each row's new tokens, up to its first end token."""
        return self._generation.new_tokens(model, inputs, most, **more)

    def packed_with_targets(self, inputs: dict[str, Any], is_target: Tensor) -> dict[str, Any]:
        """`packed` for T5's encoder and decoder. The decoder's rows end with at least one column of padding."""
        return packed_t5.with_packings(inputs, is_target.sum(dim=1), is_target.shape[1])

    def generation_bytes(self, rows: int, length: int, split: Split) -> int:
        if split == "eval" and not self.capabilities.predicts_in_eval:
            return 0
        tokens = length + (self.new_tokens if split == "eval" else 0)
        return generation_bytes(self.model_config, rows, tokens, self.config.eval.beams)

    def raw_outputs(self, model: Any, inputs: Any) -> list[Tensor]:
        return self._generation.first_logits(model, inputs)

    def export(self, model: Any, folder: Path) -> None:
        model.generation_config = transformers.GenerationConfig()  # transformers refuses to save many published ones
        super().export(model, folder)
        self._generation.save(folder)

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self._generation.save(folder)
