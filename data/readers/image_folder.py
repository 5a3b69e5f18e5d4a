"""A folder of images, with a subfolder for each class."""

from collections.abc import Iterator
from pathlib import Path

from samestep.data.readers.row import Row
from samestep.data.readers.table_file import TableFile, natural

# Any other file counts as an image, so that one in a format that cannot be decoded is named.
_NO_IMAGES = {".csv", ".db", ".html", ".ini", ".json", ".jsonl", ".md", ".pdf", ".tsv", ".txt", ".xml", ".yaml", ".zip"}
_IMAGES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}


def files(folder: Path) -> list[Path]:
    """In natural order. Empty unless some are images by their names."""

    def below(folder: Path) -> Iterator[Path]:
        for path in (path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX"))):
            yield from below(path) if path.is_dir() else [] if path.suffix.lower() in _NO_IMAGES else [path]

    found = sorted(below(folder), key=lambda path: natural(str(path)))
    return found if any(path.suffix.lower() in _IMAGES for path in found) else []


def rows(table: TableFile) -> Iterator[Row]:
    """The image is `data.input`, and the name of its subfolder `data.target`."""
    folder, data = Path(table.path).absolute(), table.data
    for number, path in enumerate(files(folder), 1):
        *classes, _ = path.relative_to(folder).parts
        needs_class = data.target and table.split != "test" and not classes
        fault = (
            f"is {path}, which lies in no subfolder. Put each image into that of its class." if needs_class else None
        )
        yield Row(table.path, number, {data.inputs[0]: str(path), data.target or "label": "".join(classes[:1])}, fault)
