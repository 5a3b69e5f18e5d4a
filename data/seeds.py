"""Random streams follow from where in the run we are, so no checkpoint has to store them."""

import random
from enum import IntEnum

import numpy as np
import torch


class Stream(IntEnum):
    SETUP = 0
    EXAMPLE = 1
    PASS = 2


def reseed(seed: int, stream: Stream, *position: int) -> int:
    """Seed torch's CPU generator, numpy and `random`. Returns the value, for a device's generator."""
    value = int(np.random.SeedSequence([seed, stream, *position]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    np.random.seed(value)
    random.seed(value)
    return value
