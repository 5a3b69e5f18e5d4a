"""A micro-batch's rows laid end to end. Tokens that several rows begin with are laid only once."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samestep.compat.of_torch import tree_leaves, tree_map_only
from samestep.data.sources.examples import Ints

LONG = 2048  # tokens. A longer row gets no mask, wherever attention can do without
LEAST_SHARED = 16  # tokens. Fewer would save less than the masks cost that attention then needs


class Slice(NamedTuple):
    """A rank's part of a pass that is split over `count` ranks."""

    rank: int
    count: int  # type: ignore[assignment]

    def of(self, tokens: int) -> range:
        """All slices are equally long, so the last may reach past the end."""
        size = -(-tokens // self.count)
        return range(self.rank * size, (self.rank + 1) * size)


@dataclass(frozen=True)
class Packing:
    """Each row has one run of the packed tokens: its own, which are those from its `shared` up to its `length`."""

    origins: Tensor  # of each packed token, its index in the flattened padded rows
    positions: Tensor  # of each packed token, as the model numbers them
    places: Tensor  # rows x width: where each padded token is among the packed ones. Padding points to the first
    runs: Ints  # in packed order: the row, how many tokens it shares, and its length
    host_places: Ints
    slice: Slice | None = None  # if other ranks take the rest of the tokens

    @property
    def saved(self) -> int:
        """The tokens that sharing spares."""
        return int(self.runs[:, 1].sum())

    def coordinates(self) -> tuple[Ints, Ints]:
        """Each packed token's row, and its index there."""
        rows, shared, lengths = self.runs.T
        return np.repeat(rows, lengths - shared), np.concatenate(list(map(np.arange, shared, lengths)))

    def pack(self, padded: Tensor) -> Tensor:
        return padded.flatten().index_select(0, self.own(self.origins))[None]

    def own(self, values: Tensor) -> Tensor:
        """Of a value for each packed token, those of this rank. The last one fills up a slice."""
        if not self.slice:
            return values
        own = self.slice.of(len(values))
        return values[torch.arange(own.start, own.stop, device=values.device).clamp(max=len(values) - 1)]

    def unpack(self, states: Tensor) -> Tensor:
        return states[0].index_select(0, self.places.flatten()).view(*self.places.shape, -1)

    def firsts(self, states: Tensor) -> Tensor:
        """Rows x 1 x width: the state of each row's first token."""
        return states[0].index_select(0, self.places[:, 0])[:, None]


def packing_of(tokens: Ints, lengths: Ints, positions: Ints, share: float) -> Packing:
    """`tokens` are rows x width x all that the model is told of a token. A row shares at most `share` of itself."""
    rows = [row[:length] for row, length in zip(tokens, lengths, strict=True)]
    order = sorted(range(len(rows)), key=lambda row: rows[row].tobytes()) if share else list(range(len(rows)))
    places, runs, origins, total = np.zeros(tokens.shape[:2], dtype=np.int64), [], [], 0
    for before, row in zip([None, *order], order, strict=False):
        length = len(rows[row])
        most = min(int(share * length), length - 1)
        shared = 0 if before is None else common_length(rows[before], rows[row][:most])
        shared = shared if shared >= min(LEAST_SHARED, most) else 0
        places[row, :shared] = places[before or 0, :shared]
        places[row, shared:length] = np.arange(total, total := total + length - shared)
        runs.append((row, shared, length))
        origins.append(row * len(tokens[row]) + np.arange(shared, length))
    taken = np.concatenate(origins)
    return Packing(
        torch.from_numpy(taken),
        torch.from_numpy(positions.reshape(-1)[taken]),
        torch.from_numpy(places),
        np.array(runs),
        places,
    )


def common_length(first: Any, second: Any) -> int:
    """The number of entries with which two arrays begin alike."""
    most = min(len(first), len(second))
    different = np.nonzero(first[:most] != second[:most])[0]
    return int(different[0]) if len(different) else most


def packings_in(batch: Any) -> list[Packing]:
    return [leaf for leaf in tree_leaves(batch) if isinstance(leaf, Packing)]


def sliced(batch: Any, own: Slice | None) -> Any:
    return tree_map_only(Packing, lambda packing: replace(packing, slice=own), batch) if own else batch


def opening_of(ids: Any) -> bytes:
    """A row's `Encoded.opening`: a byte for each token. Tokens that it confuses can only make a cut a little worse."""
    return np.asarray(ids).astype(np.uint8).tobytes()
