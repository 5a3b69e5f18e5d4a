"""Building and moving batches: tensors in any nest of dicts, lists, tuples and dataclasses."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.weak import WeakIdKeyDictionary

from samestep.compat import of_torch

_SOURCES = WeakIdKeyDictionary()


def map_tensors(change: Callable[[torch.Tensor], Any], batch: Any) -> Any:
    if isinstance(batch, torch.Tensor):
        return change(batch)
    return _map_members(lambda member: map_tensors(change, member), batch)


def to_device(batch: Any, device: torch.device) -> Any:
    """An object with a `to` method of its own moves itself. The given batch stays where it is."""
    if isinstance(batch, torch.Tensor):
        moved = batch.to(device, non_blocking=True)
        if moved is not batch and not batch.is_floating_point() and not torch.is_inference_mode_enabled():
            _SOURCES[moved] = batch, of_torch.version_of(moved)
        return moved
    move = functools.partial(to_device, device=device)
    if not _moves_itself(batch):
        return _map_members(move, batch)
    # The tensors of a mapping go first, because the `to` of transformers' mappings would wait for each copy.
    own = _map_members(move, batch) if isinstance(batch, MutableMapping) else copy.copy(batch)
    moved = own.to(device)
    return own if moved is None else moved


def as_collated(tensor: Any) -> torch.Tensor | None:
    """The whole numbers that `to_device` has moved, on the host, where reading them does not wait for the device."""
    source, version = _SOURCES.get(tensor, (None, 0)) if isinstance(tensor, torch.Tensor) else (None, 0)
    return source if source is not None and version == of_torch.version_of(tensor) else None


def _moves_itself(batch: Any) -> bool:
    return callable(getattr(type(batch), "to", None))


def _map_members(change: Callable[[Any], Any], batch: Any) -> Any:
    """A copy of a container with changed members. Anything else stays as it is."""
    if isinstance(batch, Mapping):
        changed = copy.copy(batch) if isinstance(batch, MutableMapping) and _moves_itself(batch) else {}
        changed.update({key: change(value) for key, value in batch.items()})
        return changed
    if isinstance(batch, list | tuple):
        items = list(map(change, batch))
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        fields = [field.name for field in dataclasses.fields(batch) if field.init]
        return dataclasses.replace(batch, **{name: change(getattr(batch, name)) for name in fields})
    return batch


def pad(rows: Sequence[Any], value: float, *, left: bool = False) -> torch.Tensor:
    """Stack arrays that differ in their first dimension. Whole numbers become int64, others float32."""
    arrays = [np.asarray(row) for row in rows]
    dtype = np.float32 if any(array.size and array.dtype.kind == "f" for array in arrays) else np.int64
    tensors = [torch.from_numpy(array.astype(dtype)) for array in arrays]
    return pad_sequence(tensors, batch_first=True, padding_value=value, padding_side="left" if left else "right")


def padded_inputs(ids: Sequence[Any], pad_id: int, *, left: bool = False) -> dict[str, torch.Tensor]:
    """`input_ids` and their `attention_mask`."""
    ones = [np.ones(len(row), dtype=np.int64) for row in ids]
    return {"input_ids": pad(ids, pad_id, left=left), "attention_mask": pad(ones, 0, left=left)}
