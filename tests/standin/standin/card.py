"""The state of this process's card: its memory, its random generator, and how often the host waited for it."""

import os
import sys
from collections import Counter

import torch

generator = torch.Generator()
waits = Counter()  # by "FILE:LINE" of the code that caused them
selected = 0
allocated = peak = 0
fraction = 1.0
busy = False  # it was given work since the host last waited for it
_owner = None  # the process that first used it

_INNER = (os.path.dirname(__file__), *(f"{os.path.dirname(torch.__file__)}/_{name}.py" for name in ("ops", "tensor")))


def capacity():
    return int(os.environ.get("STANDIN_BYTES", 16 * 2**30))


def in_bad_fork():
    return _owner not in (None, os.getpid())


def use():
    global _owner
    if in_bad_fork():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")
    _owner = os.getpid()


def allocate(size):
    global allocated, peak
    use()
    if allocated + size > capacity() * fraction:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes; {allocated} are in use.")
    allocated += size
    peak = max(peak, allocated)


def free(size):
    global allocated
    allocated -= size


def wait():
    """The host blocks until the card has done its work. With no work queued, that costs nothing."""
    global busy
    if not busy:
        return
    busy, frame = False, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_INNER):
        frame = frame.f_back
    waits[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1
