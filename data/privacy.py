"""A file that holds a user's rows is no more readable than the files that they came from, its origins."""

import contextlib
import glob
import itertools
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import get_args

from samestep.configs import Config, Split
from samestep.configs.typed import dotted

_OF_A_FOLDER = 64  # files that stand for all of it


def origins_of(config: Config) -> list[Path]:
    """The files and folders that the data settings name, or that a task's own options do."""
    names = [name for split in get_args(Split) for name in config.data.paths(split)]
    named = [value for _, value in dotted(config.options) if isinstance(value, str) and os.path.isfile(value)]
    return among(names) + list(map(Path, named))


def among(names: Iterable[str]) -> list[Path]:
    """`names` may be globs, or name a sheet or a split, and need not exist."""
    forms = {form for name in names for form in (name, name.partition("#")[0])}
    found = [Path(path) for form in forms for path in {form, *glob.glob(form, recursive=True)} if os.path.exists(path)]
    return found + [file for path in found for file in itertools.islice(path.rglob("*"), _OF_A_FOLDER)]


def restrict(path: Path, origins: Iterable[Path]) -> None:
    """Close a file or a folder to those who cannot read all of its `origins`. A file is created if it is missing."""
    if not path.exists():
        path.touch()
    own, above = path.stat(), set(path.resolve().parents)  # the folders above it close it just as they close those
    files, closed = {origin.resolve() for origin in origins}, 0
    folders = {folder for file in files for folder in file.parents} - above
    for each in files | folders:
        with contextlib.suppress(OSError):
            found = each.stat()
            needed = stat.S_IXOTH if stat.S_ISDIR(found.st_mode) else stat.S_IROTH
            if not found.st_mode & needed:
                has_same_group = found.st_gid == own.st_gid and found.st_mode & needed << 3
                closed |= stat.S_IRWXO if has_same_group else stat.S_IRWXO | stat.S_IRWXG
    if own.st_mode & closed:
        with contextlib.suppress(PermissionError):  # it is another user's, or its file system has no modes
            path.chmod(stat.S_IMODE(own.st_mode) & ~closed)
