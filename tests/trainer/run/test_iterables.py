"""Datasets that can only be iterated: a user's own, and the streams of `datasets`."""

import itertools
import logging
import os
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import IterableDataset

import samestep
from samestep import Refusal
from samestep.data.sources.iterated import IteratedSource
from samestep.trainer.run.sources import source_of
from samestep.trainer.step.rendezvous import join
from support.ranks import on_ranks
from support.toy import Toy, toy

ROWS = 700


class Plain(IterableDataset):
    """Shuffled by the global generator, as a script's often is."""

    def __iter__(self):
        for row in random.sample(range(ROWS), ROWS):
            yield {"row": row}


class Stateful(IterableDataset):
    at = 0

    def __iter__(self):
        while self.at < ROWS:
            self.at += 1
            yield {"row": self.at - 1}
        self.at = 0

    def state_dict(self):
        return {"at": torch.tensor(self.at)}

    def load_state_dict(self, state):
        self.at = int(state["at"])


class WithAnArray(Stateful):
    """A state that a checkpoint cannot be trusted with."""

    def state_dict(self):
        return {"at": np.array(self.at)}


def of_datasets(shuffled):
    datasets = pytest.importorskip("datasets")
    stream = datasets.Dataset.from_dict({"row": list(range(ROWS))}).to_iterable_dataset(7)
    return stream.shuffle(seed=1, buffer_size=50) if shuffled else stream


def steps(dataset, cursor, count):
    source = IteratedSource(dataset, "train", 100)
    assert len(source.known.rows) >= 256  # as a run begins
    for _ in range(count):
        examples, cursor = source.next(cursor)
        yield [example["row"] for example in source.load_all(examples)], cursor


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (Plain, "has no state that can be saved (state_dict), so its first 500 rows are read again"),
        (Stateful, "goes on from its saved state"),
        (WithAnArray, "does not come back to the same row from its saved state"),
        (lambda: of_datasets(False), "goes on from its saved state"),
        (lambda: of_datasets(True), "does not come back to the same row from its saved state"),
    ],
)
def test_a_resume_uses_a_state_that_works_and_else_skips(make, said, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("samestep"), "propagate", True)
    caplog.set_level(logging.INFO, "samestep")
    whole = list(steps(make(), {}, 16))
    for start in 0, 7:
        assert sorted(row for rows, _ in whole[start : start + 7] for row in rows) == list(range(ROWS))
    for at in 4, 6, 11:
        resumed = steps(make(), whole[at][1], 15 - at)
        assert [rows for rows, _ in resumed] == [rows for rows, _ in whole[at + 1 :]]
    assert said in caplog.text
    assert "is not the one" not in caplog.text


def test_a_state_that_loses_rows_is_found_out_whatever_they_hold():
    def pictures(cursor, count):
        source = IteratedSource(
            of_datasets(True).map(lambda row: {"row": Image.new("I", (1, 1), row["row"])}), "train", 100
        )
        for _ in range(count):
            examples, cursor = source.next(cursor)
            yield [example["row"].getpixel((0, 0)) for example in source.load_all(examples)], cursor

    first = list(pictures({}, 3))
    assert sorted(row for rows, _ in [*first, *pictures(first[-1][1], 4)] for row in rows) == list(range(ROWS))


def test_a_data_loader_is_not_taken_for_a_dataset():
    class Batched(Toy):
        def dataset(self, split):
            return torch.utils.data.DataLoader(super().dataset(split), 4)

    with pytest.raises(Refusal, match="makes the batches itself"):
        source_of(Batched(toy()), "train")


def test_a_loop_takes_steps_in_tokens():
    rows, model = [torch.ones(at % 7 + 1) for at in range(60)], torch.nn.Linear(1, 1)
    settings, seen = {"wandb.mode": "disabled", "device": "cpu", "batch.tokens": 20}, []
    loop = samestep.Loop(
        model,
        rows,
        None,
        epochs=1,
        shuffle=False,
        dir="run",
        collate=list,
        size=lambda row: samestep.Size(len(row)),
        settings=settings,
    )

    def loss(model, batch):
        seen[-1] = list(map(len, batch))
        return sum(model(row[:, None]).mean() for row in batch)

    for step in loop:
        seen.append([])
        step.backward(loss)
        model.zero_grad()
    expected = [[]]
    for row in rows:
        expected += [[]] * (sum(expected[-1]) + len(row) > 20)
        expected[-1].append(len(row))
    assert list(map(sorted, seen)) == list(map(sorted, expected))


