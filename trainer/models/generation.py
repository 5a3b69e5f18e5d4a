"""Generating tokens, with settings that give the same answer to a row whatever its neighbours are."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from samestep.compat import of_transformers
from samestep.trainer.models import decoding
from samestep.trainer.models.encoding import encoding_once, is_sharded
from samestep.trainer.models.files import Pretrained
from samestep.trainer.step.passes import running

_FILE = "generation_config.json"
# Settings whose logits processors hold something for each row, so that none may leave, and the values that are off.
_BY_ROW = {
    "encoder_no_repeat_ngram_size": (None, 0),
    "encoder_repetition_penalty": (None, 1),
    "guidance_scale": (None, 1),
    "watermarking_config": (None,),
}
_LEAST_ROOM = 128  # tokens, for a generated answer


class Generation:
    def __init__(self, files: Pretrained, config: Any, tokenizer: Any, beams: int) -> None:
        self._beams = beams
        try:
            settings = transformers.GenerationConfig.from_pretrained(files.holding(_FILE).folder())
        except OSError:
            settings = transformers.GenerationConfig.from_model_config(config)
        #: The model's own settings, with the tokenizer's end and padding tokens. They are exported.
        self.settings = settings
        ends = dict.fromkeys([tokenizer.eos_token_id, *self.stop_tokens])
        settings.eos_token_id, settings.pad_token_id = [end for end in ends if end is not None], tokenizer.pad_token_id
        of_transformers.mark_as_edited(settings)

    @property
    def stop_tokens(self) -> list[int]:
        ends = self.settings.eos_token_id
        return [end for end in (ends if isinstance(ends, list) else [ends]) if end is not None]

    @property
    def room(self) -> int:
        """The tokens of the longest answer. The settings keep that, so that `predict` needs no training rows."""
        return int(getattr(self.settings, "longest_answer", _LEAST_ROOM))

    def make_room(self, tokens: int) -> None:
        if tokens > self.room:
            self.settings.longest_answer = tokens

    def new_tokens(self, model: Any, inputs: dict[str, Any], most: int, **more: Any) -> list[list[int]]:
        """Each row's, up to its first end token."""
        slots = running().micro.slots
        if (
            slots
            and slots < len(inputs["input_ids"])
            and not (self._beams == 1 and _takes_shortcuts(model, self.settings, inputs))
        ):
            parts = zip(*(each.split(slots) for each in inputs.values()), strict=True)
            batches = (dict(zip(inputs, part, strict=True)) for part in parts)
            return [row for batch in batches for row in self.new_tokens(model, batch, most, **more)]
        output = self._run(model, **inputs, max_new_tokens=most, num_beams=self._beams, **more)
        start, ends = 1 if model.config.is_encoder_decoder else inputs["input_ids"].shape[1], set(self.stop_tokens)
        rows = output[:, start:].tolist()
        return [row[: next((at for at, token in enumerate(row) if token in ends), len(row))] for row in rows]

    def first_logits(self, model: Any, inputs: dict[str, Any]) -> list[Tensor]:
        """The logits of two new tokens, summed over the rows.

        Each row comes twice, and the copy ends after one token. So the checks see rows leave the batch.
        """
        rows, found = len(inputs["input_ids"]), list[Tensor]()

        def note(_: Tensor, scores: Tensor) -> Tensor:
            found.append(scores[-rows:].nan_to_num(0, 0, 0).sum(dim=0))
            return scores

        def ends_copies(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.arange(len(ids), device=ids.device) < len(ids) - rows

        copies = (
            2
            if _takes_shortcuts(model, self.settings, inputs) and inputs.keys() <= {"input_ids", "attention_mask"}
            else 1
        )
        twice = {name: torch.cat([each, each]) if copies > 1 else each for name, each in inputs.items()}
        lengths = {"min_new_tokens": 2, "max_new_tokens": 2, "num_beams": 1}
        with encoding_once(model):
            self._run(model, **twice, **lengths, logits_processor=[note], stopping_criteria=[ends_copies])
        return found

    def _run(self, model: Any, **arguments: Any) -> Any:
        settings = model.generation_config = copy.deepcopy(self.settings)
        settings.do_sample = False
        # A repetition penalty would count the padding, and so depend on a row's neighbours.
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            setattr(settings, name, None)
        if arguments["num_beams"] == 1 and _takes_shortcuts(model, self.settings, arguments):
            arguments["custom_generate"] = decoding.greedy
        return model.generate(**arguments, num_return_sequences=1, use_cache=True)

    def save(self, folder: Path) -> None:
        self.settings.to_json_file(folder / _FILE)


def _takes_shortcuts(model: Any, settings: Any, arguments: dict[str, Any]) -> bool:
    """Sharded ranks have to make the same calls. A few models have a `generate` of their own, as Whisper does."""
    is_usual = type(model).generate is transformers.GenerationMixin.generate and "input_ids" in arguments
    is_usual |= arguments.get("force_unique_generate_call", False)  # with which Whisper's calls the usual one, once
    is_usual &= all(getattr(settings, name, None) in off for name, off in _BY_ROW.items())
    return is_usual and not running().micro.unoptimised and not is_sharded(model)


def generation_bytes(config: Any, rows: int, tokens: int, beams: int) -> int:
    """Keys and values, and a few rows of scores. A beam search copies the first, and greedy decoding keeps room."""
    config = config.get_text_config(decoder=True)
    columns = 2 * tokens if beams > 1 else (tokens + 2 * decoding.ROOM) * (1 + 1 / decoding.BEGINNING)
    if heads := getattr(config, "num_attention_heads", None):
        head = getattr(config, "head_dim", None) or config.hidden_size // heads
        width = head * (getattr(config, "num_key_value_heads", None) or heads)
    else:  # a recurrent model's state does not grow
        width, columns = config.hidden_size, 2 * getattr(config, "state_size", 4)
    return int(4 * rows * beams * (2 * config.num_hidden_layers * width * columns + 4 * config.vocab_size))
