"""A folder of images, with a subfolder for each class."""

import re
from collections.abc import Iterator
from pathlib import Path

from samestep.configs import Refusal
from samestep.data.readers.row import WHOLE_FILE, Row
from samestep.data.readers.table_file import TableFile, natural

# Any other file counts as an image, so that one in a format that cannot be decoded is named.
_NO_IMAGES = {".csv", ".db", ".html", ".ini", ".json", ".jsonl", ".md", ".pdf", ".tsv", ".txt", ".xml", ".yaml", ".zip"}
_IMAGES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
_SPLIT = re.compile(r"(.*_)?(train(ing)?|val(id(ation)?)?|test(ing)?|eval|dev)(_set)?", re.IGNORECASE)


def files(folder: Path) -> list[Path]:
    """A folder's images, in natural order. Empty unless some are images by their names."""
    found = sorted(_below(folder), key=lambda path: natural(str(path)))
    return found if any(path.suffix.lower() in _IMAGES for path in found) else []


def _below(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.name.startswith((".", "__MACOSX")):
            continue
        if path.is_dir():
            yield from _below(path)
        elif path.suffix.lower() not in _NO_IMAGES:
            yield path


def rows(table: TableFile) -> Iterator[Row]:
    """The image is `data.input`, and the name of its subfolder `data.target`."""
    folder, data = Path(table.path).absolute(), table.data
    places = [path.relative_to(folder).parts for path in files(folder)]
    if splits := sorted({top for top, *rest in places if len(rest) > 1 and _SPLIT.fullmatch(top)}):
        raise Refusal(f"{table.path} holds the splits {', '.join(splits)}. Name one, as {table.path}/{splits[0]}.")
    for *classes, name in places:
        path, fault = folder.joinpath(*classes, name), None
        if data.target and table.split != "test" and not classes:
            fault = "lies in no subfolder. Put each image into that of its class."
        yield Row(
            str(Path(table.path, *classes, name)),
            WHOLE_FILE,
            {data.inputs[0]: str(path), data.target or "label": "".join(classes[:1])},
            fault,
        )
