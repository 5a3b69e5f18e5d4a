"""Which kind of source a task's dataset makes."""

import itertools
from collections import Counter
from dataclasses import fields, replace
from pathlib import PurePath
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from samestep.configs import Refusal, Split
from samestep.configs.schema import Data
from samestep.data import cache
from samestep.data.seeds import Stream, reseed
from samestep.data.sources.chunked import Peers
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.iterated import IteratedSource
from samestep.data.sources.mixture import Mixture
from samestep.data.sources.prepared import Prepared, TableSource
from samestep.data.sources.source import Notes, Source
from samestep.data.sources.stream import FileStream, Streamed
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Task, overrides

ALL_SPLITS: tuple[Split, ...] = ("train", "eval", "test")


def source_of(task: Task, split: Split, mesh: Mesh | None = None) -> Source | None:
    """With a mesh that has been joined, the ranks read a stream together."""
    config, data, most = task.config, task.config.data, getattr(task.config.data.max_rows, split)
    reseed(config.seed, Stream.SETUP, ALL_SPLITS.index(split) + 1)
    if (dataset := task.dataset(split)) is None:
        return None
    common: dict[str, Any] = {
        "split": split,
        "batch_size": config.batch.size_of(split),
        "tokens": config.batch.tokens if split == "train" else None,
        "group": max(config.batch.group, task.group),
        "size": task.size if overrides(task, "size") else None,
        "length_unit": task.length_unit,
        "shuffle": data.shuffle,
        "seed": config.seed,
        "is_coupled": overrides(task, "step_loss"),
    }
    peers = Peers(mesh.rank, mesh.ranks, mesh.gather, mesh.send_out) if mesh and mesh.host_group else Peers()
    if isinstance(dataset, Streamed):
        if getattr(task, "precompute", None):
            raise Refusal(f"Task {config.task} runs the model over all rows first, so it cannot take data.stream.")
        is_counted = not (config.run.steps or config.batch.tokens)
        return FileStream(dataset, **common, peers=peers, skip_bad=data.skip_bad, is_counted=is_counted)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        if not hasattr(dataset, "__iter__"):
            found = type(dataset).__name__
            raise Refusal(f"The {split} dataset needs __len__ and __getitem__, or __iter__. A {found} has not.")
        if split == "train":
            return IteratedSource(dataset, **common, peers=peers, skip_bad=data.skip_bad, most=most)
        dataset = peers.broadcast(list(itertools.islice(dataset, most)) if peers.rank == 0 else None)
    if not len(dataset):
        raise Refusal(f"The {split} dataset has no rows.")
    source = (TableSource if isinstance(dataset, Prepared) else DatasetSource)(dataset, **common)
    return source if data.weights and split == "train" else source.first(most)


def mixture_of(whole: Source, data: Data) -> Mixture:
    """Each entry of `data.train` as a source by itself, with a seed of its own."""
    entries = data.paths("train")
    seeds = np.random.SeedSequence(whole.seed).generate_state(len(entries)).tolist()
    parts: list[Source]
    if isinstance(whole, TableSource):
        parts = [replace(whole.of_entry(at), seed=seed) for at, seed in enumerate(seeds)]
        notes = whole.notes
    elif isinstance(whole, FileStream):
        datasets = [replace(whole.dataset, data=each) for each in data.mixed()]
        parts = [replace(whole, dataset=dataset, seed=seed) for dataset, seed in zip(datasets, seeds, strict=True)]
        notes = _together([part.notes for part in parts])
    else:
        raise Refusal("data.weights mixes files that samestep reads, but this task has a `dataset` of its own.")
    for entry, part in zip(entries, parts, strict=True):
        if part.count == 0:
            raise Refusal(f"{entry} has no rows to train on. Remove it from data.train, with its weight.")
        if part.count and part.count % part.group:
            raise Refusal(f"{entry} has {part.count} rows, which would cut a group of {part.group} (batch.group).")
    identity = cache.key_of([part.notes.fingerprint for part in parts]) if isinstance(whole, FileStream) else None
    notes = replace(notes, fingerprint=identity or cache.key_of(notes.fingerprint, [part.count for part in parts]))
    common = {field.name: getattr(whole, field.name) for field in fields(Source)}
    return Mixture(**common, parts=dict(zip(_names(entries), parts, strict=True)), weights=data.weights, found=notes)


def _together(notes: list[Notes]) -> Notes:
    return Notes(
        encodings={file: name for each in notes for file, name in each.encodings.items()},
        counts=sum((each.counts for each in notes), Counter[str]()),
        truncated=sum(each.truncated for each in notes),
        classes=sum((each.classes for each in notes), Counter[str]()),
    )


def _names(entries: list[str]) -> list[str]:
    """For the log: the shortest kind that tells them apart."""
    kinds = [[PurePath(entry).name for entry in entries], entries]
    numbered = [f"{at}:{entry}" for at, entry in enumerate(entries, 1)]
    return next((names for names in kinds if len(set(names)) == len(names)), numbered)
