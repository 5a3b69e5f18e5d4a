"""Block inputs that wait in host memory for the backward pass. They are copied on a second stream, beside the work."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from samestep.compat.of_torch import is_fake
from samestep.trainer.step import devices

_PIECE = 2**24  # bytes. CUDA rounds pinned memory up to a power of two, and reuses only what has the same size


def pinned_bytes(size: int) -> int:
    """What an input of this size takes on the host."""
    whole, rest = divmod(size, _PIECE)
    return whole * _PIECE + (rest and 1 << (rest - 1).bit_length())


class HostInputs:
    """The inputs of one model's blocks."""

    def __init__(self) -> None:
        self._latest: weakref.ref[_Input] | None = None

    @contextlib.contextmanager
    def taking(self, states: Tensor) -> Iterator[None]:
        """Run a checkpointed block, of whose saved tensors these `states` go to the host."""

        wanted = [states]

        def pack(saved: Tensor) -> Any:
            if saved is not wanted[0]:
                return saved.detach()
            own = _Input(saved.detach(), self._latest() if self._latest else None)
            self._latest = weakref.ref(own)
            return own

        try:
            with torch.autograd.graph.saved_tensors_hooks(pack, lambda it: it.take() if isinstance(it, _Input) else it):
                yield
        finally:
            wanted.clear()  # the graph keeps `pack`


class _Input:
    """It leaves the device when the next block begins, and comes back when the backward pass reaches that block."""

    def __init__(self, states: Tensor, before: "_Input | None") -> None:
        self._before, self._device, self._shape, self._dtype = before, states.device, states.shape, states.dtype
        self._held: Tensor | None = states.contiguous()
        self._pieces: list[Tensor] = []
        self._copied: Any = None  # an event
        if before:
            before._let_go()
        if is_fake(states):  # the memory trace takes every block to keep as much as the second
            self._held = None
            return
        with devices.beside(self._device) as stream:
            for part in self._parts():
                self._pieces.append(torch.empty(len(part), dtype=part.dtype, device="cpu", pin_memory=True))
                self._pieces[-1].copy_(part, non_blocking=True)
            self._copied = stream.record_event()

    def _parts(self) -> tuple[Tensor, ...]:
        assert self._held is not None
        return torch.split(self._held.view(-1), _PIECE // self._dtype.itemsize)

    def _let_go(self) -> None:
        devices.wait_for(self._device, self._copied)
        self._held = None

    def _fetch(self) -> None:
        if self._held is not None:
            return
        self._held = torch.empty(self._shape, dtype=self._dtype, device=self._device)
        if self._pieces:
            with devices.beside(self._device) as stream:
                for part, piece in zip(self._parts(), self._pieces, strict=True):
                    part.copy_(piece, non_blocking=True)
                self._copied = stream.record_event()

    def take(self) -> Tensor:
        self._fetch()
        states = self._held
        self._let_go()
        if self._before:
            self._before._fetch()
        assert states is not None
        return states

    def __del__(self) -> None:
        """After a failed pass, a copy may still be writing to memory that the allocator would hand out."""
        if self._held is not None:
            self._let_go()
