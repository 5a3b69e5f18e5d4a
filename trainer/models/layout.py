"""Packed rows as calls of sdpa: one for each long row on a CPU, and one for all rows of like length on a GPU."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.masking_utils import sdpa_mask

from samestep.data.packing import LONG, Packing
from samestep.data.sources.examples import Ints
from samestep.trainer.step import devices
from samestep.trainer.step.devices import sent
from samestep.trainer.step.mesh import T

Window = tuple[int, int]  # how many tokens a query sees before and after itself. -1 is all
_SHORT = 64  # tokens. With dropout, a CPU too spends more on the call than on the arithmetic of such a row
_ALIKE, _ALIKE_WITH_BIAS = 2, 1.25  # times as long, and in one call. A bias takes memory for each pair of padded tokens
_ALWAYS = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class Pattern:
    """What a model has asked its mask to be: causal or not, with a window or without. It takes the mask's place."""

    def __init__(self, **asked: Any) -> None:
        self._asked, self._made = asked, dict[Any, Any]()
        self.is_causal = bool(asked.get("allow_is_causal_skip"))

    def once(self, make: Callable[..., T], *arguments: Any) -> T:
        """What the pass's first layer with this pattern makes, the others use too."""
        if make not in self._made:
            self._made[make] = make(*arguments)
        return self._made[make]  # type: ignore[no-any-return]

    def window(self, length: int, is_causal: bool) -> Window | None:
        """The attention window that the pattern amounts to, or None if it says more of such rows than a window can."""
        size, config = self._asked.get("local_size"), self._asked.get("config")
        if is_causal != self.is_causal or not self.needs_no_mask(0):
            return None
        if self.needs_no_mask(length):
            return -1, 0 if is_causal else -1
        if not size or size != getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None):
            return None
        return (size - 1, 0) if is_causal else (size, size)

    def needs_no_mask(self, length: int) -> bool:
        is_usual = self.is_causal or self._asked.get("allow_is_bidirectional_skip", False)
        return is_usual and length < (self._asked.get("local_size") or length + 1)

    def part(self, queries: range, keys: range) -> Tensor:
        """Rows x 1 x queries x keys of the model's own mask, with its padding."""
        asked = self._asked | _ALWAYS | {"q_length": len(queries), "kv_length": len(keys)}
        starts = {"q_offset": queries.start, "kv_offset": keys.start}
        return sdpa_mask(**asked | {name: asked.get(name, 0) + at for name, at in starts.items()})  # type: ignore[no-any-return]

    def mask(self, length: int) -> Tensor:
        """Length x length, for a row alone."""
        alone = {"batch_size": 1, "q_length": length, "kv_length": length, "attention_mask": None}
        whole: Tensor = sdpa_mask(**self._asked | alone | _ALWAYS)
        return whole[0, 0]


