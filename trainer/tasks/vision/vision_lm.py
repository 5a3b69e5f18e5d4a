"""Conversations with images, for the vision-language models of transformers, through their own processor."""

import os
import re
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

from samestep import tasks as kit
from samestep.tasks import BadRow, Encoded, Refusal, Row, Size, Split, option
from samestep.trainer.tasks.text import conversation, labels
from samestep.trainer.tasks.text.causal_lm import IGNORE, CausalLM, template_of
from samestep.trainer.tasks.vision import images

_IMAGE_FILE = re.compile(r"\.(jpe?g|png|webp|gif|bmp|tiff?)('\])?$", re.IGNORECASE)


class VisionLM(CausalLM):
    self_contained = True
    refills_slots, generated_rows = False, 0
    auto_class = transformers.AutoModelForImageTextToText
    peft_task = None
    takes_last_token = True  # the processor makes the batch
    chats_only = True
    freezes_batch_norm = True
    rows_at_once = 16

    @dataclass(frozen=True)
    class Options:
        images: str | None = option(None, "The column of a row's image or images. Default: `images` or `image`.")
        processor: dict[str, Any] = option({}, "Overrides for the model's processor, such as the size of its images.")
        chat_template: str | None = option(None, "A Jinja template, or its file, in place of the processor's.")

    @cached_property
    def processor(self) -> Any:
        files = self.files.holding("preprocessor_config.json", "processor_config.json")
        processor = files.load(transformers.AutoProcessor)
        if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
            raise Refusal(f"{self.files.name} has no processor for images and text. Save one into that folder.")
        known = processor.image_processor.to_dict() | processor.to_dict()
        for key in self.options.processor.keys() - known.keys():
            hint = kit.did_you_mean(key, known, "options.processor.")
            raise Refusal(f"options.processor.{key} is not a setting of {type(processor).__name__}.{hint}")
        if self.options.processor:
            processor = files.load(transformers.AutoProcessor, **self.options.processor)
        if self.options.chat_template and not self.restored_from:
            processor.chat_template = template_of(self.options.chat_template)
        return processor

    def load_tokenizer(self) -> Any:
        tokenizer = self.processor.tokenizer
        tokenizer.chat_template = self.processor.chat_template or tokenizer.chat_template
        return tokenizer

    def configure(self, config: Any) -> None:
        if config.is_encoder_decoder:
            raise Refusal(
                f"Task vision_lm takes chat models, and {config.model_type} has an encoder and a decoder. "
                "Choose another model, or write a task of your own."
            )

    def save_preprocessing(self, folder: Path) -> None:
        self.processor.save_pretrained(folder)
        super().save_preprocessing(folder)

    def cache_key(self) -> Any:
        return [super().cache_key(), self.processor.to_dict(), self.processor.image_processor.to_dict()]

    def blocks(self, model: Any) -> list[nn.Module]:
        """The language model's blocks. A row without an image does not go through the others."""
        own = set(model.get_decoder().modules())
        return [block for block in super().blocks(model) if block in own]

    @cached_property
    def _image_columns(self) -> tuple[str, ...]:
        return (self.options.images,) if self.options.images else conversation.IMAGE_COLUMNS

    @property
    def text_columns(self) -> list[str]:
        return [column for column in self.config.data.inputs if column not in self._image_columns]

    def prompt(self, row: Row) -> str:
        data = self.config.data
        if data.template and self.text_columns != data.inputs:
            raise Refusal("data.template names the column of images. Write <image> in its place.")
        return super().prompt(row) if self.text_columns else data.prefix

    def _image_cells(self, row: Row) -> list[str]:
        if self.options.images or self.text_columns != self.config.data.inputs:  # then it has to be there
            row.value(self.options.images or min({*self.config.data.inputs} - {*self.text_columns}))
        cell = next(filter(None, map(row.optional, self._image_columns)), list[str]())
        return cell if isinstance(cell, list) else labels.bracketed(str(cell)) or [cell]

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        return [[self._example(row, split)] for row in rows]

    def _example(self, row: Row, split: Split) -> Encoded:
        given = self.conversation_of(row, split)
        assert given is not None
        chat, files = images.taken_out(given, row, self._image_cells(row), self.config.data.pixel_range)
        if split == "test":
            text = self.chat.question(chat)
            bare, ids = self.tokens([text])[0], self._written_out(text, files)
            _check_room(ids, len(ids), min(self.max_length, self.max_positions - self.new_tokens))
            example = self.test_example(ids)
        else:
            text, bare, learn = self.chat.example(chat)
            answered = chat.messages[: max(at for at, is_learnt in enumerate(chat.learnt) if is_learnt)]
            files = files[: sum(len(conversation.images_of(message)) for message in answered)]
            learn = _carried(bare, learn, ids := self._written_out(text, files))
            images_end = len(ids) - len(os.path.commonprefix([bare[::-1], ids[::-1]]))
            _check_room(ids, learn.index(True, images_end) + 1, self.max_length)
            example = self.training_example(ids, learn)
        example = self.with_notes(example, chat, split)
        counts = example.counts | {"without an image": not files}
        for column in _unused_images(row):
            fault = f"names an image in column {column!r}, which is not used (options.images)."
            counts |= self.leave_out(column, fault)
        again = max(len(ids) - len(bare), 1) if files else 0  # for the part of the model that makes these tokens
        size = Size(example.size.length, example.size.terms, example.size.target_length + again)
        stored = {"images": np.frombuffer(b"".join(files), np.uint8), "bytes": np.array([*map(len, files)], np.int64)}
        return replace(example, fields=example.fields | {"text": text} | stored, size=size, counts=counts)

    def _written_out(self, text: str, files: list[bytes]) -> list[int]:
        """The tokens, with as many for each image as the processor gives it."""
        try:
            return list(self._inputs([{"text": text, "images": files}])["input_ids"][0].tolist())
        except ValueError as error:
            raise BadRow(f"is rejected by the model's processor: {str(error)[:300]}") from None

    def load_example(self, stored: Any, index: int, split: Split) -> dict[str, Any]:
        example = stored(index)
        files = np.split(example["images"], np.cumsum(example["bytes"]))[:-1]
        return dict(example, images=[file.tobytes() for file in files])

    def _decoded(self, content: bytes) -> Any:
        return images.decoded(content, self.config.data.pixel_range)

    def _inputs(self, examples: list[Any], side: str = "right") -> dict[str, Tensor]:
        """The model's inputs, as the processor's own `apply_chat_template` makes them."""
        texts, start = [example["text"] for example in examples], self.tokenizer.bos_token
        pictures = [list(map(self._decoded, example["images"])) for example in examples]
        settings = {"padding": True, "padding_side": side, "return_tensors": "pt"}
        settings |= {"add_special_tokens": False} if start and texts[0].startswith(start) else {}
        return dict(self.processor(text=texts, images=pictures if any(pictures) else None, **settings))

    def shortened(self, example: Any, most: int) -> Any:
        return example  # an image takes all of its tokens

    def collate(self, examples: list[Any]) -> Any:
        if "labels" not in examples[0]:
            return self._inputs(examples, "left")
        labels = kit.pad([example["labels"] for example in examples], IGNORE)
        return _shortened(self._inputs(examples), labels.shape[1]), kit.token_targets(labels)

    def show_example(self, example: Any) -> list[tuple[str, bool]]:
        return [(_without_repeats(text), is_learnt) for text, is_learnt in super().show_example(example)]

    def question_inputs(self, example: Any) -> dict[str, Tensor]:
        return _shortened(self._inputs([example]), len(self.question(example)))

    def question(self, example: Any) -> list[int]:
        """Up to the last answer, which comes after all images."""
        learnt = example["labels"] != IGNORE
        return list(example["ids"][: np.flatnonzero(learnt & ~np.roll(learnt, 1))[-1] + 1].tolist())

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        first = self._decoded(example["images"][0]) if example["images"] else ""
        return {"image": first} | super().preview_sample(model, example, prediction)


