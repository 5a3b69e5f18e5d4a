"""Writing so that a kill or a power cut leaves either the old thing or the new one."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from safetensors import SafetensorError

from samestep.configs.errors import Failure


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError | SafetensorError) and "(os error" not in str(error):  # as tokenizers says it
            raise
        raise Failure(
            f"Writing {path} failed: {error}. Free some space or make the folder writable, and run the same "
            "command again. The earlier checkpoints are whole."
        ) from error


def flush(path: Path) -> None:
    """Force a file, or a folder's list of names, to disk."""
    if os.name == "nt" and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def partial(path: Path) -> Path:
    """Where `path` is written until it is whole."""
    return path.with_name(f".{path.name}.partial")


def replace_text(path: Path, text: str) -> None:
    partial(path).write_text(text, encoding="utf-8")
    flush(partial(path))
    partial(path).replace(path)


@contextlib.contextmanager
def replacing_folder(path: Path) -> Iterator[Path]:
    """An empty folder that takes the place of `path` once it is filled."""
    draft, old = partial(path), partial(path.with_name(f"{path.name}.old"))
    with writing(path):
        for stale in (draft, old):
            shutil.rmtree(stale, ignore_errors=True)
        draft.mkdir(parents=True)
        try:
            yield draft
            for file in draft.rglob("*"):
                flush(file)
            if path.exists():
                path.rename(old)
            draft.rename(path)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        shutil.rmtree(old, ignore_errors=True)
