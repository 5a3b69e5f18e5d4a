"""Telling whether tensors have changed, without copying them from their device."""

import zlib
from collections.abc import Mapping

import torch
from torch import Tensor

from samestep.trainer.step.parallel import local

_LINE = 4093  # words. A prime, so that the lines cut across a matrix's own rows


def checksums(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Of this rank's part of each. Values that only change places change it too."""
    return {name: zlib.crc32(_margins(local(tensor)).cpu().numpy().data) for name, tensor in tensors.items()}


def _margins(tensor: Tensor) -> Tensor:
    """With its words laid out in lines: the sum of each line and of each column, and the words that are left over."""
    words = tensor.reshape(-1).view(torch.uint8)
    if not (len(words) % 4 or words.storage_offset() % 4):  # summing bytes would first copy them all into wide words
        words = words.view(torch.int32)
    whole = len(words) - len(words) % _LINE
    lines = words[:whole].view(-1, _LINE)
    return torch.cat([lines.sum(0, dtype=torch.int32), lines.sum(1, dtype=torch.int32), words[whole:].int()])
