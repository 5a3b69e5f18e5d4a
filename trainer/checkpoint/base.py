"""What all of a run's checkpoints share. One rank writes it before step 1, from the model as it was built.

Frozen weights keep the dtype that they came in. Where a pretrained file has them, that file is hard-linked.
"""

import json
import os
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from samestep.data.cache import remembered_sha256
from samestep.trainer.checkpoint import disk, manifest, shards

_FILE_BYTES = 2**30  # that are copied at a time


def write(run: Path, frozen: dict[str, Tensor], pretrained: Sequence[Path], add_files: Callable[[Path], None]) -> None:
    folder = manifest.base_folder(run)
    draft, files = disk.partial(folder), dict[str, Any]()
    places: dict[str, tuple[str, str]] = {}  # each tensor's file, and its key there
    with disk.writing(folder):
        try:
            draft.mkdir()
            for source in (path for path in pretrained if path.suffix == ".safetensors"):
                keys = _found_in(source, {name: tensor for name, tensor in frozen.items() if name not in places})
                size, file = source.stat().st_size, f"pretrained-{len(files)}.safetensors"
                if 2 * sum(frozen[name].nbytes for name in keys) > size:  # or a copy of the run would be mostly waste
                    checksum = remembered_sha256(source)
                    if _link(source, draft / file):
                        files[file] = {"bytes": size, "sha256": checksum}
                        places |= {name: (file, key) for name, key in keys.items()}
            for number, names in enumerate(_batches({n: t for n, t in frozen.items() if n not in places})):
                copies = {n: frozen[n].to("cpu", copy=True, memory_format=torch.contiguous_format) for n in names}
                save_file(copies, draft / (file := f"frozen-{number}.safetensors"))
                places |= {name: (file, name) for name in names}
            index = {name: _entry(frozen[name], *places[name]) for name in frozen}
            (draft / shards.INDEX).write_text(json.dumps(index))
            add_files(draft)
            manifest.commit(draft, folder, {}, files)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def _found_in(source: Path, tensors: dict[str, Tensor]) -> dict[str, str]:
    """The keys of those that the file has, bit for bit. Names do not tell: loading renames and changes some."""
    alike, keys = defaultdict(list), {}
    with safe_open(source, "pt") as file:
        if tensors:
            for key in file.offset_keys():
                stored: Tensor = file.get_tensor(key)
                alike[_outline(stored)].append((key, stored))
    for name, tensor in tensors.items():
        if tensor.is_cpu and tensor.is_contiguous():
            for key, stored in alike[_outline(tensor)]:
                if torch.equal(_bytes(tensor), _bytes(stored)):
                    keys[name] = key
                    break
    return keys


def _outline(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, *_bytes(tensor)[:32].tolist()


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _link(source: Path, target: Path) -> bool:
    try:
        os.link(source.resolve(), target)
    except OSError:  # another file system, or another user's file
        return False
    return True


def _batches(tensors: dict[str, Tensor]) -> Iterator[list[str]]:
    names, size = [], 0
    for name, tensor in tensors.items():
        names.append(name)
        if (size := size + tensor.nbytes) >= _FILE_BYTES:
            yield names
            names, size = [], 0
    if names:
        yield names


def _entry(tensor: Tensor, file: str, key: str) -> dict[str, Any]:
    shape = list(tensor.shape)
    part = {"file": file, "key": key, "offset": [0] * len(shape), "shape": shape}
    return {"dtype": str(tensor.dtype).removeprefix("torch."), "shape": shape, "parts": [part]}
