"""The processes that load steps ahead."""

import gc
import os
import pickle
import resource
from pathlib import Path

import psutil
import pytest
import torch
from torch import nn

import samestep
from samestep.data.cut import Limits
from samestep.data.loader import Loader
from samestep.data.parcel import Parcel
from samestep.data.sources.dataset import DatasetSource
from samestep.trainer.run import commands
from samestep.trainer.step.passes import Collator
from support.ranks import cli, first_then_long, on_ranks, train
from support.toy import Toy, toy, toy_file


def test_each_epoch_has_a_new_order_and_loader_workers_do_not_change_it():
    rows = [report.rows for report in train(toy("options.rows=24", "data.workers=1"), 2, Toy)]
    epochs = [tuple(rows[at] + rows[at + 1]) for at in (0, 2, 4)]
    assert len(set(epochs)) == 3
    assert all(sorted(epoch) == list(range(24)) for epoch in epochs)
    assert [report.rows for report in train(toy("options.rows=24", "run.dir=again"), 1, Toy)] == rows


@pytest.mark.parametrize("ranks", first_then_long([1, 2]))
def test_a_bad_row_in_a_worker_ends_the_run_at_once_and_is_not_retried(ranks):
    result = cli("train", toy_file("task=support.faults:BadRow", "run.epochs=1", "data.workers=1"), "--gpus", ranks)
    assert (result.returncode, Path("struck").read_text()) == (1, ".")
    assert all(part in result.stderr for part in ("image file is truncated", "While loading row 17"))


class Heavy(Toy):
    """32 MiB of weights, and three times as much in gradients and optimizer state."""

    def model(self):
        self.offset = torch.tensor(1.0)
        model = super().model()
        model.ballast = nn.Parameter(torch.ones(2**23))
        return model

    def collate(self, examples):
        return super().collate(examples) | {"offset": self.offset}

    def loss(self, model, batch):
        return super().loss(model, batch) + model.ballast[0] * batch["offset"] * len(batch["x"])


@pytest.mark.long
def test_workers_keep_no_copy_of_the_optimizer_and_end_with_the_run():
    def mebibytes_of_workers(place):
        reports = commands.train(toy("data.workers=1", "run.steps=4", "eval.every=2"), place, Heavy)
        sizes = [[child.memory_full_info().uss / 2**20 for child in psutil.Process().children()] for _ in reports]
        return sizes[-1], psutil.Process().children()

    for sizes, left in on_ranks(2, mebibytes_of_workers):
        assert 0 < max(sizes) < 64
        assert left == []


def test_a_dataset_that_is_a_tensor_has_its_rows_named_and_recovers_from_running_out_of_memory():
    class OfTensor(samestep.Task):
        error = torch.OutOfMemoryError

        def dataset(self, split):
            return torch.ones(12, 3) if split == "train" else None

        def model(self):
            return nn.Linear(3, 1)

        def loss(self, model, batch):
            if type(batch) is torch.Tensor and len(batch) > 3:
                raise self.error("too many rows")
            return model(batch).sum()

    assert len(train(toy(), 1, OfTensor)) == 3
    OfTensor.error = ValueError
    with pytest.raises(ValueError, match=r"micro-batch of \d+ rows: row 0, row \d"):
        train(toy("run.dir=other"), 1, OfTensor)


def test_a_datasets_own_attributes_do_not_choose_its_source():
    class Recordings(list):
        source_type = "wav"

    class Recorded(Toy):
        def dataset(self, split):
            rows = super().dataset(split)
            return Recordings(rows[at] for at in range(len(rows)))

    assert len(train(toy("run.steps=1"), task=Recorded)) == 1


def test_the_rows_of_a_group_that_go_apart_are_collated_with_the_same_random_numbers():
    source = DatasetSource(range(3), "train", 3, group=3)
    micros = Loader(source, Collator(lambda _: torch.rand(()).item())).load(source.known, Limits(3, 1, 0, apart=True))
    assert [micro.rows.tolist() for micro in micros] == [[0], [1], [2]]
    assert len({micro.batch for micro in micros}) == 1


def test_a_loader_worker_leaves_its_parents_garbage_alone():
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            Path(f"freed-by-{os.getpid()}").touch()

    class Collecting(Toy):
        def collate(self, examples):
            if torch.utils.data.get_worker_info():
                gc.collect()
            return super().collate(examples)

    gc.disable()
    try:
        Garbage()
        train(toy("data.workers=1", "run.steps=1"), task=Collecting)
    finally:
        gc.enable()
    gc.collect()
    assert [path.name for path in Path().glob("freed-*")] == [f"freed-by-{os.getpid()}"]


def test_a_step_may_have_more_tensors_than_a_process_may_open_files():
    def work(place):
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        settings = "options.rows=200", "batch={size: 200, micro: 1}", "run.steps=1", "data.workers=1"
        return [report.loss for report in commands.train(toy(*settings), place, Toy)]

    (expected,) = train(toy("options.rows=200", "batch.size=200", "run={steps: 1, dir: one}"), 1, Toy)
    assert on_ranks(2, work, seconds=40) == [[pytest.approx(expected.loss)]] * 2


def test_a_parcel_holds_any_tensors():
    values = torch.arange(24.0).view(2, 3, 4)
    given = [
        values.mT,
        values[:, 1],
        values.bfloat16(),
        values > 3,
        values[0, 0, 1],
        values[:0],
        values[0].expand(2, 3, 4),
    ]
    given += [values.to_sparse(), nn.Parameter(values)]
    opened = pickle.loads(pickle.dumps(Parcel({"tensors": given, "text": "a"})))
    assert opened["text"] == "a"
    torch.testing.assert_close(opened["tensors"], given, rtol=0, atol=0)
