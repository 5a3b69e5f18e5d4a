"""Keeping the cache within its size limit. The entries that were used least recently go first."""

import contextlib
import os
import shutil
import sys
import time
from pathlib import Path
from typing import IO

from samestep.configs import Refusal
from samestep.configs.typed import parse_bytes

if sys.platform != "win32":  # where a file that is open cannot be deleted anyway
    import fcntl

_DEFAULT_LIMIT = 100 * 2**30
_MARK = "samestep-entry"  # the file that tells an entry from a user's own folder. Whoever uses the entry locks it
_GRACE = 5  # seconds, for a process that has found an entry and has yet to hold it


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
