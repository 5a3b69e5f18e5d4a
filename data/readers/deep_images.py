"""Images with more than 8 bits a channel. Pillow clips grey ones, and keeps only the high byte of colour ones."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import ExifTags, Image, TiffImagePlugin

from samestep.data.readers.row import BadRow

_WHITE = 2**16 - 1
_FOURTEEN_BITS = 2**14  # sensors of up to so many values are stored in 16 bits, and nothing need say so


def in_8_bits(image: Any, pixel_range: Sequence[float]) -> Image.Image:
    """`image` has just been opened."""
    is_grey, stated = image.mode.startswith(("I", "F")), _stated_range(image)
    if not is_grey and not any(";16" in str(tile.args) for tile in image.tile if image.format in ("PNG", "TIFF")):
        return image  # type: ignore[no-any-return]
    pixels = np.asarray(image) if is_grey else _rgba(image)
    shades = pixels if is_grey else pixels[..., :3]
    if not np.isfinite(shades).all():
        raise BadRow("has an image with pixels that are not finite.")
    black, white = stated or pixel_range or _evident_range(shades)
    scaled = ((shades.astype(np.float32) - black) * (255 / (white - black))).round().clip(0, 255)
    if (low := shades.min()) > max(black, white) or shades.max() < min(black, white):
        raise BadRow(f"has an image whose values all lie outside data.pixel_range: {low:g} to {shades.max():g}.")
    narrow = Image.fromarray((scaled if is_grey else np.dstack([scaled, pixels[..., 3] // 257])).astype(np.uint8))
    narrow.getexif()[ExifTags.Base.Orientation] = image.getexif().get(ExifTags.Base.Orientation, 1)
    return narrow


def _rgba(image: Any) -> Any:
    import av

    image.fp.seek(0)
    try:
        with av.open(io.BytesIO(image.fp.read()), format=f"{image.format.lower()}_pipe") as container:
            return next(container.decode(video=0)).to_ndarray(format="rgba64le")  # type: ignore[union-attr]
    except (av.FFmpegError, StopIteration) as error:
        raise ValueError(f"it has 16 bits a colour, in a form that FFmpeg does not read ({error})") from None


def _stated_range(image: Any) -> tuple[float, float] | None:
    """Pillow brings a PGM file's own range to 16 bits, and leaves a 12-bit TIFF file's as it is."""
    if image.format == "PPM" and any(tile.codec_name != "raw" for tile in image.tile) and image.mode == "I":
        return 0, _WHITE
    bits = getattr(image, "tag_v2", {}).get(TiffImagePlugin.BITSPERSAMPLE, (16,))[0]
    return (0, 2**bits - 1) if bits < 16 else None


def _bright(pixels: Any) -> float:
    """The highest value, but for a few hot pixels."""
    return float(np.quantile(pixels[pixels > 0], 0.999, method="lower"))


def _evident_range(pixels: Any) -> tuple[float, float]:
    low, high = pixels.min(), pixels.max()
    if pixels.dtype.kind == "f" and 0 <= low <= high <= 1:
        return 0, 1
    if pixels.dtype.kind != "f" and low >= 0 and high <= _WHITE and (high == 0 or _bright(pixels) >= _FOURTEEN_BITS):
        return 0, _WHITE
    raise BadRow(
        f"has an image of more than 8 bits with values from {low:g} to {high:g}, which leaves open what white is. "
        "Set data.pixel_range to the values of black and white, such as [0,4095] for 12 bits or [0,65535] for 16."
    )
