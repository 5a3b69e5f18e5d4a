"""By default, transformers downloads native code from the hub for a model on a GPU.

samestep turns that off for the length of a run, unless the user has set transformers' own switch, USE_HUB_KERNELS.
"""

import contextlib
import os
from collections.abc import Callable, Iterator

from torch import nn

from samestep.compat import of_transformers

_SWITCH = "USE_HUB_KERNELS"


@contextlib.contextmanager
def without_hub_kernels() -> Iterator[None]:
    if _SWITCH in os.environ:
        yield
        return
    os.environ[_SWITCH] = "NO"
    try:
        yield
    finally:
        del os.environ[_SWITCH]


def built_without_hub_kernels(build: Callable[[], nn.Module]) -> nn.Module:
    with without_hub_kernels():
        model = build()
    if os.environ.get(_SWITCH, "NO") == "NO" and isinstance(model, nn.Module):
        for module in model.modules():
            of_transformers.drop_hub_kernels(module)
    return model
