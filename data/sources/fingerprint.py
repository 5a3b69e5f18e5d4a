"""Telling whether a split still has the content that it had when a checkpoint was written."""

import glob
import hashlib
import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from samestep.compat.of_torch import tree_leaves
from samestep.configs import Config, Split
from samestep.configs.typed import dotted
from samestep.data.cache import remembered_sha256
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.sampled import SampledSource
from samestep.data.sources.source import Source

_SAMPLED = 32
_SAMPLED_IN_MEMORY = 2048
_DATA_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".npy", ".npz", ".pt", ".pkl", ".h5", ".xlsx", ".gz")

Fingerprint = dict[str, Any]


def fingerprint(source: Source, config: Config) -> Fingerprint:
    """All rows of a table count. Of a user's dataset, which may be slow to read, some do, and the files behind it."""
    if source.notes.fingerprint:
        rows = None if source.is_sampled else source.count
        return {"rows": rows, "sha256": source.notes.fingerprint, "optional": source.notes.optional_cells}
    if not isinstance(source, DatasetSource):  # it can only be iterated, and is compared where it resumes
        return {"rows": None, "files": named_files(config, source.split)}
    sample = _sample(source, _SAMPLED)
    outline = hashlib.sha256("".join(repr(_outline(example)) for example in sample).encode()).hexdigest()
    if isinstance(source.dataset, list | tuple | torch.Tensor | np.ndarray | TensorDataset):
        sample = _sample(source, min(len(source), _SAMPLED_IN_MEMORY))
    found = {"rows": len(source), "sha256": outline, "files": named_files(config, source.split)} | values_of(sample)
    return found | {"order": source.order_checksum if isinstance(source, SampledSource) else None}


def is_same(a: Fingerprint, b: Fingerprint) -> bool:
    """Whether two fingerprints agree, in the keys that both have."""
    if "floats" in a and "floats" in b and abs(a["floats"][0] - b["floats"][0]) > 1e-5 * a["floats"][1]:
        return False
    return not changed_files(a, b) and all(a[key] == b[key] for key in a.keys() & b.keys() - {"floats", "files"})


def changed_files(a: Fingerprint, b: Fingerprint) -> list[str]:
    """The settings whose files differ. A file that only one has seen is an output of the task."""
    then, now = a.get("files", {}), b.get("files", {})
    return sorted(key for key in then.keys() & now.keys() if then[key] != now[key])


def _sample(source: DatasetSource, count: int) -> list[Any]:
    return [source.load(row) for row in np.linspace(0, len(source) - 1, count).astype(int).tolist()]


def named_files(config: Config, split: Split) -> dict[str, list[str]]:
    """Checksums of the files that the split's setting or an option names, by setting."""
    options = dotted(config.options, "options.")
    names = {key: [str(value)] for key, value in options if str(value).endswith(_DATA_SUFFIXES)}
    names[f"data.{split}"] = config.data.paths(split) or config.data.paths("train")

    def checksums(name: str) -> list[str]:
        paths = sorted({name, *glob.glob(os.path.expanduser(name))})
        return [remembered_sha256(Path(path)) for path in paths if os.path.isfile(path)]

    return {key: found for key in names if (found := [value for name in names[key] for value in checksums(name)])}


def values_of(sample: list[Any]) -> Fingerprint:
    """A checksum of all but the floats, and a signed sum of those with its scale, to be compared within rounding."""
    exact, floats = hashlib.sha256(), [np.zeros(1)]
    for leaf in tree_leaves(sample):
        if isinstance(leaf, torch.Tensor):
            leaf = (leaf.detach().float() if leaf.is_floating_point() else leaf).cpu().numpy()
        if isinstance(leaf, np.ndarray | np.generic | float) and (array := np.ravel(leaf)).dtype.kind in "biuf":
            some = array[:: len(array) // 256 + 1]
            if array.dtype.kind == "f":
                floats.append(some)
            else:
                exact.update(some.astype(np.int64).tobytes())
        else:
            exact.update(repr(_outline(leaf)).encode())
    values = np.nan_to_num(np.concatenate(floats), posinf=0, neginf=0)
    weights = np.sin(np.arange(len(values)))
    return {"exact": exact.hexdigest(), "floats": [float(values @ weights), float(np.linalg.norm(values))]}


def checksum_of(example: Any) -> str:
    """A checksum of all of an example's content. Unlike the outline, it may differ between machines."""
    leaves = [leaf.cpu().double().numpy(force=True) if torch.is_tensor(leaf) else leaf for leaf in tree_leaves(example)]
    return hashlib.sha256(pickle.dumps(leaves)).hexdigest()[:16]


def outline_of(example: Any) -> str:
    return hashlib.sha256(repr(_outline(example)).encode()).hexdigest()[:16]


def _outline(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        value = (value.detach().double() if value.is_floating_point() else value).cpu().numpy()
    if isinstance(value, np.ndarray | np.generic | float):
        array = np.asarray(value)
        if array.dtype.kind != "f":
            return array.tolist()
        # Floats differ in their last bits between machines, so only their rough size counts.
        return array.shape, f"{np.abs(array, dtype=np.float64).sum():.2e}"
    if isinstance(value, Mapping):
        return [(str(key), _outline(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return [_outline(item) for item in value]
    return value if isinstance(value, str | bytes | int | None) else type(value).__name__
