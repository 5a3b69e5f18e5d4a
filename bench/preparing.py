"""Preparing a table, beside `datasets.map` with the same tokenizer and cores, and starting on a huge dataset.

Usage: python bench/preparing.py
"""

import csv
import multiprocessing
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from samestep.configs.load import RECIPES, load
from samestep.data.processes import cores
from samestep.launch.process import quieten_libraries

MODEL = "sentence-transformers/all-MiniLM-L6-v2"


def write(table: Path, rows: int, characters: int) -> None:
    sample = list(csv.reader((RECIPES / "samples/classification/train.csv").read_text().splitlines()))
    rng = random.Random(0)
    with table.open("w", newline="") as file:
        csv.writer(file).writerow(sample[0])
        for at in range(rows):
            texts = [text for _, text in rng.choices(sample[1:], k=characters // 30 + 1)]
            csv.writer(file).writerow(
                [sample[1 + at % 9][0], f"{' '.join(texts)[: characters or None]} {at}"[-(10**7) :]]
            )


def by_samestep(folder: Path) -> Callable[[], object]:
    from samestep.trainer.tasks import create_task

    os.environ["SAMESTEP_CACHE"] = str(folder / "cache")
    create_task(load("classification", [f"model.name={MODEL}"])).dataset("train")  # the imports
    config = load("classification", [f"model.name={MODEL}", f"data.train={folder}/train.csv", "data.max_length=512"])
    return lambda: create_task(config).dataset("train")


def by_datasets(folder: Path, processes: int | None) -> Callable[[], object]:
    """In one process the tokenizer uses all cores by itself."""
    import datasets
    import transformers

    os.environ["TOKENIZERS_PARALLELISM"] = str(not processes).lower()
    datasets.disable_progress_bars()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def work() -> object:
        table = datasets.Dataset.from_csv(str(folder / "train.csv"), cache_dir=str(folder / f"cache{processes}"))
        return table.map(
            lambda rows: tokenizer(rows["text"], truncation=True, max_length=512), batched=True, num_proc=processes
        )

    return work


def on_a_huge_dataset(folder: Path, has_sizes: bool) -> Callable[[], object]:
    import torch
    import torch._dynamo  # the optimizer imports it

    import samestep
    import samestep.trainer.run.own_loop.loop

    class Rows:
        def __len__(self) -> int:
            return 50_000_000

        def __getitem__(self, row: int) -> torch.Tensor:
            return torch.full((4,), row % 7.0)

    def work() -> None:
        model, size = torch.nn.Linear(4, 1), (lambda row: samestep.Size(int(row[0]) + 1)) if has_sizes else None
        settings = {"wandb.mode": "disabled"}
        loop = samestep.Loop(model, Rows(), 32, steps=1, dir=folder / f"run{has_sizes}", size=size, settings=settings)
        loop.keep(optimizer=(optimizer := torch.optim.SGD(model.parameters(), 0.1)))
        for step in loop:
            step.backward(lambda model, rows: model(rows).square().sum())
            optimizer.step()

    return work


def measure(name: str, set_up: Callable[..., Callable[[], object]], *arguments: object) -> None:
    quieten_libraries()
    work = set_up(*arguments)
    before, began, times = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.monotonic(), os.times()
    work()
    seconds, cpu = time.monotonic() - began, sum(os.times()[:4]) - sum(times[:4])
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    print(f"| {name} | {seconds:.1f} | {cpu:.1f} | {grown:.0f} |", flush=True)


def apart(*arguments: object) -> None:
    (process := multiprocessing.get_context("spawn").Process(target=measure, args=arguments)).start()
    process.join()


if __name__ == "__main__":
    print("| Job | Seconds | CPU seconds | Added peak memory of the main process, MiB |\n|---|---|---|---|")
    for rows, characters in (1_000_000, 0), (512, 30_000), (3, 10_000_000):
        with tempfile.TemporaryDirectory() as name:
            write(Path(name, "train.csv"), rows, characters)
            job = f"{rows:,} rows of {characters:,} characters" if characters else f"{rows:,} short rows"
            apart(job, by_samestep, Path(name))
            if not characters:
                apart("The same, from the cache", by_samestep, Path(name))
                apart("The same by `datasets.map`", by_datasets, Path(name), None)
                apart(f"The same by `datasets.map`, {cores()} processes", by_datasets, Path(name), cores())
    with tempfile.TemporaryDirectory() as name:
        apart("Step 1 on a dataset of 50M rows", on_a_huge_dataset, Path(name), False)
        apart("The same with a `size` function", on_a_huge_dataset, Path(name), True)