def _unused_images(row: Row) -> list[str]:
    """The columns that name an image which the row has not been given."""
    used, others = (
        {Path(cell).name for cell in row.media},
        row.cells.keys() - row.read.keys() - row.read_if_there.keys(),
    )
    cells = {name: cell[0] if isinstance(cell := row.cells[name], list) and cell else cell for name in sorted(others)}
    return [c for c, cell in cells.items() if _IMAGE_FILE.search(str(cell)) and Path(str(cell)).name not in used]


def _check_room(ids: list[int], needed: int, room: int) -> None:
    if needed > room:
        raise BadRow(
            f"has {len(ids)} tokens, of which the first {needed} cannot be cut, but there is room for {room}. "
            "Raise data.max_length, or make images smaller with options.processor."
        )


def _shortened(inputs: dict[str, Any], length: int) -> dict[str, Any]:
    """The first tokens, in each input that has an entry for every token."""
    shape = inputs["input_ids"].shape
    by_token = {name for name in inputs if name.endswith(("_ids", "attention_mask")) and "pixel" not in name}
    return {name: x[:, :length] if name in by_token and x.shape[:2] == shape else x for name, x in inputs.items()}


def _carried(bare: list[int], learn: list[bool], ids: list[int]) -> list[bool]:
    """Which of `ids` are learnt. They are the `bare` tokens with the images written out, so each answer is among them.

    It is found by as much of what precedes it as has stayed the same.
    """
    short, long, carried = "".join(map(chr, bare)), "".join(map(chr, ids)), list[bool]()
    edges = np.flatnonzero(np.diff([False, *learn, False])).tolist()
    for previous, start, end in zip([0, *edges[1::2]], edges[::2], edges[1::2], strict=False):
        lead = start - previous
        while (at := long.find(short[start - lead : end], len(carried))) < 0:
            if not lead:
                raise BadRow("has an answer whose tokens the model's processor changes.")
            lead = lead * 3 // 4
        carried += [False] * (at + lead - len(carried)) + [True] * (end - start)
    return carried + [False] * (len(ids) - len(carried))


def _without_repeats(text: str) -> str:
    return re.sub(r"(<[^<>]+>|\[\w+\])\1{3,}", lambda run: f"{run[1]} x {len(run[0]) // len(run[1])} ", text)
