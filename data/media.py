"""Decoding audio, video and images."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from samestep.data.row import BadRow

Floats = NDArray[np.float32]
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")


def read_audio(path: Path, rate: int) -> Floats:
    """The mean of the channels, at `rate` samples a second."""
    return _sound(path, rate)[1]


def read_video(path: Path, fps: int, side: int, rate: int) -> tuple[NDArray[np.uint8], Floats]:
    """What is on screen at each tick of `fps`, as frames x side x side x RGB, and the sound from the first tick."""
    sound_start, sound = _sound(path, rate)
    frames: list[Any] = []
    scaler = VideoReformatter()  # PyAV's shared one keeps threads, which a forked process waits for in vain
    with _opened(path, "video") as (container, stream):
        nominal = 1 / float(stream.average_rate or fps)
        start, shown, end = 0.0, None, 0.0
        for frame in container.decode(stream):
            time = end if frame.time is None else frame.time
            start = time if shown is None else start
            frames += [shown] * (round((time - start) * fps) - len(frames))
            shown = scaler.reformat(frame, side, side, "rgb24", interpolation="AREA").to_ndarray()
            end = time + (float(frame.duration * frame.time_base) if frame.duration else nominal)
        if shown is None:
            raise BadRow(f"names {path}, which has no frames.")
        frames += [shown] * (round((end - start) * fps) - len(frames))
    lead = round((sound_start - start) * rate)
    return np.stack(frames or [shown]), np.pad(sound, (lead, 0)) if lead > 0 else sound[-lead:]


def read_image(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.convert("RGB")
    except (OSError, ValueError) as error:
        raise BadRow(f"names {path}, which cannot be decoded: {error}") from None


def _sound(path: Path, rate: int) -> tuple[float, Floats]:
    """When the sound starts, and its samples."""
    resampler, parts, start = av.AudioResampler(format="fltp", rate=rate), [], None
    with _opened(path, "audio") as (container, stream):
        for frame in container.decode(stream):
            start = (frame.time or 0.0) if start is None else start
            parts += [part.to_ndarray().mean(axis=0) for part in resampler.resample(frame)]
        parts += [part.to_ndarray().mean(axis=0) for part in resampler.resample(None)]
    if not parts:
        raise BadRow(f"names {path}, which has no sound.")
    samples = np.concatenate(parts).astype(np.float32)
    if not np.isfinite(samples).all():
        raise BadRow(f"names {path}, which has samples that are not finite.")
    return start or 0.0, samples


@contextlib.contextmanager
def _opened(path: Path, kind: str) -> Iterator[tuple[Any, Any]]:
    try:
        # A playlist in disguise must not make FFmpeg open a connection.
        with av.open(str(path.absolute()), options={"protocol_whitelist": "file"}) as container:
            streams = getattr(container.streams, kind)
            if not streams:
                raise BadRow(f"names {path}, which has no {'sound' if kind == 'audio' else 'picture'}.")
            yield container, streams[0]
    except (av.FFmpegError, ValueError) as error:
        raise BadRow(f"names {path}, which cannot be decoded: {getattr(error, 'strerror', error)}.") from None
