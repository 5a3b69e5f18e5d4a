"""torch.distributed.checkpoint on safetensors files and a JSON index.

torch decides which rank writes what, and how shards map onto another world size. Its own files
are pickles, which can run code and are tied to its version, so the storage is ours.
"""

import contextlib
import json
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from torch import Tensor
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.futures import Future

INDEX = "index.json"
Index = dict[str, dict[str, Any]]  # name -> dtype, shape, and parts with file, offset, shape and perhaps key


def snapshot(state: dict[str, Tensor], rank: int, group: Any) -> tuple[str, dict[str, Tensor], Index]:
    """A host copy of this rank's part of `state`, with its file name and index. All ranks must call it."""
    writer = _Snapshot(f"rank-{rank}.safetensors")
    with _alone_on_purpose():
        dcp.save(state, storage_writer=writer, process_group=group, no_dist=group is None)  # type: ignore[attr-defined]
    return writer.file, writer.tensors, writer.index


def merge(indexes: list[Index]) -> Index:
    whole: Index = {}
    for index in indexes:
        for name, entry in index.items():
            whole.setdefault(name, entry | {"parts": []})["parts"] += entry["parts"]
    return whole


def read_index(folder: Path) -> Index:
    index: Index = json.loads((folder / INDEX).read_text())
    return index


def load(state: dict[str, Tensor], folder: Path) -> None:
    """Fill the tensors of `state` in place. Each rank reads just the parts that it holds."""
    with _alone_on_purpose(), torch.no_grad():
        dcp.load(state, storage_reader=_Reader(folder), no_dist=True)  # type: ignore[attr-defined]


def read(folder: Path, index: Index, name: str) -> Tensor:
    """One whole tensor. Unless ranks had divided it, it is a view of its file, and is read only on use."""
    entry = index[name]
    files: list[Any] = [safe_open(folder / Path(part["file"]).name, "pt") for part in entry["parts"]]
    parts = [file.get_tensor(_key_of(name, part)) for file, part in zip(files, entry["parts"], strict=True)]
    if len(parts) == 1:
        return parts[0]  # type: ignore[no-any-return]
    whole = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]))
    for part, values in zip(entry["parts"], parts, strict=True):
        whole[tuple(slice(at, at + size) for at, size in zip(part["offset"], part["shape"], strict=True))] = values
    return whole


@contextlib.contextmanager
def _alone_on_purpose() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
        yield


def _key(name: str, offset: Any) -> str:
    return f"{name}@{','.join(map(str, offset))}"


def _key_of(name: str, part: dict[str, Any]) -> str:
    return part.get("key") or _key(name, part["offset"])


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _NoPlanning:
    """The parts of torch's storage interfaces that we have no use for."""

    def reset(self, *_: Any, **__: Any) -> None: ...

    set_up_storage_writer = set_up_storage_reader = finish = reset

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class _Snapshot(_NoPlanning, dcp.storage.StorageWriter):
    def __init__(self, file: str) -> None:
        self.file = file
        self.tensors: dict[str, Tensor] = {}
        self.index: Index = {}

    def write_data(self, plan: Any, planner: Any) -> Future[Any]:
        for item in plan.items:
            part, whole = planner.resolve_data(item).detach(), item.tensor_data
            dtype = str(part.dtype).removeprefix("torch.")
            entry = self.index.setdefault(item.index.fqn, {"dtype": dtype, "shape": list(whole.size), "parts": []})
            if part.numel():
                offset = list(whole.chunk.offsets)
                entry["parts"].append({"file": self.file, "offset": offset, "shape": list(part.shape)})
                copy = part.to("cpu", copy=True, memory_format=torch.contiguous_format)
                self.tensors[_key(item.index.fqn, offset)] = copy
        return _done([])


class _Reader(_NoPlanning, dcp.storage.StorageReader):
    def __init__(self, folder: Path) -> None:
        self.folder, self.index = folder, read_index(folder)

    def read_metadata(self, *_: Any, **__: Any) -> Any:
        tensors: dict[str, Any] = {
            name: TensorStorageMetadata(
                TensorProperties(getattr(torch, entry["dtype"])),
                torch.Size(entry["shape"]),
                [ChunkStorageMetadata(torch.Size(p["offset"]), torch.Size(p["shape"])) for p in entry["parts"]],
            )
            for name, entry in self.index.items()
        }
        return dcp.metadata.Metadata(tensors)

    def read_data(self, plan: Any, planner: Any) -> Future[Any]:
        files: dict[str, Any] = {}
        for item in plan.items:
            name = item.storage_index.fqn
            part = self.index[name]["parts"][item.storage_index.index]
            if part["file"] not in files:
                files[part["file"]] = safe_open(self.folder / Path(part["file"]).name, "pt")
            stored = files[part["file"]].get_tensor(_key_of(name, part))
            region = tuple(slice(a, a + n) for a, n in zip(item.storage_offsets, item.lengths, strict=True))
            target = planner.resolve_tensor(item).detach()
            planner.commit_tensor(item, target.copy_(stored[region]))
        return _done(None)
