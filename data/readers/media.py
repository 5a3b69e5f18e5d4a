"""Decoding audio, video and images. PyAV is imported on use, so that images load without it."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from samestep.data.readers.row import BadRow

Floats = NDArray[np.float32]
MOST_PIXELS = 150_000_000
MOST_SECONDS = 3600
_WARM_UP = 1.0  # seconds. A compressed frame depends on those before it
_WHITE = 2**16 - 1
_FOURTEEN_BITS = 2**14  # sensors of up to so many values are stored in 16 bits, and nothing need say so


def read_audio(path: Path, rate: int, offset: float = 0.0, duration: float | None = None) -> Floats:
    """The mean of the channels, at `rate` samples a second. `offset` and `duration` choose a segment, in seconds."""
    if not offset and duration is None:
        return _sound(path, rate)[1]
    import av

    samples, own_rate = _segment(path, offset, MOST_SECONDS + 1 if duration is None else duration)
    _check_length(path, len(samples) / own_rate)
    if not len(samples):
        raise BadRow(f"names {path}, which ends before the offset of {offset:g} s.")
    frame = av.AudioFrame.from_ndarray(samples[None], format="fltp", layout="mono")
    frame.sample_rate, resampler = own_rate, av.AudioResampler(format="fltp", rate=rate)
    return _joined(path, [part.to_ndarray()[0] for part in [*resampler.resample(frame), *resampler.resample(None)]])


def _segment(path: Path, offset: float, duration: float) -> tuple[Floats, int]:
    """A part of a recording, at the file's own rate.

    Only the segment is decoded, so the recording may have any length.
    """
    import av

    as_floats, parts, first = av.AudioResampler(format="fltp"), [np.zeros(0, np.float32)], None
    with _opened(path, "audio", whole=False) as (container, stream):
        rate, origin = stream.rate, float((stream.start_time or 0) * stream.time_base)
        start, count = round(offset * rate), round(duration * rate)
        if offset > _WARM_UP:
            container.seek(int((origin + offset - _WARM_UP) / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            if first is None:
                first = position = round((frame.time - origin) * rate) if offset > _WARM_UP else 0
            parts += [part.to_ndarray().mean(axis=0) for part in as_floats.resample(frame)]
            if (position := position + frame.samples) >= start + count:
                break
    skipped = max(start - (first or 0), 0)
    return np.concatenate(parts)[skipped : skipped + count].astype(np.float32), rate


def read_video(path: Path, fps: int, side: int, rate: int) -> tuple[NDArray[np.uint8], Floats]:
    """What is on screen at each tick of `fps`, as frames x side x side x RGB, and the sound from the first tick."""
    from av.video.reformatter import VideoReformatter

    sound_start, sound = _sound(path, rate)
    frames: list[Any] = []
    scaler = VideoReformatter()  # PyAV's shared one keeps threads, which a forked process waits for in vain
    with _opened(path, "video") as (container, stream):
        nominal = 1 / float(stream.average_rate or fps)
        start, shown, end = 0.0, None, 0.0
        for frame in container.decode(stream):
            time = end if frame.time is None else frame.time
            start = time if shown is None else start
            _check_length(path, time - start)
            frames += [shown] * (round((time - start) * fps) - len(frames))
            pixels = scaler.reformat(frame, side, side, "rgb24", interpolation="AREA").to_ndarray()
            shown = np.rot90(pixels, round(frame.rotation / 90))  # as a phone was held
            end = time + (float(frame.duration * frame.time_base) if frame.duration else nominal)
        if shown is None:
            raise BadRow(f"names {path}, which has no frames.")
        _check_length(path, end - start)
        frames += [shown] * (round((end - start) * fps) - len(frames))
    _check_length(path, abs(sound_start - start))
    lead = round((sound_start - start) * rate)
    return np.stack(frames or [shown]), np.pad(sound, (lead, 0)) if lead > 0 else sound[-lead:]


def read_image(path: Path | IO[bytes], pixel_range: Sequence[float] = ()) -> Image.Image:
    """An image in RGB as a viewer shows it: upright, and on white where it is transparent.

    `pixel_range` has the values of black and of white, for an image of more than 8 bits that does not state them.
    """
    name = "an embedded image" if isinstance(path, io.BytesIO) else path
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as stored:
            if stored.width * stored.height > MOST_PIXELS:
                raise Image.DecompressionBombError
            image = ImageOps.exif_transpose(in_8_bits(stored, pixel_range))
            if image.has_transparency_data:
                image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert("RGB")
    except Image.DecompressionBombError:
        raise BadRow(f"names {name}, which has more than {MOST_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise BadRow(f"names {name}, which cannot be decoded: {error}") from None


def _sound(path: Path, rate: int) -> tuple[float, Floats]:
    """When the sound starts, and its samples."""
    import av

    resampler, parts, start, seconds = av.AudioResampler(format="fltp", rate=rate), [], None, 0.0
    with _opened(path, "audio") as (container, stream):
        for frame in container.decode(stream):
            start = (frame.time or 0.0) if start is None else start
            _check_length(path, seconds := seconds + frame.samples / frame.sample_rate)
            parts += [part.to_ndarray().mean(axis=0) for part in resampler.resample(frame)]
        parts += [part.to_ndarray().mean(axis=0) for part in resampler.resample(None)]
    return start or 0.0, _joined(path, parts)


def _joined(path: Path, parts: list[Any]) -> Floats:
    if not parts:
        raise BadRow(f"names {path}, which has no sound.")
    samples = np.concatenate(parts).astype(np.float32)
    if not np.isfinite(samples).all():
        raise BadRow(f"names {path}, which has samples that are not finite.")
    return samples


def _check_length(path: Path, seconds: float) -> None:
    if seconds > MOST_SECONDS:
        raise BadRow(f"names {path}, which is longer than the limit of {MOST_SECONDS // 60} minutes. Cut it up.")


@contextlib.contextmanager
def _opened(path: Path, kind: str, whole: bool = True) -> Iterator[tuple[Any, Any]]:
    import av

    try:
        # A playlist in disguise must not make FFmpeg open a connection.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container:
            streams = getattr(container.streams, kind)
            if not streams:
                raise BadRow(f"names {path}, which has no {'sound' if kind == 'audio' else 'picture'}.")
            _check_length(path, (container.duration or 0) / av.time_base if whole else 0)
            yield container, streams[0]
    except (av.FFmpegError, ValueError) as error:
        raise BadRow(f"names {path}, which cannot be decoded: {getattr(error, 'strerror', error)}.") from None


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
