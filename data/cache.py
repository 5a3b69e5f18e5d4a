"""Work that is done once and kept on disk. Whichever rank comes first does it; the others wait.

The cache stays within its size limit: the entries that were used least recently go first.
"""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any

from filelock import FileLock, Timeout

from samestep.configs import Refusal
from samestep.configs.typed import parse_bytes
from samestep.data.privacy import restrict

if sys.platform != "win32":  # where a file that is open cannot be deleted anyway
    import fcntl

log = logging.getLogger(__name__)

NEWS_EVERY = 5  # seconds

# Raise this whenever the same settings would now prepare something else.
_VERSION = 14
_LARGE = 2**26  # bytes
_CHECKSUMS = "checksums.json"
_DEFAULT_LIMIT = 100 * 2**30
_MARK = "samestep-entry"  # the file that tells an entry from a user's own folder. Whoever uses the entry locks it
_GRACE = 5  # seconds, for a process that has found an entry and has yet to hold it


def root() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "samestep"
    return Path(os.environ.get("SAMESTEP_CACHE") or default).absolute()


def key_of(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def entry(
    key: Any,
    fill: Callable[[Path], None],
    fresh: Callable[[Path], bool] = lambda _: True,
    origins: Callable[[Path], Sequence[Path]] = lambda _: (),
) -> Path:
    """The folder for `key`. `fill` writes it if it is missing, damaged or no longer `fresh`.

    `origins` gives the files whose rows a folder holds.
    """
    folder = root() / key_of(_VERSION, key)
    if _is_intact(folder) and fresh(folder):
        _restrict(folder, origins(folder))  # they may have been closed since
        return mark_used(folder)
    partial = folder.with_suffix(".partial")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with _acquired(FileLock(folder.with_suffix(".lock")), partial / "news"):
            if _is_intact(folder) and fresh(folder):
                return folder
            for old in (partial, folder):
                shutil.rmtree(old, ignore_errors=True)
            partial.mkdir()
            mode = partial.stat().st_mode
            with contextlib.suppress(PermissionError):  # a file system may have no modes
                partial.chmod(mode & ~0o077)  # until its origins are known
            try:
                with hold(partial) or contextlib.nullcontext():  # after a kill, it is evicted like any entry
                    fill(partial)
                    _restrict(partial, origins(partial))
                    seals = {path.name: _sealed(path) for path in partial.iterdir()}
                    (partial / _CHECKSUMS).write_text(json.dumps(seals))
                with contextlib.suppress(PermissionError):
                    partial.chmod(mode)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise Refusal(
            f"Preparing the cache in {root()} failed: {error}. "
            "If that disk is full or read-only, set SAMESTEP_CACHE to another folder."
        ) from error
    return folder


def _restrict(folder: Path, origins: Sequence[Path]) -> None:
    if origins:
        for file in folder.iterdir():
            restrict(file, origins)


def _sealed(path: Path) -> tuple[int, list[int] | None]:
    """A large file is forced to disk, so that a crash cannot zero its blocks, and is then known by its stamp."""
    if path.stat().st_size < _LARGE:
        return _crc(path), None
    with path.open("r+b") as file:
        os.fsync(file)
    return _crc(path), stamp(path)


def _is_intact(folder: Path) -> bool:
    """A crash can leave zeroed blocks, and a cluster's cleaner can purge single files."""
    try:
        seals = json.loads((folder / _CHECKSUMS).read_bytes()).items()
        return all(
            (known and known == stamp(folder / name)) or crc == _crc(folder / name) for name, (crc, known) in seals
        )
    except (OSError, ValueError):
        return False


def _crc(path: Path) -> int:
    with path.open("rb") as file:
        return functools.reduce(lambda crc, block: zlib.crc32(block, crc), iter(lambda: file.read(2**20), b""), 0)


def tell(folder: Path, news: str) -> None:
    """Say how far the filling of `folder` is, here and in the ranks that wait for it."""
    log.info(news)
    (folder / "news").write_text(news, encoding="utf-8")


def _acquired(lock: FileLock, news: Path) -> contextlib.AbstractContextManager[Any]:
    while True:
        try:
            return lock.acquire(timeout=NEWS_EVERY)
        except Timeout:
            with contextlib.suppress(OSError, ValueError):
                log.info(news.read_text(encoding="utf-8"))


def remember(key: Any, compute: Callable[[], Any], origins: Sequence[Path] = ()) -> Any:
    """A JSON value that is computed once, from the rows of its `origins` if it has any."""

    def fill(folder: Path) -> None:
        (folder / "value.json").write_text(json.dumps(compute()))

    return json.loads((entry(key, fill, origins=lambda _: origins) / "value.json").read_text())


def stamp(path: str | Path) -> list[int] | None:
    """Changes with a file. The time of the last change of status is one that no copy or editor can set back."""
    try:
        stat = os.stat(path)
    except (OSError, ValueError):
        return None
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]


