"""A causal language model over text and image tokens.

Without a template, a row becomes `INPUT INPUT ... \\n ANSWER END`, and an image `<image> CODES </image>`.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from samestep.tasks import (
    BadRow,
    Encoded,
    Pretrained,
    Refusal,
    Row,
    Split,
    find_code,
    option,
    read_image,
    without_tokens,
)
from samestep.trainer.tasks.text.causal_lm import CausalLM
from samestep.trainer.tasks.vision.image_codes import ImageTokenizer, PatchCodebook, PretrainedVQ, encode_all

_CODEBOOK = "codebook.npy"
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")


class Part(NamedTuple):
    ids: list[int]
    is_image: bool


class ImageLM(CausalLM):
    self_contained = True
    refills_slots, generated_rows = False, 0
    rows_at_once = 64
    config_keys = ("image_token_offset",)

    @dataclass(frozen=True)
    class Options:
        tokenizer: str = option("patches", "`patches`, a pretrained VQ model, or your own as `FILE.py:Class`.")
        markers: list[str] = option(["<image>", "</image>"], "The tokens before and after an image's codes.")
        image_size: int = option(32, "Images are resized to a square of this side.", low=1)
        patch_size: int = option(4, "For `patches`: the side of one patch.", low=1)
        codes: int = option(512, "For `patches`: the size of the codebook.", low=2)

    @cached_property
    def tokenizer(self) -> Any:
        tokenizer = super().tokenizer
        if len(set(self.options.markers)) != 2:
            raise Refusal(
                f"options.markers is {self.options.markers}, but takes two tokens: before an image, and after it."
            )
        tokenizer.add_tokens(self.options.markers, special_tokens=True)  # one that it has keeps its id
        return tokenizer

    @cached_property
    def marks(self) -> list[int]:
        return list(self.tokenizer.convert_tokens_to_ids(self.options.markers))

    @cached_property
    def codec(self) -> ImageTokenizer:
        name, side = self.options.tokenizer, self.options.image_size
        if kind := find_code(name, "options.tokenizer"):
            return kind()  # type: ignore[no-any-return]
        return PatchCodebook(self._codebook(), side) if name == "patches" else PretrainedVQ(name, side)

    def fetch_files(self, splits: Sequence[Split]) -> None:
        super().fetch_files(splits)
        if self.options.tokenizer != "patches" and not find_code(self.options.tokenizer, "options.tokenizer"):
            PretrainedVQ.folder(self.options.tokenizer)

    def _codebook(self) -> Any:
        """The one that the model was trained with, if there is one: a new fit could number patches otherwise."""
        options, seed = self.options, self.config.seed
        if options.image_size % options.patch_size:
            raise Refusal(f"options.patch_size ({options.patch_size}) must divide image_size ({options.image_size}).")
        if (file := self.files.holding(_CODEBOOK).folder() / _CODEBOOK).exists():
            return np.load(file)

        def fit() -> Any:
            sizes = options.image_size, options.patch_size, options.codes
            return PatchCodebook.fit(self._training_images(), *sizes, seed).tolist()

        return np.array(self.remember("train", [_CODEBOOK, seed], fit), dtype=np.uint8)

    def _training_images(self) -> Iterator[Image.Image]:
        for row in self.rows("train"):
            with contextlib.suppress(BadRow):  # encoding names these rows later
                cells = _cells(row, [*self.config.data.inputs, self.target])
                yield from [self._image(row.path(cell)) for cell in cells if _names_image(cell)]

    def _image(self, path: Path) -> Image.Image:
        return read_image(path, self.config.data.pixel_range)

    @property
    def offset(self) -> int:
        """The token of code 0."""
        return int(self.model_config.image_token_offset)

    def configure(self, config: Any) -> None:
        if not hasattr(config, "image_token_offset"):
            self._check_no_own_codes(config)
            config.image_token_offset = max(len(self.tokenizer), config.vocab_size)
            config.vocab_size = config.image_token_offset + self.codec.vocab_size
            return
        if (
            type(offset := config.image_token_offset) is not int
            or not 0 <= offset <= config.vocab_size - self.codec.vocab_size
        ):
            raise Refusal(
                f"image_token_offset is {offset!r}, but {self.codec.vocab_size} codes from there do not fit into the "
                f"model's {config.vocab_size} tokens. Check model.config.image_token_offset and the visual tokenizer."
            )
        codes, tokenizer = range(offset, offset + self.codec.vocab_size), self.tokenizer
        reserved = {*self.marks, *(getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad", "unk"))}
        ordinary = set(tokenizer.get_vocab().values()) - tokenizer.added_tokens_decoder.keys()
        if taken := sorted((reserved | ordinary).intersection(codes)):
            advice = (
                "Set options.markers to the model's own." if taken[0] in self.marks else "Check image_token_offset."
            )
            raise Refusal(
                f"The image codes have the ids {codes[0]} to {codes[-1]}, but {taken[0]} is the token "
                f"{tokenizer.convert_ids_to_tokens(taken[0])!r}. {advice}"
            )
        config.vocab_size = max(config.vocab_size, max(self.marks) + 1)

    def _check_no_own_codes(self, config: Any) -> None:
        spare = config.vocab_size - self.tokenizer.vocab_size
        if spare >= self.codec.vocab_size and "image_codes" not in self.config.model.new_weights:
            raise Refusal(
                f"New, untrained image codes would be added, although the model has {spare} tokens beyond its text. "
                "If those are its image codes, set model.config.image_token_offset to the first. If they are not, set "
                "model.new_weights=[image_codes]."
            )

    def _is_code(self, token: Any) -> Any:
        return (token >= self.offset) & (token < self.offset + self.codec.vocab_size)

    def load_pretrained(self, files: Pretrained, config: Any) -> nn.Module:
        if hasattr(self.pretrained_config, "image_token_offset") or files != self.files:
            return super().load_pretrained(files, config)
        model: Any = super().load_pretrained(files, self.pretrained_config)
        old = model.get_input_embeddings().float().num_embeddings
        model.get_output_embeddings().float()
        model.resize_token_embeddings(config.vocab_size, mean_resizing=False)
        model.config.image_token_offset = self.offset
        # Each new token starts near an old one, so that the model tells them apart from the first step.
        twins = torch.randint(old, (config.vocab_size - old,))
        for layer in model.get_input_embeddings(), model.get_output_embeddings():
            known, new = layer.weight.data[:old], layer.weight.data[old:]
            new.copy_(known[twins] + torch.randn_like(new) * known.std() / 10)
        return model  # type: ignore[no-any-return]

    def trained_in_full(self, model: Any) -> list[str]:
        layers = model.get_input_embeddings(), model.get_output_embeddings()
        return [name for name, module in model.named_modules() if module in layers]

    @cached_property
    def known_tokens(self) -> int:
        return int(self.model_config.vocab_size)

    def cache_key(self) -> Any:
        # A picture through the tokenizer shows when a user's own has been edited.
        probe = self.codec.encode(Image.radial_gradient("L").convert("RGB"))
        book = self.codec.book.tolist() if isinstance(self.codec, PatchCodebook) else None
        return [super().cache_key(), self.offset, list(map(int, probe)), book]

    @property
    def new_tokens(self) -> int:
        return max(super().new_tokens, self.codec.length + 3)

    def encode(self, rows: list[Row], split: Split) -> list[list[Encoded]]:
        columns = [*self.config.data.inputs, *([] if split == "test" else [self.target])]
        paths = [row.path(cell) for row in rows for cell in _cells(row, columns) if _names_image(cell)]
        if is_streamed := self.config.data.stream and split == "train":  # so loader workers run this, without end
            self._seen.clear()
        new = [path for path in dict.fromkeys(paths) if path not in self._seen]
        self._encode_images(new, may_use_gpu=self.config.device != "cpu" and not is_streamed)
        return [[self._example(row, split)] for row in rows]

    def _encode_images(self, paths: list[Path], may_use_gpu: bool) -> None:
        found = encode_all(self.codec, map(self._image, paths), may_use_gpu)
        for path, codes in zip(paths, (np.array(each, dtype=np.int32).reshape(-1) for each in found), strict=True):
            if len(codes) != self.codec.length or codes.min() < 0 or codes.max() >= self.codec.vocab_size:
                raise Refusal(f"options.tokenizer must give `length` codes below `vocab_size`, and did not for {path}.")
            self._seen[path] = codes

    def _example(self, row: Row, split: Split) -> Encoded:
        data = self.config.data
        cells = _cells(row, data.inputs)
        if not cells:
            raise BadRow(f"has nothing in {' or '.join(data.inputs)}.")
        if data.template:
            fit = partial(self._laid_out, row)
        else:
            fit = partial(self._fit, [self._part(row, cell) for cell in ([data.prefix] if data.prefix else []) + cells])
        if split == "test":
            return self.test_example(fit(min(self.max_length, self.max_positions - self.new_tokens))[0])
        answer = self._part(row, row.text(self.target))
        ids = answer.ids + self.end
        # An image answer is whole. A text answer gives way to the input's images, and shares with its text.
        images = len(fit(self.max_length, text=False)[0])
        reserved = len(ids) if answer.is_image else max(min(len(ids), (self.max_length - images) // 2), 1)
        prompt, truncated = fit(self.max_length - reserved)
        return self.training_example(prompt + ids, [False] * len(prompt) + [True] * len(ids), truncated=truncated)

    def _part(self, row: Row, cell: str) -> Part:
        if _names_image(cell):
            return Part([self.marks[0], *self._codes(row, cell), self.marks[1]], True)
        encoding = self.tokenizer(self._unmarked(cell), add_special_tokens=False, split_special_tokens=True)
        return Part(self._text(encoding), False)

    @cached_property
    def _unmarked(self) -> Callable[[str], str]:
        return without_tokens([self.tokenizer.bos_token, self.tokenizer.eos_token])

    def _codes(self, row: Row, cell: str) -> list[int]:
        return (self._seen[row.path(cell)] + self.offset).tolist()  # type: ignore[no-any-return]

    def _text(self, encoding: Any) -> list[int]:
        if any(map(self._is_code, ids := encoding["input_ids"])):
            raise BadRow("has text that spells out the token of an image code.")
        return list(ids)

    def _laid_out(self, row: Row, room: int, *, text: bool = True) -> tuple[list[int], bool]:
        """The template in `room` tokens, and whether a cell was truncated for that. It is tokenized as one text."""
        data, marks = self.config.data, self.options.markers
        cells = {name: [cell for cell in _cells(row, [name]) if text or _names_image(cell)] for name in data.inputs}
        images = [cell for _, column in data.layout if column for cell in cells[column] if _names_image(cell)]
        texts = {
            column: "".join("".join(marks) if _names_image(cell) else self._unmarked(cell) for cell in cells[column])
            for column in cells
        }
        shortenable = [column for column in cells if not any(map(_names_image, cells[column]))]
        truncated = False
        while True:
            whole = data.prefix + "".join(piece + (texts[column] if column else "") for piece, column in data.layout)
            ids = self._text(self.tokenizer(whole, add_special_tokens=False))
            ids = ids if ids[: len(self.start)] == self.start else self.start + ids
            if not ids.count(self.marks[0]) == ids.count(self.marks[1]) == len(images):
                raise BadRow(
                    f"has {' or '.join(marks)} in its text or in data.template. Write {{COLUMN}} for an image."
                )
            if (excess := len(ids) + len(images) * self.codec.length - room) <= 0:
                break
            if not texts.get(longest := max(shortenable, key=lambda column: len(texts[column]), default="")):
                raise _too_long(excess, self.max_length)
            texts[longest], truncated = (
                self.decode_all(self.tokens([texts[longest]])[0][:-excess])[: len(texts[longest]) - 1],
                True,
            )
        codes = (self._codes(row, cell) for cell in images)
        pieces = ([token, *next(codes)] if token == self.marks[0] else [token] for token in ids)
        return list(itertools.chain(*pieces)), truncated

    @cached_property
    def _seen(self) -> dict[Path, Any]:
        return {}

    def _fit(self, parts: list[Part], room: int, *, text: bool = True) -> tuple[list[int], bool]:
        """The prompt in `room` tokens, and whether it was truncated. Only text ever is."""
        newline = self.tokens(["\n"])[0]
        spare = room - len(self.start) - len(newline) - sum(len(part.ids) for part in parts if part.is_image)
        if spare < 0:
            raise _too_long(-spare, self.max_length)
        ids = list(self.start)
        for part in parts:
            kept = part.ids if part.is_image else part.ids[: spare if text else 0]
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
        allowed = (token < len(self.tokenizer)) & ~self._is_code(token) & (token != end)
        if done:
            closing = end if done == self.codec.length + 1 else self.end[0]
            in_image = self._is_code(token) if done <= self.codec.length else token == closing
            allowed = torch.where(answer[:, :1] == begin, in_image, allowed & (token != begin))
        return scores.masked_fill(~allowed, -torch.inf)

    def _answer(self, ids: list[int]) -> Any:
        if ids[:1] == self.marks[:1]:
            return self.codec.decode([token - self.offset for token in ids[1 : 1 + self.codec.length]])
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    def decode_all(self, ids: list[int]) -> str:
        runs = [(is_code, list(run)) for is_code, run in itertools.groupby(ids, self._is_code)]
        plain = super().decode_all
        shown = (
            f"[{len(run)} codes, ids {min(run)} to {max(run)}]" if is_code else plain(run) for is_code, run in runs
        )
        return "".join(shown)

    def preview_sample(self, model: Any, example: Any, prediction: Any) -> dict[str, Any]:
        prompt = self.question(example)
        (prediction,) = self.predict(model, self.prompt_batch(model, example))
        text = self.tokenizer.decode([token for token in prompt if not self._is_code(token)], skip_special_tokens=True)
        shown = self._answer(prompt[prompt.index(self.marks[0]) :]) if self.marks[0] in prompt else ""
        target = self._answer(example["labels"][len(prompt) - 1 :].tolist())
        return {"instruction": text.strip(), "input": shown, "prediction": prediction, "target": target}

    def save_preprocessing(self, folder: Path) -> None:
        super().save_preprocessing(folder)
        if isinstance(self.codec, PatchCodebook):
            np.save(folder / _CODEBOOK, self.codec.book)


def _too_long(excess: int, most: int) -> BadRow:
    return BadRow(
        f"is {excess} tokens too long even without its text, and an image is never truncated. "
        f"Raise data.max_length ({most}) or lower options.image_size."
    )


def _cells(row: Row, columns: list[str]) -> list[str]:
    """The cells that are not empty. One may hold a list, such as of several images."""
    values = [value if isinstance(value := row.value(c), list) else [row.text(c, optional=True)] for c in columns]
    return [str(cell) for cells in values for cell in cells if str(cell or "").strip()]


def _names_image(cell: str) -> bool:
    return cell.strip().strip('"').lower().endswith(_IMAGE_SUFFIXES)
