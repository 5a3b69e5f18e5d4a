"""From a task's datasets to its sources. All of this is settled before a device is taken."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from samestep.compat.attributes import replaced
from samestep.configs import Config, Refusal, Split
from samestep.configs.load import leftover_samples
from samestep.configs.script import applies, hints
from samestep.data import hub
from samestep.data.generators import Purpose, reseed
from samestep.data.geometry import check_geometry
from samestep.data.sources.chunked import Peers
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.fingerprint import Fingerprint, changed_files, named_files
from samestep.data.sources.iterated import IteratedSource, check_not_split
from samestep.data.sources.mixture import mixture_of
from samestep.data.sources.prepared import Prepared, TableSource
from samestep.data.sources.sampled import SampledSource
from samestep.data.sources.source import Source, Sources, total_steps
from samestep.data.sources.stream import FileStream, StreamedTable
from samestep.trainer.checkpoint.progress import under
from samestep.trainer.checks.best_metric import check_best
from samestep.trainer.logs.data_report import show_data
from samestep.trainer.logs.tables import hardware, title
from samestep.trainer.logs.trackers import check_installed
from samestep.trainer.run.own_metrics import functions_of
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.precision import choose_precision
from samestep.trainer.tasks import Task
from samestep.wording import IMPORTANT, listed

log = logging.getLogger(__name__)


ALL_SPLITS: tuple[Split, ...] = ("train", "eval", "test")
_COMPARED = 32  # rows
_MOST_UNKNOWN = 0.2  # of the tokens. One such token may stand for a whole sentence


def fetch(task: Task, splits: Sequence[Split], mesh: Mesh) -> None:
    """Download what the task needs, once for each node."""
    if mesh.leads:  # it asks the hub for all ranks
        task.fetch_files(splits)
    hub.pins.update(mesh.broadcast(hub.pins))
    if mesh.local_rank == 0 and not mesh.leads:  # another node asks only if it does not share the local cache
        task.fetch_files(splits)
    mesh.barrier()


def preflight(task: Task, mesh: Mesh, splits: Sequence[Split] = ALL_SPLITS) -> Sources:
    """Open the sources, and report on them and on the hardware."""
    config = task.config
    if config.device == "auto" and not mesh.on_gpu:
        log.info("No GPU was found, so this runs on the CPU.")
    check_installed(config)
    functions_of(config)  # a wrong name is refused before the data is read
    sources = open_sources(task, mesh, splits)
    precision = choose_precision(config.precision, mesh, task.overflows_fp16)
    log.info("%s on %s", title(config), hardware(mesh, precision))
    if mesh.on_gpu and not mesh.bf16:
        if config.precision == "auto":
            why = ", since this model overflows in fp16" if task.overflows_fp16 else ""
            log.info("Not every GPU has bf16, so all ranks use %s%s.", precision, why)
        elif precision in ("bf16", "tf32"):
            log.warning("Not every GPU has %s in hardware, so it brings no speed. Try precision=auto.", precision)
    for split in (split for split in leftover_samples(config) if split in sources):
        log.warning("data.%s is still the recipe's sample. Set it to a file of your own, or to null.", split)
    for warning in task.startup_warnings(precision):
        IMPORTANT.warning(warning)
    if mesh.leads:
        show_data(config.data, sources)
    return sources


def open_sources(task: Task, mesh: Mesh, splits: Sequence[Split]) -> Sources:
    """Read and check `splits`. The first must exist; the others may."""
    config, found = task.config, dict[Split, Source | None]()
    if config.data.holdout and {"train", "eval"} & set(splits) and (whole := source_of(task, "train", mesh)):
        if not isinstance(whole, DatasetSource):
            raise Refusal("data.holdout needs a dataset with __len__ and __getitem__. Give eval rows of their own.")
        found["train"], held = whole.hold_out(config.data.holdout)
        found["eval"] = replace(held, **use_of(task, "eval", mesh)).first(config.data.max_rows.eval)
    opened = (each for split in splits for each in ([found[split]] if split in found else _sets_of(task, split, mesh)))
    sources: Sources = {source.name: source for source in opened if source is not None}
    has_eval = any(source.split == "eval" for source in sources.values())
    if isinstance(train := sources.get("train"), FileStream):
        others: Any = {name: set(each.notes.input_hashes.tolist()) for name, each in sources.items() if name != "train"}
        sources["train"] = replace(train, other_inputs=others)
    if config.data.weights and "train" in sources:
        sources["train"] = mixture_of(sources["train"], config.data)
    if splits[0] not in {source.split for source in sources.values()}:
        raise Refusal(f"There is no {splits[0]} data. Set data.{splits[0]} to a file.")
    rows = {split: source.count or 0 for split, source in sources.items()}
    check_geometry(config.batch, 1 if mesh.is_elastic else mesh.data_axis.size, rows, task.group, mesh.origin)
    if "train" in sources:
        _check_steps(task, sources["train"])
        _check_known_tokens(config, sources["train"])
    if "train" in sources and applies("data.eval", config) and (best := config.eval.best):
        if not has_eval:
            raise Refusal(f"eval.best is {best}, but there is nothing to evaluate. Set data.eval or data.holdout.")
        if "eval" in leftover_samples(config):
            raise Refusal(
                "data.eval is still the recipe's sample, which would choose the best model. Set it to a file of your "
                "own, or set data.eval=null and data.holdout=0.1."
            )
        # A subclass may have further metrics than its parent names. Those of `eval.metrics` show before step 1.
        is_known = task.capabilities.names_its_metrics and task.metric_names is not None and not config.eval.metrics
        sets = [source.set_name for source in sources.values() if source.split == "eval"]
        if (best.rpartition("/")[0] or None) not in sets or is_known:
            own = dict.fromkeys(["loss", *(task.metric_names or ())], 0.0)
            check_best(task, [name for each in sets for name in under(each, own)])
    return sources


def _sets_of(task: Task, split: Split, mesh: Mesh) -> Iterator[Source | None]:
    """A split's source, or one for each named eval set. The task sees one of those at a time as `data.eval`."""
    config = task.config
    for name, data in config.data.eval_sets().items() if split == "eval" else [(None, config.data)]:
        with replaced(task, "config", replace(config, data=data) if name else config):
            source = source_of(task, split, mesh)
        yield replace(source, set_name=name) if source is not None and name else source


