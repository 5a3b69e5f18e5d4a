"""Watching what stays in memory between steps. A longer batch raises the peak, but not that."""

import gc
import itertools
import logging
from collections import Counter
from typing import Any

import psutil
import torch

from samestep.data.batches import map_tensors
from samestep.trainer.memory.usage import heap_bytes
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh
from samestep.wording import show_bytes

log = logging.getLogger(__name__)

Census = Counter[tuple[str, int]]  # how many tensors there are of each description and size

_BLOCK = 5  # steps; the least of each block is followed, so that a passing copy does not count
_RISES = 3  # in a row, before tensors are counted
_NOISE = 1024  # bytes a step
_GRAVE = 2**20  # bytes a step that are a leak even if no tensors pile up


class LeakWatch:
    def __init__(self, device: torch.device, limit: int) -> None:
        self._device, self._limit = device, limit
        self.warning: str | None = None
        self._block: list[tuple[int, int]] = []
        self._floors: list[tuple[int, ...]] = []  # host and device
        self._censuses: list[Census] = []
        self._quiet_until: float = 0

    def report(self, mesh: Mesh) -> None:
        """All ranks call it once any has a `warning`. One warning is enough for a run."""
        rank, warning = next(found for found in enumerate(mesh.gather(self.warning)) if found[1])
        log.warning("On rank %d: %s", rank, warning)
        self.warning, self._quiet_until = None, float("inf")

    def note(self, step: int, batches: list[Any]) -> None:
        """Call it after each step, with the step's micro-batches. Their number varies, and they do not stay."""
        if step < self._quiet_until:
            return
        on_device = devices.allocated_bytes(self._device) if devices.is_gpu(self._device) else 0
        self._block.append((heap_bytes(), on_device))
        if len(self._block) < _BLOCK:
            return
        self._floors = [*self._floors[-_RISES:], tuple(map(min, zip(*self._block, strict=True)))]
        self._block = []
        host, device = (_steady_growth(floors) for floors in zip(*self._floors, strict=True))
        if not host and not device:
            self._censuses = []
            return
        self._censuses.append(_census(batches))
        if len(self._censuses) <= _RISES:
            return

        growths = [after - before for before, after in itertools.pairwise(self._censuses)]
        piles = sum(growths, Counter[tuple[str, int]]()) if all(growths) else Counter()
        piling = piles.total() and self._censuses[-1].total() - self._censuses[0].total() >= _RISES
        self._floors, self._censuses = [], []
        if not piling and not device and host < _GRAVE:
            self._quiet_until = 2 * step  # a cache that is filling, most likely
            return
        self.warning = self._describe(step, "GPU" if device else "Host", device or host, piles)

    def _describe(self, step: int, where: str, rate: float, piles: Census) -> str:
        room = self._limit - devices.peak_bytes(self._device) if where == "GPU" else psutil.virtual_memory().available
        largest = sorted(piles.items(), key=lambda pile: -pile[0][1] * pile[1])[:5]
        shapes = "; ".join(f"{count} x {name}" for (name, _), count in largest) or "none, so other objects do"
        return (
            f"{where} memory grows by {show_bytes(rate)} per step, and will run out near step "
            f"{step + int(max(room, 0) / rate):,}. Tensors that piled up in {_RISES * _BLOCK} steps: {shapes}. "
            "Look for a list or a hook that keeps outputs or losses."
        )


def _steady_growth(floors: tuple[int, ...]) -> float:
    """The bytes by which memory grows in each step, or 0."""
    rises = [(after - before) / _BLOCK for before, after in itertools.pairwise(floors)]
    steady = len(rises) == _RISES and min(rises) > max(_NOISE, max(rises) / 4)
    return sum(rises) / _RISES if steady else 0


def _census(ignored: list[Any]) -> Census:
    passing: set[int] = set()
    map_tensors(lambda tensor: passing.add(id(tensor)), ignored)
    tensors = (thing for thing in gc.get_objects() if type(thing) is torch.Tensor and id(thing) not in passing)
    return Counter(
        (f"{list(t.shape)} {str(t.dtype).removeprefix('torch.')} on {t.device}", t.numel() * t.element_size())
        for t in tensors
    )
