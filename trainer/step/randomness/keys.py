"""Random bits as a function of coordinates. It is all integer arithmetic, so every device gets the same ones."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.compat.of_torch import is_transformed
from samestep.data.packing import packings_in
from samestep.data.passes import Axis, Pass
from samestep.data.sources.examples import Ints
from samestep.trainer.step import devices
from samestep.trainer.step.interception import unintercepted


def mixed(bits: Any) -> Any:
    """SplitMix64's finaliser, on an int64 array or tensor. The masks undo the sign that a shift drags in."""
    bits = (bits ^ (bits >> 30 & 2**34 - 1)) * -4658895280553007687
    bits = (bits ^ (bits >> 27 & 2**37 - 1)) * -7723592293110705685
    return bits ^ (bits >> 31 & 2**33 - 1)


@lru_cache(2**14)
def hash_of(*parts: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little", signed=True)


class Owners(NamedTuple):
    """The examples to which the entries along one dimension of a draw belong."""

    axis: int
    keys: Ints  # of each entry's example
    within: Ints  # each entry's coordinate in that example


def owners_of(
    micro: Pass, shape: Sequence[int], axis: Axis, visit: int, attended: Sequence[int] | None = None
) -> Owners | None:
    """The owners along a dimension, or None if that cannot hold the pass's rows.

    `visit` counts the earlier draws at the same site.

    Packed rows may be several texts of each example, one kind after the other. Each kind counts as a visit, as it would
    if the model were called once for each. `attended` are the packed rows that a call of attention takes.
    """
    identities, start = micro.identities, hash_of(micro.seed, micro.step)
    if isinstance(axis, str):
        whose = np.full(shape[0], -1 if axis == "step" else identities[0])
        return Owners(0, mixed(mixed(whose + start) + visit), np.arange(shape[0]))
    if axis >= len(shape):
        return None
    size, packings = shape[axis], packings_in(micro.batch) if micro.packed else []
    packing = next((each for each in packings if len(each.origins) == size), packings[0] if packings else None)
    count = len(packing.runs) if packing else len(identities)
    if attended is not None:
        rows, within = np.array(attended), np.zeros(len(attended), dtype=np.int64)
    elif packing and size == len(packing.origins):
        rows, within = packing.coordinates()
    elif size % count == 0:
        rows, within = np.divmod(np.arange(size), size // count)
    elif size * micro.group % count == 0:  # the model has folded each group's rows
        groups, within = np.divmod(np.arange(size), size * micro.group // count)
        rows = groups * micro.group
    else:
        return None
    kinds, examples = np.divmod(rows, len(identities))
    visits = visit * (count // len(identities)) + kinds
    return Owners(axis, mixed(mixed(identities[examples] + start) + visits), within) if len(rows) == size else None


class Lines:
    """A hash of the example and of all coordinates but the last. The sites of a pass that draw alike share it.

    Dimensions count from the last, so rows x length x width, (rows * length) x width and packed tokens all agree.
    """

    def __init__(self, shape: Sequence[int], owners: Owners, alike: bool = False, starts: Sequence[int] = ()) -> None:
        """If they are to be `alike`, every element gets the same number.

        The draw may be a part of the one that the `owners` are of, and has these `starts` in its last dimensions.
        """
        starts = [0] * (len(shape) - len(starts)) + list(starts)
        coordinates = [np.arange(start, start + size) for start, size in zip(starts, shape, strict=True)]
        entries = coordinates[owners.axis].clip(max=len(owners.keys) - 1)  # a rank's slice may reach past the end
        coordinates[owners.axis] = owners.within[entries]
        total = owners.keys[entries].reshape(-1, *[1] * (len(shape) - 1 - owners.axis))
        for back, values in enumerate(reversed(coordinates[:-1]), 1):
            total = total + values.reshape(-1, *[1] * back) * (hash_of("dimension", back) | 1)
        self.hashes: Ints = mixed(total) * (not alike)
        self.columns: Ints = coordinates[-1] * (hash_of("dimension", 0) | 1) * (not alike)
        self._odd: dict[torch.device, Tensor] = {}

    def odd(self, device: torch.device) -> Tensor:
        if device not in self._odd:
            self._odd[device] = _odd(self.hashes, device)
        return self._odd[device]


class Factors(NamedTuple):
    """Odd int32s. Their product, which wraps round, is an element's random number: one multiplication for each."""

    lines: Tensor
    columns: Tensor


@dataclass(frozen=True)
class Key:
    """All that decides one draw."""

    lines: Lines
    site: int

    def factors(self, device: torch.device) -> Factors:
        """The two factors whose product gives a mask.

        Only the top bits of a product are good, which is all that a threshold reads.
        """
        return Factors(self.lines.odd(device), _odd(self._columns, device))

    def bits(self, device: torch.device) -> Tensor:
        """62 good bits for each element, for any draw but a mask."""
        return _bits(devices.sent(self.lines.hashes, device), devices.sent(self._columns, device))

    def uniform(self, device: torch.device) -> Tensor:
        """Uniform numbers in fp32, strictly between 0 and 1."""
        return ((self.bits(device) >> 39).float() + 0.5) / 2**23

    def seeds(self) -> Ints:
        """A generator's seed for each line."""
        return np.asarray(mixed(self.lines.hashes.reshape(-1) + self.site) & 2**32 - 1)

    @property
    def _columns(self) -> Ints:
        return np.asarray(mixed(self.lines.columns + self.site))


def threshold(rate: float) -> int:
    """An element is dropped if its int32 is below this."""
    return min(round(rate * 2**32), 2**32 - 1) - 2**31


def _odd(hashes: Ints, device: torch.device) -> Tensor:
    return devices.sent(hashes.astype(np.int32) | 1, device)


@devices.fused
def _bits(lines: Tensor, columns: Tensor) -> Tensor:
    bits: Tensor = mixed(lines + columns) & 2**62 - 1
    return bits


def dropout(states: Tensor, factors: Factors, rate: float) -> Tensor:
    if is_transformed():
        return states * kept(factors, rate, states.dtype) / (1 - rate)
    return _Dropout.apply(states, factors, rate)  # type: ignore[no-any-return, no-untyped-call]


def kept(factors: Factors, rate: float, dtype: torch.dtype) -> Tensor:
    """Ones and zeros."""
    return (factors.lines * factors.columns).ge_(threshold(rate)).to(dtype)


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, factors: Factors, rate: float) -> Tensor:
        ctx.factors, ctx.rate = factors, rate
        return masked(states, *factors, threshold(rate), 1 / (1 - rate))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        with unintercepted():
            return dropout(gradient, ctx.factors, ctx.rate), None, None


@devices.fused
def masked(states: Tensor, lines: Tensor, columns: Tensor, least: int, scale: float) -> Tensor:
    mask = (lines * columns).ge_(least).to(states.dtype)
    product = mask.mul_(states) if mask.shape == states.shape and states.is_contiguous() else states * mask
    return product if scale == 1 else product.mul_(scale)
