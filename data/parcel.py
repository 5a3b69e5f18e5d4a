"""Sending a value from a loader's worker with all of its tensors in one piece of shared memory.

torch would take a file descriptor for each tensor, and a step of many micro-batches has more than a process may open.
"""

import io
import pickle
from typing import Any

import torch
from torch import Tensor

from samestep.data.batches import map_tensors

ALIGNMENT = 64  # bytes, as torch allocates


def unshared(batch: Any) -> Any:
    """The batch with no tensor in shared memory.

    In a worker, torch's `default_collate` takes shared memory of its own for each tensor.
    """
    return map_tensors(lambda tensor: tensor.clone() if not tensor.is_sparse and tensor.is_shared() else tensor, batch)


class Parcel:
    """It is unpickled as the value that it was given."""

    def __init__(self, value: Any) -> None:
        packer = _Packer(file := io.BytesIO())
        packer.dump(value)
        self._outline = file.getvalue()
        self._memory = torch.empty(packer.size, dtype=torch.uint8).share_memory_()
        for place, tensor in packer.placed.values():
            _view(self._memory, *place).copy_(tensor)

    def __reduce__(self) -> tuple[Any, ...]:
        return _opened, (self._outline, self._memory)


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.size, self.placed = 0, dict[int, tuple[Any, Tensor]]()

    def persistent_id(self, value: Any) -> Any:
        """Unusual tensors are pickled by value."""
        if type(value) is not Tensor or not value.is_cpu or value.layout != torch.strided or not value.numel():
            return None
        if value.requires_grad or value.is_nested or value.is_quantized:
            return None
        if id(value) not in self.placed:
            strides = torch.empty_like(value, device="meta").stride()
            self.placed[id(value)] = (self.size, value.dtype, tuple(value.shape), strides), value
            self.size += -(-value.nbytes // ALIGNMENT) * ALIGNMENT
        return self.placed[id(value)][0]


class _Unpacker(pickle.Unpickler):
    def __init__(self, outline: bytes, memory: Tensor) -> None:
        super().__init__(io.BytesIO(outline))
        self._memory = memory

    def persistent_load(self, place: Any) -> Tensor:
        return _view(self._memory, *place)


def _view(memory: Tensor, start: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    """A tensor with a storage of its own, so that pickling it would not take the others along."""
    own = memory.numpy()[start : start + torch.Size(shape).numel() * dtype.itemsize]
    return torch.from_numpy(own).view(dtype).as_strided(shape, strides)


def _opened(outline: bytes, memory: Tensor) -> Any:
    return _Unpacker(outline, memory).load()
