"""The output of a frozen part of a model, computed once for each example and kept on disk."""

import contextlib
import functools
import hashlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor, nn

from samestep.compat.of_torch import is_fake
from samestep.data import cache
from samestep.data.cache import hold, make_room, mark_used
from samestep.text_files import replace_file
from samestep.trainer.step.passes import without_draws

_RESERVE = 2**28  # bytes to write before the cache's size is measured again


def frozen_output(
    part: nn.Module, settings: Any, name: str, example: Tensor, run: Callable[[Tensor], Tensor]
) -> Tensor:
    """`run(example)`, from the cache if it is there. It must take one example alone, with no dropout.

    `name` stands for the example's content, and `settings` for all but the weights that `run` depends on.
    """

    def compute() -> Tensor:
        with torch.no_grad():
            return run(example).contiguous()

    if is_fake(example):
        return compute()
    if "weights_key" not in vars(part):
        vars(part)["weights_key"] = _weights_key(part)
    kind = example.device.type
    precision = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
    path = cache.root() / "frozen" / cache.key_of(part.weights_key, settings, kind, precision) / name
    if (stored := _read(path)) is not None:
        return stored if example.is_cpu else stored.pin_memory().to(example.device, non_blocking=True)
    with without_draws():  # what is drawn afterwards must not depend on what the disk had
        output = compute()
    with contextlib.suppress(OSError):  # it is only a cache
        _keep(output, path)
    return output


def _weights_key(part: nn.Module) -> str:
    digest = hashlib.sha256()
    for name, tensor in part.state_dict().items():
        digest.update(name.encode())
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy())
    return digest.hexdigest()


def _read(path: Path) -> Tensor | None:
    """A cached output, or None if it is missing or damaged."""
    try:
        content = path.read_bytes()
        _shelf(path.parent)
    except OSError:
        return None
    return load(content[4:])["output"] if content[:4] == _checksum(content[4:]) and content[4:] else None


def _keep(output: Tensor, path: Path) -> None:
    content = save({"output": output.cpu()})
    if _shelf(path.parent).reserve(len(content)):
        replace_file(path, _checksum(content) + content, 0o600)  # much of a row can be read from it


def _checksum(content: bytes) -> bytes:
    return zlib.crc32(content).to_bytes(4)


class _Shelf:
    """The cache entry of one frozen part, which grows for as long as the cache's limit allows."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._held, self._reserved, self._full = hold(mark_used(folder)), 0, False

    def reserve(self, size: int) -> bool:
        if size > self._reserved and not self._full:
            self._reserved = min(make_room(cache.root(), size), size + _RESERVE)
            self._full = size > self._reserved
        self._reserved -= size
        return not self._full


_shelf = functools.cache(_Shelf)
