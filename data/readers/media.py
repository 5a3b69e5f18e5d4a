"""Decoding audio, video and images. PyAV is imported on use, so that images load without it."""

import contextlib
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from samestep.data.readers import deep_images
from samestep.data.readers.row import BadRow

Floats = NDArray[np.float32]
MOST_PIXELS = 150_000_000
MOST_SECONDS = 3600
_WARM_UP = 1.0  # seconds. A compressed frame depends on those before it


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
            image = ImageOps.exif_transpose(deep_images.in_8_bits(stored, pixel_range))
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