class Layout:
    """Within a call, a shorter row is padded with its own last token, which is masked as a key.

    If the pattern is a window, a long row has a call to itself and no mask, and so has queries for its prefix too.
    """

    def __init__(
        self,
        of_queries: Packing,
        of_keys: Packing,
        pattern: Pattern,
        has_dropout: bool,
        is_window: bool,
        has_bias: bool,
    ) -> None:
        """The two packings are the same, but in cross-attention."""
        self._device = of_keys.places.device
        is_long = (of_keys.runs[:, 2] > LONG) & is_window
        if devices.is_gpu(self._device):
            short = _calls(of_keys.runs[~is_long], math.inf, _ALIKE_WITH_BIAS if has_bias else _ALIKE)
        else:
            short = _calls(of_keys.runs[~is_long], _SHORT * has_dropout, _ALIKE)
        self._calls = [*short, *(of_keys.runs[is_long] * [1, 0, 1])[:, None]]
        self.rows = [runs[:, 0] for runs in self._calls]  # of each call
        asked = self._calls if of_queries is of_keys else [of_queries.runs[rows] for rows in self.rows]
        self._of_queries = [_positions(runs[:, 1], runs[:, 2]) for runs in asked]
        self._of_keys = [_positions(0 * runs[:, 1], runs[:, 2]) for runs in self._calls]
        queries, keys = self._places(of_queries, self._of_queries), self._places(of_keys, self._of_keys)
        self._queries, self._keys = self._index(queries), self._index(keys)
        self._back = None if self._queries is None else self._index(np.unique(queries, return_index=True)[1], True)
        lengths = np.maximum(of_keys.runs, of_queries.runs)[~is_long, 2]
        longest = functools.cache(lambda: pattern.mask(int(lengths.max())))
        self.masks = [
            None if at >= len(short) or _is_plain(runs, pattern) else self._mask(runs, queries, longest())
            for at, (runs, queries) in enumerate(zip(self._calls, self._of_queries, strict=True))
        ]

    def queries(self, states: Tensor) -> list[Tensor]:
        """Each call's rows x heads x length x width, from tokens x heads x width."""
        return _parted(states, self._queries, self._of_queries)

    def keys(self, states: Tensor) -> list[Tensor]:
        return _parted(states, self._keys, self._of_keys)

    def joined(self, outputs: list[Tensor]) -> Tensor:
        parts = [output.flatten(0, 1) for output in outputs]
        whole = torch.cat(parts) if parts[1:] else parts[0]
        return whole if self._back is None else whole.index_select(0, self._back)

    def biased_masks(self, bias: Tensor, is_causal: bool) -> list[Tensor]:
        """Each call's mask, added to its corner of a bias by position. The sum saves nothing for the backward pass."""
        found = []
        for mask, width in zip(self.masks, (at.shape[1] for at in self._of_keys), strict=True):
            if mask is None and is_causal:
                mask = torch.ones(width, width, dtype=torch.bool, device=self._device).tril()
            corner = bias[..., :width, :width].contiguous()
            found.append(corner if mask is None else corner + mask.to(bias.dtype).log())
        return found

    def _places(self, packing: Packing, positions: list[Ints]) -> Ints:
        places = packing.host_places
        calls = zip(self._calls, positions, strict=True)
        return np.concatenate([places[runs[:, :1], at].ravel() for runs, at in calls])

    def _index(self, places: Ints, always: bool = False) -> Tensor | None:
        """The index that puts the tokens into that order, or None if they are in it already."""
        is_same = np.array_equal(places, np.arange(len(places)))
        return None if is_same and not always else sent(places, self._device)

    def _mask(self, runs: Ints, queries: Ints, of_longest: Tensor) -> Tensor:
        width = runs[:, 2].max()
        is_real = sent(np.arange(width) < runs[:, 2:], self._device)
        return (of_longest[:, :width][sent(queries, self._device)] & is_real[:, None])[:, None]


def _is_plain(runs: Ints, pattern: Pattern) -> bool:
    """Under causal attention, no real token sees the padding after it."""
    is_even = pattern.is_causal or len(set(runs[:, 2])) == 1
    return is_even and not runs[:, 1].any() and pattern.needs_no_mask(int(runs[:, 2].max()))


def taken(states: Tensor, index: Tensor | None) -> Tensor:
    """Through fp32, in which backward then adds up the gradients of a token that many rows share."""
    return states if index is None else states.float().index_select(0, index).to(states.dtype)


def _calls(runs: Ints, together_below: float, alike: float) -> list[Ints]:
    """Where a call costs more than padding does, it takes rows whose lengths are within the factor `alike`."""

    def size_of(tokens: int) -> float:
        return math.log2(tokens or 1) // math.log2(alike)

    calls = defaultdict(list)
    for row, shared, length in runs.tolist():
        kind = (size_of(length - shared), size_of(length)) if length < together_below else row
        calls[kind].append((row, shared, length))
    return list(map(np.array, calls.values()))


def _positions(starts: Ints, ends: Ints) -> Ints:
    return np.asarray(np.minimum(starts[:, None] + np.arange((ends - starts).max()), ends[:, None] - 1))


def _parted(states: Tensor, index: Tensor | None, positions: list[Ints]) -> list[Tensor]:
    states = taken(states, index)
    parts = states.split([at.size for at in positions]) if positions[1:] else [states]  # whose gradient needs no copy
    return [part.unflatten(0, at.shape).transpose(1, 2) for part, at in zip(parts, positions, strict=True)]
