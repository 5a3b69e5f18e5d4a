"""Running commands on several real gloo ranks. They are forked, so imports are paid once."""

import faulthandler
import json
import multiprocessing
import os
import socket
import subprocess
import sys
import time
import traceback
from pathlib import Path

import jiwer  # noqa: F401
import pytest
import rouge_score.rouge_scorer  # noqa: F401
import sacrebleu  # noqa: F401
import sklearn.metrics  # noqa: F401
import torch.distributed.fsdp  # noqa: F401

from samestep.configs.errors import Ending
from samestep.configs.layout import Place
from samestep.launch import commands
from samestep.launch.cli import main

SAMESTEP = [sys.executable, "-m", "samestep"]
SECONDS = int(os.environ.get("RANK_SECONDS", 90))


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_ranks(count, function, per_node=None, seconds=SECONDS):
    """Every rank's `function(place)`. The first error is raised here, and a hang is an error."""
    if count == 1:
        return [function(Place())]
    context, port, per_node = multiprocessing.get_context("fork"), free_port(), per_node or count
    results, stacks = context.SimpleQueue(), os.memfd_create("stacks")

    def rank_main(rank):
        faulthandler.dump_traceback_later(seconds - 5, file=stacks)
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        try:
            results.put((rank, function(Place(rank, rank % per_node, count, per_node)), None))
        except Ending as ending:
            results.put((rank, None, ending))
            time.sleep(seconds)
        except BaseException:
            results.put((rank, None, RuntimeError(f"rank {rank}: {traceback.format_exc()}")))
            time.sleep(seconds)

    sys.stdout.flush()
    processes = [context.Process(target=rank_main, args=[rank]) for rank in range(count)]
    for process in processes:
        process.start()
    try:
        values, deadline = {}, time.monotonic() + seconds
        while len(values) < count:
            assert time.monotonic() < deadline, f"the ranks hang:\n{os.pread(stacks, 20_000, 0).decode()}"
            if results.empty():
                assert not any(process.exitcode for process in processes), "a rank died"
                time.sleep(0.01)
                continue
            rank, values[rank], error = results.get()
            if error:
                raise error
        return [values[rank] for rank in range(count)]
    finally:
        os.close(stacks)
        for process in processes:
            process.kill()
            process.join()


def train(config, ranks=1, task=None, **more):
    """Rank 0's reports."""
    return on_ranks(ranks, lambda place: list(commands.train(config, place, task)), **more)[0]


def evaluate(config, ranks=1, task=None):
    return on_ranks(ranks, lambda place: commands.evaluate(config, place, task))[0]


def predict(config, ranks=1, task=None):
    path = on_ranks(ranks, lambda place: commands.predict(config, place, task))[0]
    return [record["prediction"] for record in lines(path)]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def cli(*words, **options):
    return subprocess.run([*SAMESTEP, *map(str, words)], capture_output=True, text=True, timeout=200, **options)


def run_main(*words):
    with pytest.raises(SystemExit) as caught:
        main(words)
    return caught.value.code


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)
