"""Telling whether a split still has the content that it had when a checkpoint was written."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from samestep.data.prepared import Prepared
from samestep.data.seeds import Stream, reseed
from samestep.data.sizes import Examples

_SAMPLED = 32


def fingerprint(examples: Examples, seed: int) -> dict[str, Any]:
    """All rows of a file count. Of a user's own data set, which may be slow to read, a few do."""
    if isinstance(examples.dataset, Prepared):
        return {"rows": len(examples), "sha256": examples.dataset.fingerprint}
    digest = hashlib.sha256()
    for row in np.linspace(0, len(examples) - 1, _SAMPLED).astype(int).tolist():
        reseed(seed, Stream.EXAMPLE, 0, row // examples.group)
        digest.update(repr(_outline(examples.load(row))).encode())
    return {"rows": len(examples), "sha256": digest.hexdigest()}


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = (value.detach().double() if value.is_floating_point() else value).cpu().numpy()
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        if array.dtype.kind != "f":
            return array.tolist()
        # Floats differ in their last bits between machines, so only their rough size counts.
        return array.shape, f"{np.abs(array, dtype=np.float64).sum():.2e}"
    if isinstance(value, Mapping):
        return [(str(key), _outline(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    return value if isinstance(value, str | bytes | int | None) else type(value).__name__
