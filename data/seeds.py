"""Random streams follow from where in the run we are, so no checkpoint has to store them."""

import contextlib
import random
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    SETUP = 0
    EXAMPLE = 1
    PASS = 2
    BODY = 3  # of a user's own loop
    STEP_LOSS = 4


def reseed(seed: int, stream: Stream, *position: int) -> int:
    """Seed torch's CPU generator, numpy and `random`. Returns the value, for a device's generator."""
    value = int(np.random.SeedSequence([seed, stream, *position]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    np.random.seed(value)
    random.seed(value)
    return value


@contextlib.contextmanager
def keeping_streams() -> Iterator[None]:
    """The streams that `reseed` sets go on afterwards as they would have."""
    before = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        torch.set_rng_state(before[2])
