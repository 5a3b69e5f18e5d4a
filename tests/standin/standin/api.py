"""`torch.gpu`: the part of `torch.cuda`'s interface that samestep, DDP and FSDP use."""

import contextlib
import os
import time
from types import SimpleNamespace

import torch

from standin import card

_initialized = True  # torch.utils.checkpoint saves a device's random state only if this is set
_is_in_bad_fork = card.in_bad_fork


def is_available():
    return device_count() > 0


def is_initialized():
    return True


def device_count():
    return int(os.environ.get("STANDIN_COUNT", 8))


def _index(device):
    index = device.index if isinstance(device, torch.device) else device
    if index is not None and index >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    return card.selected if index is None else index


def set_device(device):
    card.use()
    card.selected = _index(device) or card.selected  # libraries select the 0 that they read off a tensor


def current_device():
    return 0


def get_device_capability(device=None):
    return (7, 5) if str(_index(device)) in os.environ.get("STANDIN_OLD", "").split(",") else (9, 0)


def get_device_name(device=None):
    return "stand-in {}.{}".format(*get_device_capability(device))


def get_device_properties(device=None):
    return SimpleNamespace(total_memory=card.capacity())


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def mem_get_info(device=None):
    return card.capacity() - card.allocated, card.capacity()


def memory_allocated(device=None):
    return card.allocated


def max_memory_allocated(device=None):
    return card.peak


def reset_peak_memory_stats(device=None):
    card.peak = card.allocated


def set_per_process_memory_fraction(fraction, device=None):
    card.fraction = fraction


def empty_cache():
    pass


def manual_seed(seed):
    card.generator.manual_seed(seed)


def get_rng_state(device=None):
    return card.generator.get_state()


def set_rng_state(state, device=None):
    card.generator.set_state(state)


def synchronize(device=None):
    card.wait()


memory_reserved, max_memory_reserved, manual_seed_all = memory_allocated, max_memory_allocated, manual_seed


class Event:
    """Work is done by the time its call returns, so an event is only a time."""

    def __init__(self, **_):
        self.record()

    def record(self, stream=None):
        self.time, self.pending = time.perf_counter(), card.busy

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)

    def synchronize(self):
        if self.pending:
            card.wait()

    def wait(self, stream=None):
        pass


class Stream:
    def __init__(self, *_, **__):
        pass

    @property
    def device(self):  # torch.compile asks for it
        return torch.device("gpu", card.selected)

    def record_event(self, event=None):
        return Event()

    def wait_event(self, event):
        pass

    wait_stream = wait_event
    synchronize = staticmethod(card.wait)


current_stream = Stream
stream = device = contextlib.nullcontext
