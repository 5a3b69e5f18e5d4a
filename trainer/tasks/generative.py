"""What the tasks that predict tokens share."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor

from samestep.compat import of_transformers
from samestep.configs import Split
from samestep.data.readers.row import Row
from samestep.data.sources.prepared import Prepared
from samestep.data.sources.stream import StreamedTable
from samestep.trainer.models import families
from samestep.trainer.tasks.hugging_face import HuggingFaceTask
from samestep.trainer.tasks.task import overrides

_GENERATION = "generation_config.json"
_LEAST_ROOM = 128  # tokens, for a generated answer


class GenerativeTask(HuggingFaceTask):
    def dataset(self, split: Split) -> Any:
        dataset = super().dataset(split)
        if self.config.data.max_target_length != "auto" or split == "test":
            return dataset
        if isinstance(dataset, StreamedTable):
            self._make_room(max((example.answer for example in dataset.some_examples(self.rows_at_once)), default=0))
        elif isinstance(dataset, Prepared):
            self._make_room(dataset.facts["longest_answer"])
        return dataset

    def _make_room(self, answer: int) -> None:
        """The run's files and its export keep the length, so that `predict` needs no training rows."""
        if answer > self._answer_room:
            self._published_generation.longest_answer = answer

    @property
    def _answer_room(self) -> int:
        return int(getattr(self._published_generation, "longest_answer", _LEAST_ROOM))

    @cached_property
    def max_target_positions(self) -> int:
        """The longest sequence that the model's decoder takes."""
        return families.most(self.pretrained_config, "decoder")

    @property
    def new_tokens(self) -> int:
        """The most that are generated for a row."""
        asked = self.config.data.max_target_length
        return self._answer_room if asked == "auto" else asked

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
    def _published_generation(self) -> Any:
        """The model's own settings for generation, with the tokenizer's end and padding tokens. They are exported."""
        try:
            settings = transformers.GenerationConfig.from_pretrained(self.files.holding(_GENERATION).folder())
        except OSError:
            settings = transformers.GenerationConfig.from_model_config(self.model_config)
        ends = dict.fromkeys([self.tokenizer.eos_token_id, *_end_tokens(settings)])
        settings.eos_token_id = [end for end in ends if end is not None]
        settings.pad_token_id = self.tokenizer.pad_token_id
        of_transformers.mark_as_edited(settings)
        self.configure_generation(settings)
        return settings

    @cached_property
    def _generation(self) -> Any:
        """The same without sampling, for metrics and predictions."""
        settings = copy.deepcopy(self._published_generation)
        settings.do_sample = False
        # A repetition penalty would count the padding, and so depend on a row's neighbours.
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            setattr(settings, name, None)
        return settings

    @property
    def stop_tokens(self) -> list[int]:
        """Those at which generation ends."""
        return [token for token in _end_tokens(self._published_generation) if token is not None]

    def generate(self, model: Any, inputs: dict[str, Any], most: int, **more: Any) -> list[list[int]]:
        """Each row's new tokens, up to its first end token."""
        model.generation_config = self._generation
        output = model.generate(
            **inputs,
            max_new_tokens=most,
            num_beams=self.config.eval.beams,
            num_return_sequences=1,
            use_cache=True,
            **more,
        )
        start = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1]
        ends = set(self.stop_tokens)
        rows = output[:, start:].tolist()
        return [row[: next((at for at, token in enumerate(row) if token in ends), len(row))] for row in rows]

    def generation_bytes(self, rows: int, length: int, split: Split) -> int:
        if split == "eval" and not overrides(self, "metrics"):
            return 0
        config, beams = self.model_config.get_text_config(decoder=True), self.config.eval.beams
        heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        width = heads * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)
        # Keys and values, which a beam search copies as it reorders them, and a few rows of scores.
        tokens = length + (self.new_tokens if split == "eval" else 0)
        cached = 2 * config.num_hidden_layers * width * tokens
        return int(4 * rows * beams * (cached * min(beams, 2) + 4 * config.vocab_size))

    def _head(self, model: Any) -> list[str]:
        return []

    def raw_outputs(self, model: Any, inputs: Any) -> list[Tensor]:
        model.generation_config = self._generation
        lengths = {"min_new_tokens": 2, "max_new_tokens": 2, "num_beams": 1, "num_return_sequences": 1}
        output = model.generate(**inputs, **lengths, use_cache=True, output_logits=True, return_dict_in_generate=True)
        return [logits.sum(dim=0) for logits in output.logits]

    def export(self, model: Any, folder: Path) -> None:
        model.generation_config = transformers.GenerationConfig()  # transformers refuses to save many published ones
        super().export(model, folder)
        self._published_generation.to_json_file(folder / _GENERATION)

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        self._published_generation.to_json_file(folder / _GENERATION)


def _end_tokens(settings: Any) -> list[int | None]:
    return settings.eos_token_id if isinstance(settings.eos_token_id, list) else [settings.eos_token_id]