def _check_steps(task: Task, train: Source) -> None:
    if train.known.lengths.max() <= 1 and train.tokens:  # here all ranks read a stream's sample together
        way = hints(task.config).size
        raise Refusal(f"batch.tokens is set, but the examples have no length. {way}, or set batch.size instead.")
    if train.tokens and (most := int(train.costs(train.known).max())) > train.tokens:
        log.warning(
            f"batch.tokens is {train.tokens}, but {'a group' if train.group > 1 else 'a row'} has up to {most} "
            f"{train.unit}. One that is over the budget makes a step by itself."
        )
    total_steps(train, task.config.run)


def _check_known_tokens(config: Config, train: Source) -> None:
    if (share := train.notes.unknown_share) > _MOST_UNKNOWN and not config.data.ignores("unknown_tokens"):
        raise Refusal(
            f"{share:.0%} of data.train becomes the unknown token, so the model would not see that text. "
            "Take a model that knows this language, or add unknown_tokens to data.ignore."
        )


def recall_data(task: Task, splits: Sequence[Split], trained_on: Fingerprint) -> str | None:
    """A user's `dataset` may set what its other methods need, such as a vocabulary. It ran before them in training.

    Returns why what it has set now may differ from that.
    """
    before = dict(vars(task))
    if task.capabilities.reads_tables:
        return None
    for split in splits:
        try:
            source_of(task, split)
        except Exception as error:
            log.warning("The %s data cannot be read, so the task goes without what `dataset` sets: %s", split, error)
    names = [name for name, value in vars(task).items() if name not in before or before[name] is not value]
    if names and (changed := changed_files(trained_on, {"files": named_files(task.config, "train")})):
        return (
            f"The files of {', '.join(changed)} have changed since training, so {listed(names)}, which the task's "
            "`dataset` sets, may no longer fit the weights."
        )
    return None


def use_of(task: Task, split: Split, mesh: Mesh | None) -> dict[str, Any]:
    """The fields of a source that follow from what its rows are for."""
    batch, rows = task.config.batch, task.config.batch.size_of(split)
    generates = split != "train" and bool(task.generation_bytes(1, 1, split))
    if split == "test" and not batch.eval_size:
        rows *= max(-(-task.generated_rows * (mesh.ranks if mesh else 1) // rows), 1)
    refills = split == "test" and task.refills_slots and task.capabilities.is_self_contained
    tokens = batch.tokens if split == "train" else None
    may_pack = split == "train" or (split == "eval" and task.packs_eval_rows)  # generation takes padded rows
    ways = {"generates": generates, "refills": refills, "may_pack": may_pack}
    return {"split": split, "batch_size": rows, "tokens": tokens} | ways


def source_of(task: Task, split: Split, mesh: Mesh | None = None) -> Source | None:
    """The source of a split's rows, if there is such a split.

    With a mesh that has been joined, the ranks read a stream together.
    """
    config, data, most = task.config, task.config.data, getattr(task.config.data.max_rows, split)
    reseed(config.seed, Purpose.SETUP, ALL_SPLITS.index(split) + 1)
    if (dataset := task.dataset(split)) is None:
        return None
    if isinstance(dataset, DataLoader):
        way = hints(config).collate
        raise Refusal(f"samestep makes the batches itself. Give it the DataLoader's dataset, and {way}.")
    common: dict[str, Any] = {
        "group": max(config.batch.group, task.group),
        "size": task.size if task.capabilities.has_size else None,
        "length_unit": task.length_unit,
        "shuffle": data.shuffle,
        "seed": config.seed,
        "is_coupled": task.capabilities.has_step_loss,
    } | use_of(task, split, mesh)
    peers = Peers(mesh.rank, mesh.ranks, mesh.gather, mesh.send_out) if mesh and mesh.host_group else Peers()
    if split == "train" and (sampler := task.capabilities.sampler) is not None:
        if most or isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__"):
            raise Refusal("A sampler needs a map-style dataset, and no data.max_rows.train.")
        return SampledSource(dataset, **common, sampler=sampler)
    if isinstance(dataset, StreamedTable):
        if task.capabilities.precompute:
            raise Refusal(f"Task {config.task} runs the model over all rows first, so it cannot take data.stream.")
        is_counted = not (config.run.steps or config.batch.tokens)
        return FileStream(dataset, **common, peers=peers, skip_bad=data.skip_bad, is_counted=is_counted)
    if isinstance(dataset, IterableDataset) or not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        if not hasattr(dataset, "__iter__"):
            found = type(dataset).__name__
            raise Refusal(f"The {split} dataset needs __len__ and __getitem__, or __iter__. A {found} has not.")
        compares = not data.ignores("other_ranks")
        if split == "train":
            common |= {"is_counted": not config.run.steps, "accepts_changes": config.run.accept_changes, "most": most}
            return IteratedSource(dataset, **common, peers=peers, skip_bad=data.skip_bad, compares_ranks=compares)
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
