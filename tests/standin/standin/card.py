"""The state of this process's card: its memory, its random generator, and how often the host waited for it."""

import os
import sys
from collections import Counter

import torch

generator = torch.Generator()
waits = Counter()  # by "FILE:LINE" of the code that caused them
selected = 0
allocated = peak = 0
pinned = pinned_peak = 0  # bytes of the host
allocations = 0
failing = None  # the number of an allocation that fails, although there is room
deferred = []  # an error of a tensor's hook, for the next use of the card to raise
unpacking = False  # a saved tensor's hook is running, whose error would abort the process
products = Counter()  # of matrices, by operator and dtype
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
    if deferred and not unpacking:
        raise deferred.pop()


def allocate(size):
    global allocated, peak, allocations
    use()
    allocations += size > 0
    if allocated + size > capacity() * fraction or (size and allocations == failing):
        error = torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes; {allocated} are in use.")
        if not unpacking:
            raise error
        deferred[:] = [error]
    allocated += size
    peak = max(peak, allocated)


def free(size):
    global allocated
    allocated -= size


def pin(size):
    """A negative size frees. CUDA rounds pinned memory up to a power of two."""
    global pinned, pinned_peak
    pinned += size and (1 if size > 0 else -1) << (abs(size) - 1).bit_length()
    pinned_peak = max(pinned_peak, pinned)


def wait():
    """The host blocks until the card has done its work. With no work queued, that costs nothing."""
    global busy
    if not busy:
        return
    busy, frame = False, sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_INNER):
        frame = frame.f_back
    waits[f"{frame.f_code.co_filename}:{frame.f_lineno}"] += 1
