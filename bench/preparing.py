"""How the time and the memory of preparing a table grow with its rows.

Usage: python bench/preparing.py
"""

import csv
import multiprocessing
import os
import random
import resource
import tempfile
import time
from pathlib import Path

from samestep.configs.load import RECIPES, load
from samestep.launch.process import quieten_libraries


def prepare(rows: int) -> None:
    from samestep.trainer.tasks import create_task

    with tempfile.TemporaryDirectory() as folder:
        os.environ["SAMESTEP_CACHE"], table = folder, Path(folder, "train.csv")
        sample = list(csv.reader((RECIPES / "samples/classification/train.csv").read_text().splitlines()))
        with table.open("w", newline="") as file:
            picked = (random.Random(at).choice(sample[1:]) for at in range(rows))
            csv.writer(file).writerow(sample[0])
            csv.writer(file).writerows((label, f"{text} Order {at}.") for at, (label, text) in enumerate(picked))

        def seconds(*overrides: str) -> float:
            began = time.process_time()
            create_task(load("classification", overrides)).dataset("train")
            return time.process_time() - began

        seconds()  # the imports
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        cold, warm = seconds(f"data.train={table}"), seconds(f"data.train={table}")
        grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
        print(f"| {rows:,} | {table.stat().st_size / 2**20:.0f} | {cold:.1f} | {warm:.1f} | {grown:.0f} |", flush=True)


if __name__ == "__main__":
    quieten_libraries()
    print("| Rows | File, MiB | First time, CPU s | From the cache, CPU s | Added peak memory, MiB |")
    print("|---|---|---|---|---|")
    for count in 100_000, 1_000_000:
        (process := multiprocessing.get_context("spawn").Process(target=prepare, args=[count])).start()
        process.join()
