"""Writing so that a kill or a power cut leaves either the old thing or the new one."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from safetensors import SafetensorError

from samestep.configs import Failure
from samestep.data.privacy import restrict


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


def replace_text(path: Path, text: str, origins: Sequence[Path] = ()) -> None:
    """`origins` are the files whose rows the text holds."""
    restrict(partial(path), origins)
    partial(path).write_text(text, encoding="utf-8")
    flush(partial(path))
    partial(path).replace(path)


def free_name(path: Path) -> Path:
    """`path`, or the same with a number if that is taken."""
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(name for name in itertools.chain([path], numbered) if not os.path.lexists(name))


def keep_as_users(path: Path) -> None:
    """Move a file that the user has added or edited out of the way."""
    kept = path.rename(free_name(path.with_name(f"{path.name}.yours")))
    logging.getLogger(__name__).warning("%s was not as samestep had written it, so it is kept as %s.", path, kept.name)