def fit(dataset, count):
    torch.manual_seed(0)
    model, seen = torch.nn.Linear(1, 1), []
    settings = {"wandb.mode": "disabled", "checkpoint.every": 1, "device": "cpu"}
    loop = samestep.Loop(model, dataset, 60, steps=count, dir="run", settings=settings)
    loop.keep(optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))

    def loss(model, batch):
        seen[-1] = batch["row"].tolist()
        return (model(batch["row"][:, None] / ROWS) - 1).square().sum()

    for step in loop:
        seen.append([])
        step.backward(loss)
        optimizer.step()
    return seen, model.weight.item()


class Unseeded(IterableDataset):
    """Each process has an order of its own."""

    def __iter__(self):
        return ({"row": row} for row in random.Random(os.getpid()).sample(range(120), 120))


def test_all_ranks_see_one_order_and_take_the_plain_step():
    ranks = on_ranks(3, lambda place: in_loop(place, Unseeded(), 2))
    steps = [sorted(itertools.chain(*of_step)) for of_step in zip(*(seen for seen, _ in ranks), strict=True)]
    assert sorted(steps[0] + steps[1]) == list(range(120))
    torch.manual_seed(0)
    optimizer = torch.optim.SGD((model := torch.nn.Linear(1, 1)).parameters(), 0.1)
    for rows in steps:
        optimizer.zero_grad()
        (model(torch.tensor(rows)[:, None] / ROWS) - 1).square().mean().backward()
        optimizer.step()
    assert [weight for _, weight in ranks] == pytest.approx([model.weight.item()] * 3, rel=1e-5)


def in_loop(place, *arguments):
    world = {"RANK": place.rank, "LOCAL_RANK": place.rank, "WORLD_SIZE": place.ranks, "LOCAL_WORLD_SIZE": place.ranks}
    os.environ.update({name: str(value) for name, value in world.items()})
    return fit(*arguments)


def test_a_generator_serves_one_epoch_and_then_the_run_is_saved():
    with pytest.raises(Refusal, match=r"A generator runs only once(.|\n)*Step 7 is saved"):
        fit(({"row": row} for row in range(400)), 9)


def test_without_a_length_the_steps_have_to_be_stated():
    with pytest.raises(Refusal, match=r"run\.steps"):
        fit(Plain(), None)


@pytest.mark.parametrize(("claimed", "said"), [(300, "more"), (1400, "fewer")])
def test_a_wrong_length_is_refused_only_if_the_run_goes_by_it(claimed, said):
    def epochs(claimed, is_counted):
        dataset = type("Sized", (Plain,), {"__len__": lambda _: claimed})()
        source, cursor = IteratedSource(dataset, "train", 100, is_counted=is_counted), {}
        for _ in range(7):
            cursor = source.next(cursor)[1]
        return cursor["epoch"]

    assert epochs(claimed, False) == epochs(ROWS, True) == 1
    with pytest.raises(Refusal, match=f"gives {said} rows in an epoch than the {claimed:,}"):
        epochs(claimed, True)


@pytest.mark.parametrize("split", ["train", "eval"])
def test_one_that_splits_itself_by_rank_is_refused(split):
    def first_rows(place, *overrides):
        task = Toy(toy(*overrides))
        task.dataset = lambda _: (row for row in torch.eye(40)[place.rank :: 2])
        task.size = lambda _: samestep.Size()
        return len(source_of(task, split, join(place, "cpu")).known.rows)

    with pytest.raises(Refusal, match=f"The {split} dataset gives rank 1 other rows than rank 0"):
        on_ranks(2, first_rows)
    assert on_ranks(2, lambda place: first_rows(place, "data.ignore=[other_ranks]")) == [20, 20]