def remembered_sha256(path: Path) -> str:
    """A large file is read again only once its stamp has changed."""
    if re.fullmatch(r"blobs/[0-9a-f]{64}", "/".join(path.resolve().parts[-2:])):  # as the hub's cache names a file
        return path.resolve().name
    if path.stat().st_size < _LARGE:
        return sha256_of(path)
    return str(remember([path.resolve(), stamp(path)], lambda: sha256_of(path)))


def remembered_sha256s(paths: list[Path]) -> list[str]:
    """One rank reads many files for all, and again only once a stamp has changed."""
    if sum(path.stat().st_size for path in paths) < _LARGE // 16:
        return list(map(sha256_of, paths))
    for path in paths:
        path.open("rb").close()  # so that a file which cannot be read is not taken for a fault of the cache
    stamps = [(path.resolve(), stamp(path)) for path in paths]
    return list(remember(stamps, lambda: list(map(remembered_sha256, paths))))


def recall(key: Any) -> Any:
    """What `remember` has kept, or None."""
    folder = root() / key_of(_VERSION, key)
    return json.loads((mark_used(folder) / "value.json").read_text()) if _is_intact(folder) else None


def mark_used(entry: Path) -> Path:
    with contextlib.suppress(OSError):
        os.utime(entry)
    return entry


def hold(entry: Path) -> IO[bytes] | None:
    """Mark the entry as samestep's own. No process evicts it while the returned file is open."""
    try:
        return _locked(entry, exclusive=False)
    except OSError:  # a read-only cache, or a file system without locks
        return None


def make_room(root: Path, wanted: int = 0) -> int:
    """Evict entries until `wanted` more bytes fit within the limit. Returns how many do."""
    entries = [mark.parent for folder in ("*", "frozen/*") for mark in root.glob(f"{folder}/{_MARK}")]
    usage = {entry: _last_use_and_size(entry) for entry in entries}
    used = sum(size for _, size in usage.values())
    room = _limit(shutil.disk_usage(root).free + used) - used
    for entry in sorted(usage, key=usage.__getitem__):
        if room >= wanted or usage[entry][0] > time.time() - _GRACE:
            break
        with contextlib.suppress(OSError), _locked(entry, exclusive=True):
            shutil.rmtree(entry)
            room += usage[entry][1]
    return room


def _limit(available: int) -> int:
    if not (given := os.environ.get("SAMESTEP_CACHE_LIMIT")):
        return min(_DEFAULT_LIMIT, available // 2)
    if (limit := parse_bytes(given)) is None:
        raise Refusal(f"SAMESTEP_CACHE_LIMIT is {given!r}, but takes an amount with a unit, such as 20GiB.")
    return limit


def _last_use_and_size(entry: Path) -> tuple[float, int]:
    try:
        return entry.stat().st_mtime, sum(file.stat().st_size for file in os.scandir(entry))
    except OSError:  # another process has just evicted it
        return 0, 0


def _locked(entry: Path, *, exclusive: bool) -> IO[bytes]:
    with contextlib.ExitStack() as stack:
        file = stack.enter_context((entry / _MARK).open("a+b"))
        if sys.platform != "win32":
            fcntl.flock(file, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
        stack.pop_all()
    return file
