"""A causal language model over text and image tokens.

A row becomes `INPUT INPUT ... \\n ANSWER END`, and an image `<image> CODES </image>`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from samestep.configs.errors import Refusal
from samestep.configs.schema import Split, setting
from samestep.configs.user_code import find_code, names_code
from samestep.data import cache
from samestep.data.media import IMAGE_SUFFIXES, read_image
from samestep.data.prepare import Encoded
from samestep.data.row import BadRow, Row, checked
from samestep.trainer.checkpoint.manifest import base_folder
from samestep.trainer.tasks.causal_lm import CausalLM
from samestep.trainer.tasks.image_codes import ImageTokenizer, PatchCodebook, PretrainedVQ
from samestep.trainer.tasks.loading import Pretrained
from samestep.trainer.tasks.pretrained import embedding_layers

_MARKS = ["<image>", "</image>"]
_CODEBOOK = "codebook.npy"


class Part(NamedTuple):
    ids: list[int]
    is_image: bool


class ImageLM(CausalLM):
    chunk = 64

    @dataclass(frozen=True)
    class Options:
        tokenizer: str = setting("patches", "`patches`, a pretrained VQ model, or your own as `FILE.py:Class`.")
        image_size: int = setting(32, "Images are resized to a square of this side.", low=1)
        patch_size: int = setting(4, "For `patches`: the side of one patch.", low=1)
        codes: int = setting(512, "For `patches`: the size of the codebook.", low=2)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = super().tokenizer
        tokenizer.add_tokens(_MARKS, special_tokens=True)
        return tokenizer

    @cached_property
    def marks(self) -> list[int]:
        return list(self.tokenizer.convert_tokens_to_ids(_MARKS))

    @cached_property
    def codec(self) -> ImageTokenizer:
        name, side = self.options.tokenizer, self.options.image_size
        if names_code(name):
            return find_code(name, "options.tokenizer")()  # type: ignore[no-any-return]
        return PatchCodebook(self._codebook(), side) if name == "patches" else PretrainedVQ(name, side)

    def _download(self, splits: Sequence[Split]) -> None:
        super()._download(splits)
        if self.options.tokenizer != "patches" and not names_code(self.options.tokenizer):
            PretrainedVQ.folder(self.options.tokenizer)

    def _codebook(self) -> Any:
        """The one that the model was trained with, if there is one: a new fit could number patches otherwise."""
        options, run = self.options, Path(self.config.run.dir).expanduser()
        if options.image_size % options.patch_size:
            raise Refusal(f"options.patch_size ({options.patch_size}) must divide image_size ({options.image_size}).")
        for folder in (self.source.holding(_CODEBOOK).folder(), base_folder(run)):
            if (folder / _CODEBOOK).exists():
                return np.load(folder / _CODEBOOK)

        def fit(folder: Path) -> None:
            sizes = options.image_size, options.patch_size, options.codes
            np.save(folder / _CODEBOOK, PatchCodebook.fit(self._training_images(), *sizes, self.config.seed))

        return np.load(cache.entry([self._key("train"), self.config.seed, _CODEBOOK], fit) / _CODEBOOK)

    def _training_images(self) -> Iterator[Image.Image]:
        for row in self.rows("train"):
            with contextlib.suppress(BadRow):  # encoding names these rows later
                cells = _cells(row, [*self.config.data.inputs, self.target])
                yield from [read_image(row.path(cell)) for cell in cells if _names_image(cell)]

    @property
    def offset(self) -> int:
        """The token of code 0."""
        return int(self.model_config.image_token_offset)

    def configure(self, config: Any) -> None:
        if not hasattr(config, "image_token_offset"):
            config.image_token_offset = max(len(self.tokenizer), config.vocab_size)
            config.vocab_size = config.image_token_offset + self.codec.vocab_size

    def pretrained(self, source: Pretrained, config: Any) -> nn.Module:
        if hasattr(self.given_config, "image_token_offset") or source != self.source:
            return super().pretrained(source, config)
        model: Any = super().pretrained(source, self.given_config)
        old = model.get_input_embeddings().num_embeddings
        model.resize_token_embeddings(config.vocab_size, mean_resizing=False)
        model.config.image_token_offset = self.offset
        # Each new token starts near an old one, so that the model tells them apart from the first step.
        twins = torch.randint(old, (config.vocab_size - old,))
        for layer in model.get_input_embeddings(), model.get_output_embeddings():
            known, new = layer.weight.data[:old], layer.weight.data[old:]
            new.copy_(known[twins] + torch.randn_like(new) * known.std() / 10)
        return model  # type: ignore[no-any-return]

    def whole_modules(self, model: Any) -> list[str]:
        return embedding_layers(model)

    @cached_property
    def _first_added(self) -> int:
        return int(self.model_config.vocab_size)

    def encoding(self) -> Any:
        # A picture through the tokenizer shows when a user's own has been edited.
        probe = self.codec.encode(Image.radial_gradient("L").convert("RGB"))
        book = self.codec.book.tolist() if isinstance(self.codec, PatchCodebook) else None
        return [super().encoding(), self.offset, list(map(int, probe)), book]

    @cached_property
    def new_tokens(self) -> int:
        return max(super().new_tokens, self.codec.length + 3)

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        return [[self._example(row, split)] for row in rows]

    def _example(self, row: Row, split: Split) -> Encoded:
        data = self.config.data
        cells = _cells(row, data.inputs)
        if not cells:
            raise BadRow(f"has nothing in {' or '.join(data.inputs)}.")
        parts = [self._part(row, cell) for cell in ([data.prefix] if data.prefix else []) + cells]
        if split == "test":
            return self.prompt(self._fit(parts, min(self.max_length, self.positions - self.new_tokens))[0])
        answer = self._part(row, row.text(self.target))
        ids = answer.ids + self.end
        # An image answer is whole. A text answer gives way to the input's images, and shares with its text.
        images = len(self._fit(parts, self.max_length, text=False)[0])
        reserved = len(ids) if answer.is_image else max(min(len(ids), (self.max_length - images) // 2), 1)
        prompt, cut = self._fit(parts, self.max_length - reserved)
        return self.lesson(prompt + ids, [False] * len(prompt) + [True] * len(ids), cut=cut)

    def _part(self, row: Row, cell: str) -> Part:
        if not _names_image(cell):
            return Part(self.tokenizer(cell, add_special_tokens=False, split_special_tokens=True)["input_ids"], False)
        codes = self._codes(row.path(cell))
        return Part([self.marks[0], *(self.offset + code for code in codes), self.marks[1]], True)

    @cached_property
    def _seen(self) -> dict[Path, Any]:
        return {}

    def _codes(self, path: Path) -> list[int]:
        if path not in self._seen:
            codes = np.array(self.codec.encode(read_image(path)), dtype=np.int32).reshape(-1)
            if len(codes) != self.codec.length or codes.min() < 0 or codes.max() >= self.codec.vocab_size:
                raise Refusal(f"options.tokenizer must give `length` codes below `vocab_size`, and did not for {path}.")
            self._seen[path] = codes
        return self._seen[path].tolist()  # type: ignore[no-any-return]

    def _fit(self, parts: list[Part], room: int, *, text: bool = True) -> tuple[list[int], bool]:
        """The prompt in `room` tokens, and whether that took a cut. Only text is ever cut."""
        newline = self.tokens(["\n"])[0]
        spare = room - len(self.start) - len(newline) - sum(len(part.ids) for part in parts if part.is_image)
        if spare < 0:
            raise BadRow(
                f"is {-spare} tokens too long even without its text, and an image is never cut. "
                f"Raise data.max_length ({self.max_length}) or lower options.image_size."
            )
        ids = list(self.start)
        for part in parts:
            kept = part.ids if part.is_image else part.ids[: spare * text]
            spare -= 0 if part.is_image else len(kept)
            ids += kept
        return ids + newline, len(ids) - len(self.start) < sum(len(part.ids) for part in parts)

    def predict(self, model: Any, batch: Any) -> list[Any]:
        start = batch["input_ids"].shape[1]
        rule = [lambda ids, scores: self._well_formed(ids[:, start:], scores)]
        return [self._answer(ids) for ids in self.generate(model, batch, self.new_tokens, logits_processor=rule)]

    def _well_formed(self, answer: Tensor, scores: Tensor) -> Tensor:
        """An answer is text, or one whole image."""
        (begin, end), done = self.marks, answer.shape[1]
        token = torch.arange(scores.shape[1], device=scores.device)
        allowed = (token < len(self.tokenizer)) & (token != end)
        if done:
            closing = end if done == self.codec.length + 1 else self.end[0]
            in_image = token >= self.offset if done <= self.codec.length else token == closing
            allowed = torch.where(answer[:, :1] == begin, in_image, allowed & (token != begin))
        return scores.masked_fill(~allowed, -torch.inf)

    def _answer(self, ids: list[int]) -> Any:
        if ids[:1] == self.marks[:1]:
            return self.codec.decode([token - self.offset for token in ids[1 : 1 + self.codec.length]])
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def _try(self, model: Any, batch: Any) -> list[Any]:
        return self.predict(model, batch)

    def _sample(self, example: Any, prediction: Any) -> dict[str, Any]:
        prompt = self._question(example)["ids"].tolist()
        text = self.tokenizer.decode([token for token in prompt if token < self.offset], skip_special_tokens=True)
        shown = self._answer(prompt[prompt.index(self.marks[0]) :]) if self.marks[0] in prompt else ""
        target = self._answer(example["labels"][len(prompt) - 1 :].tolist())
        return {"instruction": text.strip(), "input": shown, "prediction": prediction, "target": target}

    def _describe(self, folder: Path) -> None:
        super()._describe(folder)
        if isinstance(self.codec, PatchCodebook):
            np.save(folder / _CODEBOOK, self.codec.book)


def _cells(row: Row, columns: list[str]) -> list[str]:
    """The cells that are not empty. One may hold a list, such as of several images."""
    values = [value if isinstance(value := row.value(c), list) else [row.text(c, optional=True)] for c in columns]
    return [checked(str(cell), columns[0]) for cells in values for cell in cells if str(cell or "").strip()]


def _names_image(cell: str) -> bool:
    return cell.strip().strip('"').lower().endswith(IMAGE_SUFFIXES)
