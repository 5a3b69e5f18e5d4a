"""Everything that is settled before a device is taken: the task, its data and the geometry."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samestep.configs.display import listed
from samestep.configs.errors import Refusal, did_you_mean
from samestep.configs.layout import Layout
from samestep.configs.schema import Config, Split
from samestep.data.fingerprint import Fingerprint, changed_files, named_files
from samestep.data.geometry import Geometry, geometry
from samestep.data.holdout import hold_out, take
from samestep.data.loader import Loader
from samestep.data.prepared import Prepared
from samestep.data.sampler import LongestFirst, Order, StepSampler
from samestep.data.seeds import Stream, reseed
from samestep.data.sizes import Examples, Indexed
from samestep.data.split import Limits
from samestep.trainer import tasks
from samestep.trainer.precision import choose_precision
from samestep.trainer.task import Task

log = logging.getLogger(__name__)

# What one more pass costs, in tokens: a GPU wants few and full micro-batches, a CPU takes many.
_OVERHEAD = {"cuda": 1024, "cpu": 32}


@dataclass(frozen=True)
class Job:
    config: Config
    layout: Layout
    precision: str
    task: Task
    examples: dict[Split, Examples]
    geometry: dict[Split, Geometry]

    @property
    def steps(self) -> int:
        return self.config.run.steps or self.config.run.epochs * self.geometry["train"].batches

    @property
    def folder(self) -> Path:
        return Path(self.config.run.dir).expanduser()

    @property
    def title(self) -> str:
        return " of ".join(filter(None, [self.config.task, self.config.model.name]))

    @property
    def hardware(self) -> str:
        return f"{self.layout.ranks} {self.layout.device} rank{'s' * (self.layout.ranks > 1)}, {self.precision}"

    def most_groups(self, split: Split) -> int:
        """In one micro-batch."""
        shape, micro = self.geometry[split], self.config.batch.micro
        return 1 if self.rows_go_alone else (shape.size if micro == "auto" else min(micro, shape.size)) // shape.group

    @property
    def rows_go_alone(self) -> bool:
        return self.task._one_at_a_time or self.task._plain

    def limits(self, split: Split, budget: int, lockstep: bool) -> Limits:
        return Limits(budget, self.most_groups(split), _OVERHEAD[self.layout.device], lockstep, self.rows_go_alone)

    def order(self, split: Split) -> Order:
        examples, groups = self.examples[split], self.geometry[split].size // self.geometry[split].group
        if split != "train":
            return LongestFirst(examples, groups)
        return StepSampler(len(examples.shapes), groups, self.config.seed, self.config.data.shuffle)

    def loader(self, split: Split, limits: Callable[[], Limits], rank: int, workers: int) -> Loader:
        batches = self.steps if split == "train" else self.geometry[split].batches
        size = self.task.size if self.task._has("size") else None
        parts = self.examples[split], self.order(split), batches, self.task.collate, size, limits, self.config.seed
        return Loader(*parts, rank, self.layout.ranks, workers, pin=self.layout.device == "cuda")


def create_task(
    config: Config, kind: type[Task] | None = None, home: Path | None = None, stored: dict[str, bool] | None = None
) -> Task:
    reseed(config.seed, Stream.SETUP)
    task = (kind or tasks.find(config.task))(config)
    task._home, task._stored = home, stored
    if config.model.lora.rank and not task._takes_lora:
        raise Refusal(f"model.lora is for Hugging Face tasks. For {config.task}, add adapters in the model's own code.")
    return task


def recall_data(task: Task, splits: Sequence[Split], trained_on: Fingerprint) -> str | None:
    """A user's `dataset` may set what its other methods need, such as a vocabulary. It ran before them in training.

    Returns why what it has set now may differ from that.
    """
    before = dict(vars(task))
    for split in () if task._built_in else splits:
        try:
            _dataset(task, split)
        except Exception as error:
            log.warning("The %s data cannot be read, so the task goes without what `dataset` sets: %s", split, error)
    names = [name for name, value in vars(task).items() if name not in before or before[name] is not value]
    if names and (changed := changed_files(trained_on, {"files": named_files(task.config, "train")})):
        return (
            f"The files of {', '.join(changed)} have changed since training, so {listed(names)}, which the task's "
            "`dataset` sets, may no longer fit the weights. Restore those files."
        )
    return None


def prepare_job(task: Task, layout: Layout, splits: Sequence[Split]) -> Job:
    """Read and check `splits`. The first must exist; the others may."""
    config = task.config
    datasets = _datasets(task, splits)
    if splits[0] not in datasets:
        raise Refusal(f"There is no {splits[0]} data. Set data.{splits[0]} to a file.")
    rows = {split: len(dataset) for split, dataset in datasets.items()}
    shapes = geometry(config.batch, layout.ranks, rows, task.group, layout.origin)
    examples = {split: _examples(task, dataset, shapes[split].group) for split, dataset in datasets.items()}
    if "train" in examples and config.eval.best:
        _check_best(task, config.eval.best, "eval" in examples)
    return Job(config, layout, choose_precision(config.precision, layout), task, examples, shapes)


def _datasets(task: Task, splits: Sequence[Split]) -> dict[Split, Indexed]:
    config, found = task.config, dict[Split, Indexed | None]()
    if config.data.holdout and {"train", "eval"} & set(splits) and (whole := _dataset(task, "train")) is not None:
        group = max(config.batch.group, task.group)
        found["train"], held = hold_out(whole, config.data.holdout, group, config.seed)
        found["eval"] = _first(held, config.data.max_rows.eval)
    parts = {split: found[split] if split in found else _dataset(task, split) for split in splits}
    return {split: dataset for split, dataset in parts.items() if dataset is not None}


def _dataset(task: Task, split: Split) -> Indexed | None:
    reseed(task.config.seed, Stream.SETUP, ("train", "eval", "test").index(split) + 1)
    dataset = task.dataset(split)
    if dataset is not None and not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise Refusal(f"The {split} data set must be map-style, with __len__ and __getitem__.")
    if dataset is not None and not len(dataset):
        raise Refusal(f"The {split} data set has no rows.")
    if dataset is None or isinstance(dataset, Prepared):  # it has read no more than data.max_rows
        return dataset
    return _first(dataset, getattr(task.config.data.max_rows, split))


def _first(dataset: Indexed, most: int | None) -> Indexed:
    if most and isinstance(dataset, Prepared):  # a row of the file may be a whole video
        most = int((np.cumsum(dataset.starts_row) <= most).sum())
    return take(dataset, np.arange(most)) if most and most < len(dataset) else dataset


def _examples(task: Task, dataset: Indexed, group: int) -> Examples:
    if isinstance(dataset, Prepared):
        return Examples(dataset, dataset.sizes, group, dataset.where)
    if not task._has("size"):
        return Examples(dataset, np.tile(np.array(task.size(None), dtype=np.int64), (len(dataset), 1)), group)
    return Examples(dataset, np.array([task.size(dataset[row]) for row in range(len(dataset))], dtype=np.int64), group)


def _check_best(task: Task, best: str, has_eval: bool) -> None:
    if not has_eval:
        raise Refusal(f"eval.best is {best}, but there is nothing to score. Set data.eval or data.holdout.")
    known = ["loss", *(task._scores or ())]
    if best not in known and (task._scores is not None or not task._has("metrics")):
        raise Refusal(f"eval.best is {best!r}, but the scores are {', '.join(known)}.{did_you_mean(best, known)}")
