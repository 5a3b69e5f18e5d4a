"""Images in rows and in conversations. They are kept as their files have them, and decoded when their step is near."""

import base64
import binascii
import io
import math
import random
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from samestep.tasks import BadRow, Row, read_image
from samestep.trainer.tasks.text.conversation import Conversation, Message, is_image

_MARK = "<image>"  # as LLaVA's and ShareGPT's files have it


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


def taken_out(
    chat: Conversation, row: Row, cells: list[str], pixel_range: list[float]
) -> tuple[Conversation, list[bytes]]:
    """The conversation with a bare part in each image's place, and the images' files in order.

    A part may name its own image. The others take the row's `cells` in turn. With no such part, these open the first
    message of the user.
    """
    contents = [_parts(message["content"]) for message in chat.messages]
    places = [part for parts in contents for part in parts if is_image(part) and _named_by(part) is None]
    users = [parts for parts, message in zip(contents, chat.messages, strict=True) if message["role"] == "user"]
    if cells and not places and users:
        users[0][:0] = [{"type": "image"} for _ in cells]
    elif len(places) != len(cells):
        raise BadRow(
            f"has places for images in its messages: {len(places)}. But it names {len(cells)} (options.images)."
        )
    messages, names, waiting = list[Message](), list[Any](), iter(cells)
    for message, parts in zip(chat.messages, contents, strict=True):
        if message["role"] == "assistant" and any(map(is_image, parts)):
            raise BadRow("has an image in an answer. To generate images, use task image_lm.")
        names += [_named_by(part) or next(waiting) for part in parts if is_image(part)]
        messages.append(message | {"content": [{"type": "image"} if is_image(part) else part for part in parts]})
    return replace(chat, messages=messages), [_content(name, row, pixel_range) for name in names]


def _parts(content: Any) -> list[dict[str, Any]]:
    parts = []
    for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        pieces = re.split(rf"\n?({_MARK})\n?", part["text"]) if _MARK in part.get("text", "") else None
        marked = [{"type": "image"} if it == _MARK else {"type": "text", "text": it} for it in pieces or () if it]
        parts += marked or [part]
    return parts


def _named_by(part: dict[str, Any]) -> Any:
    name = next(filter(None, map(part.get, ("image", "path", "url", "image_url"))), None)
    return name.get("url") or name.get("path") if isinstance(name, dict) else name


def _content(name: Any, row: Row, pixel_range: list[float]) -> bytes:
    if not isinstance(name, str):
        raise BadRow("has an image that is neither a path nor a data: URL.")
    if re.match("https?://", name):
        raise BadRow(f"names the image {name[:200]}. Download it, and name its file.")
    if not name.startswith("data:"):
        return checked_content(row.path(name.removeprefix("file://")), pixel_range)
    try:
        read_image(io.BytesIO(content := base64.b64decode(name.partition(",")[2])), pixel_range)
    except binascii.Error:
        raise BadRow("has a data: URL that cannot be decoded as an image.") from None
    return content
