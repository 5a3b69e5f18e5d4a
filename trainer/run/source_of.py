"""Which kind of source a task's dataset makes."""

import itertools
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from samestep.configs import Refusal, Split
from samestep.configs.script import LOOP
from samestep.data.seeds import Stream, reseed
from samestep.data.sources.chunked import Peers
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.iterated import IteratedSource
from samestep.data.sources.prepared import Prepared, TableSource
from samestep.data.sources.rank_split import check_not_split
from samestep.data.sources.source import Source
from samestep.data.sources.stream import FileStream, StreamedTable
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.tasks import Task, overrides

ALL_SPLITS: tuple[Split, ...] = ("train", "eval", "test")
_COMPARED = 32  # rows


def source_of(task: Task, split: Split, mesh: Mesh | None = None) -> Source | None:
    """With a mesh that has been joined, the ranks read a stream together."""
    config, data, most = task.config, task.config.data, getattr(task.config.data.max_rows, split)
    reseed(config.seed, Stream.SETUP, ALL_SPLITS.index(split) + 1)
    if (dataset := task.dataset(split)) is None:
        return None
    if isinstance(dataset, DataLoader):
        way = "collate=" if config.task == LOOP else "the task's `collate`"
        raise Refusal(
            f"samestep makes the batches itself. Give it the DataLoader's dataset, and its collate_fn as {way}."
        )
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
    if isinstance(dataset, StreamedTable):
        if getattr(task, "precompute", None):
            raise Refusal(f"Task {config.task} runs the model over all rows first, so it cannot take data.stream.")
        is_counted = not (config.run.steps or config.batch.tokens)
        return FileStream(dataset, **common, peers=peers, skip_bad=data.skip_bad, is_counted=is_counted)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        if not hasattr(dataset, "__iter__"):
            found = type(dataset).__name__
            raise Refusal(f"The {split} dataset needs __len__ and __getitem__, or __iter__. A {found} has not.")
        compares = not data.ignores("other_ranks")
        if split == "train":
            common |= {"is_counted": not config.run.steps, "accepts_changes": config.run.accept_changes}
            return IteratedSource(
                dataset, **common, peers=peers, skip_bad=data.skip_bad, most=most, compares_ranks=compares
            )
        dataset = _listed(dataset, split, most, peers, compares)
    if not len(dataset):
        raise Refusal(f"The {split} dataset has no rows.")
    source = (TableSource if isinstance(dataset, Prepared) else DatasetSource)(dataset, **common)
    return source if data.weights and split == "train" else source.first(most)


def _listed(dataset: Any, split: Split, most: int | None, peers: Peers, compares: bool) -> list[Any]:
    """The rows that rank 0 gets from an iterable."""
    rows: list[Any] = peers.broadcast(list(itertools.islice(dataset, most)) if peers.rank == 0 else None)
    if compares:
        check_not_split(rows[:_COMPARED], lambda: dataset, peers, split)
    return rows
