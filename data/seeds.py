"""Random streams follow from where in the run we are, so no checkpoint has to store them."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from enum import IntEnum

import numpy as np
import torch

from samestep.data.generators import Generator, keeping, seed_all


class Stream(IntEnum):
    SETUP = 0
    EXAMPLE = 1
    PASS = 2
    BODY = 3  # of a user's own loop
    STEP_LOSS = 4
    COLLATE = 5


def reseed(seed: int, stream: Stream, *position: int, held: Sequence[Generator] = ()) -> int:
    """Seed torch's CPU generator, numpy, `random` and the `held` ones. Returns the value, for a device's generator."""
    value = int(np.random.SeedSequence([seed, stream, *position]).generate_state(1)[0])
    torch.default_generator.manual_seed(value)
    np.random.seed(value)
    random.seed(value)
    seed_all(held, value)
    return value


@contextlib.contextmanager
def keeping_streams(held: Sequence[Generator] = ()) -> Iterator[None]:
    """The streams that `reseed` sets go on afterwards as they would have."""
    with keeping([random, np.random, torch.default_generator, *held]):
        yield
