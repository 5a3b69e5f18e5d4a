"""Visual tokenizers. They run once per image, before the model is loaded, and are never trained."""

import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image

from samestep.tasks import Pretrained, Refusal

_MOST_PATCHES = 200_000
_BATCH = 16  # images


class ImageTokenizer(Protocol):
    vocab_size: int  # codes run from 0 to vocab_size - 1
    length: int  # codes per image

    def encode(self, image: Image.Image) -> Sequence[int]: ...
    def decode(self, codes: Sequence[int]) -> Image.Image: ...


def encode_all(codec: ImageTokenizer, images: Iterator[Image.Image], may_use_gpu: bool) -> Sequence[Sequence[int]]:
    """A tokenizer that has `encode_batch` gets the images together, and the GPU if there is one."""
    if not hasattr(codec, "encode_batch"):
        return [codec.encode(image) for image in images]
    kind = torch.accelerator.current_accelerator(check_available=True) if may_use_gpu else None
    device = torch.device("cpu")
    if kind is not None and kind.type != "mps":
        device = torch.device(kind.type, int(os.environ.get("LOCAL_RANK", 0)) % torch.accelerator.device_count())
    # With TF32, a GPU would often choose other codes than a CPU.
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        batches = iter(lambda: list(itertools.islice(images, _BATCH)), [])
        return [codes for batch in batches for codes in codec.encode_batch(batch, device)]


class PatchCodebook:
    """Each square patch becomes the number of the nearest of a few typical ones."""

    def __init__(self, book: Any, side: int) -> None:
        self.book, self.side, self.patch = book, side, book.shape[1]  # codes x patch x patch x RGB
        self.vocab_size, self.length = len(book), (side // self.patch) ** 2

    @staticmethod
    def fit(images: Iterable[Image.Image], side: int, patch: int, codes: int, seed: int) -> Any:
        """The typical patches, by k-means."""
        from sklearn.cluster import MiniBatchKMeans

        parts = [np.zeros((1, patch * patch * 3), dtype=np.uint8)]
        for image in images:
            parts.append(_patches(image, side, patch))
            if len(parts) * len(parts[-1]) > _MOST_PATCHES:
                break
        book = np.unique(patches := np.concatenate(parts), axis=0)
        if len(book) > codes:
            book = MiniBatchKMeans(codes, random_state=seed).fit(patches.astype(np.float32)).cluster_centers_.round()
        return book.astype(np.uint8).reshape(-1, patch, patch, 3)

    def encode(self, image: Image.Image) -> Sequence[int]:
        # Whole numbers in float64 are exact, so every machine picks the same codes.
        book = self.book.reshape(self.vocab_size, -1).astype(np.float64)
        distances = np.square(book).sum(axis=1) - 2 * (_patches(image, self.side, self.patch) @ book.T)
        return distances.argmin(axis=1).tolist()  # type: ignore[no-any-return]

    def decode(self, codes: Sequence[int]) -> Image.Image:
        across = self.side // self.patch
        grid = self.book[list(codes)].reshape(across, across, self.patch, self.patch, 3)
        return Image.fromarray(grid.swapaxes(1, 2).reshape(self.side, self.side, 3))


def _pixels(image: Image.Image, side: int) -> Any:
    return np.array(image.resize((side, side), Image.Resampling.LANCZOS))


def _patches(image: Image.Image, side: int, patch: int) -> Any:
    grid = _pixels(image, side).reshape(side // patch, patch, side // patch, patch, 3)
    return grid.swapaxes(1, 2).reshape(-1, patch * patch * 3)


class PretrainedVQ:
    """A VQModel of the diffusers library, by itself or as the `vqvae` of a pipeline."""

    def __init__(self, name: str, side: int) -> None:
        try:
            from diffusers import VQModel
        except ImportError:
            raise Refusal(f"options.tokenizer is {name}, which needs diffusers: pip install diffusers") from None
        try:
            self.model = VQModel.from_pretrained(self.folder(name)).float()
        except (OSError, ValueError) as error:
            fault = str(error).splitlines()[0]
            raise Refusal(f"options.tokenizer is {name}, which is not a VQ model that loads: {fault}") from None
        self.side, self.across = side, side >> (len(self.model.config.block_out_channels) - 1)
        self.vocab_size, self.length = self.model.config.num_vq_embeddings, self.across**2
        # Models that decode from the codes themselves, such as aMUSEd's, take pixels from 0 to 1.
        self._from_zero = self.model.config.lookup_from_codebook

    @staticmethod
    def folder(name: str) -> Path:
        return Pretrained(name, role="options.tokenizer", subfolders=("", "vqvae")).folder(weights=True)

    def encode(self, image: Image.Image) -> Sequence[int]:
        with torch.no_grad():
            return self.encode_batch([image], torch.device("cpu"))[0]

    def encode_batch(self, images: list[Image.Image], device: torch.device) -> list[list[int]]:
        pixels = torch.from_numpy(np.stack([_pixels(image, self.side) for image in images])).to(device)
        pixels = pixels.permute(0, 3, 1, 2) / 255
        try:
            latents = self.model.to(device).encode(pixels if self._from_zero else pixels * 2 - 1).latents
            return self.model.quantize(latents)[2][2].view(len(images), -1).tolist()  # type: ignore[no-any-return]
        finally:
            self.model.cpu()  # the language model needs the room

    def decode(self, codes: Sequence[int]) -> Image.Image:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            latents = self.model.quantize.get_codebook_entry(torch.tensor(codes), (1, self.across, self.across, -1))
            pixels = self.model.decode(latents).sample[0]
        pixels = (pixels if self._from_zero else pixels / 2 + 0.5).clamp(0, 1)
        return Image.fromarray((pixels * 255).round().byte().permute(1, 2, 0).numpy())
