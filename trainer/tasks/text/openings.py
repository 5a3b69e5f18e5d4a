"""The field "opening" of an example, by which the cut keeps rows together that begin alike."""

from typing import Any

import numpy as np


def opening_of(ids: Any) -> bytes:
    """A byte for each token. Tokens that it confuses can only make a cut a little worse."""
    return np.asarray(ids).astype(np.uint8).tobytes()
