"""Images of more than 8 bits show the picture that an 8-bit file of it does, or are refused."""

from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from samestep import Refusal
from samestep.tasks import BadRow, read_image
from samestep.trainer.tasks import create_task
from support import tiny

PICTURE = np.random.default_rng(0).integers(0, 256, (6, 8, 3)).astype(np.uint8)
GREY = PICTURE[..., 0]


def in_colour(name, white):
    encoder = av.CodecContext.create("png" if name.endswith("png") else "tiff", "w")
    frame = av.VideoFrame.from_ndarray((PICTURE / 255 * white).round().astype(np.uint16), format="rgb48le")
    encoder.width, encoder.height, encoder.pix_fmt = 8, 6, "rgb48be" if name.endswith("png") else "rgb48le"
    Path(name).write_bytes(b"".join(map(bytes, [*encoder.encode(frame), *encoder.encode(None)])))
    return name


def in_grey(name, white, dtype=np.uint16):
    pixels = GREY / 255 * white
    Image.fromarray((pixels if dtype is np.float32 else pixels.round()).astype(dtype)).save(name)
    return name


def as_pgm(name, white):
    Path(name).write_bytes(b"P5 8 6 %d\n" % white + (GREY / 255 * white).round().astype(">u2").tobytes())
    return name


@pytest.mark.parametrize(
    ("write", "name", "white", "more", "is_evident"),
    [
        (in_grey, "a.png", 65535, (), True),
        (in_grey, "a.png", 4095, (), False),
        (in_grey, "a.tif", 255, (), False),
        (in_grey, "a.tif", 10**6, (np.int32,), False),
        (in_grey, "a.tif", 1, (np.float32,), True),
        (in_grey, "a.tif", 3000, (np.float32,), False),
        (as_pgm, "a.pgm", 4095, (), True),
        (in_colour, "a.png", 65535, (), True),
        (in_colour, "a.png", 4095, (), False),
        (in_colour, "a.tif", 4095, (), False),
    ],
)
def test_the_picture_is_the_same_however_it_is_stored(write, name, white, more, is_evident):
    path = Path(write(name, white, *more))
    if not is_evident:
        with pytest.raises(BadRow, match="data.pixel_range"):
            read_image(path)
    expected = PICTURE if write is in_colour else np.dstack([GREY] * 3)
    np.testing.assert_array_equal(read_image(path, [0, white]), expected)
    if is_evident:
        np.testing.assert_array_equal(read_image(path), expected)


def test_the_range_reaches_a_task(cases):
    file = tiny.write_table("rows.csv", [{"image": in_grey(f"{name}.png", 4095), "label": name} for name in "ab"])
    settings = f"data={{train: {file}, input: image}}"
    with pytest.raises(Refusal, match=r"rows.csv:2 .*values from 16 to 3870"):
        create_task(cases["image_classification"].config(settings)).dataset("train")
    dataset = create_task(cases["image_classification"].config(settings, "data.pixel_range=[0,4095]")).dataset("train")
    np.testing.assert_array_equal(dataset[0]["image"], np.dstack([GREY] * 3))


def test_a_hot_pixel_does_not_settle_the_range_and_a_wrong_range_is_refused():
    pixels = np.random.default_rng(0).integers(1000, 4096, (64, 64)).astype(np.uint16)
    pixels[0, 0] = 65535
    Image.fromarray(pixels).save("a.png")
    with pytest.raises(BadRow, match="leaves open what white is"):
        read_image(Path("a.png"))
    with pytest.raises(BadRow, match="all lie outside data.pixel_range"):
        read_image(Path("a.png"), [0, 255])
