"""Images in prepared rows. They are kept as their files have them, and decoded when their step is near."""

import io
import math
import random
from pathlib import Path

from PIL import Image

from samestep.tasks import read_image


def checked_content(path: Path, pixel_range: list[float]) -> bytes:
    read_image(path, pixel_range)
    return path.read_bytes()


def decoded(content: bytes, pixel_range: list[float]) -> Image.Image:
    return read_image(io.BytesIO(content), pixel_range)


def cropped(image: Image.Image) -> Image.Image:
    """A random part with at least half of the area, stretched by at most 4:3 to the size of the whole."""
    area, stretch = random.uniform(0.5, 1), math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))
    width, height = image.width * min((area * stretch) ** 0.5, 1), image.height * min((area / stretch) ** 0.5, 1)
    left, top = random.uniform(0, image.width - width), random.uniform(0, image.height - height)
    box = left, top, min(left + width, image.width), min(top + height, image.height)
    return image.resize(image.size, Image.Resampling.BICUBIC, box)


def flipped(image: Image.Image) -> Image.Image:
    return image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
