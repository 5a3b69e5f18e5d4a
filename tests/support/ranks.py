"""Running commands on several real gloo ranks. They are forked, so imports are paid once."""

import contextlib
import faulthandler
import importlib
import json
import multiprocessing
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pytest

from samestep.configs.errors import Ending, Stopped
from samestep.launch.cli import main
from samestep.trainer.checkpoint import manifest
from samestep.trainer.run import commands
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.mesh import Mesh
from support import collectives
from support.toy import Toy

for module in "jiwer", "rouge_score.rouge_scorer", "sacrebleu", "sklearn.metrics", "torch.distributed.fsdp":
    with contextlib.suppress(ImportError):  # `make test-gpu` skips the tests that need it
        importlib.import_module(module)

SAMESTEP = [sys.executable, "-m", "samestep"]
SECONDS = int(os.environ.get("RANK_SECONDS", 90))


def free_port():
    """Below those that Linux hands out. Another test could get one of them first, or a rank connect to itself."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", 20_000 + secrets.randbelow(9_000)))
            return probe.getsockname()[1]


def on_ranks(count, function, per_node=None, seconds=SECONDS):
    """Every rank's `function(place)`. The first error is raised here, and a hang is an error."""
    if count == 1:
        return [function(Mesh())]
    return in_processes(multiprocessing.get_context("fork"), count, function, per_node, seconds)


def in_processes(context, count, function, per_node=None, seconds=SECONDS, env=None):
    results, per_node = context.SimpleQueue(), per_node or count
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "GLOO_SOCKET_IFNAME": "lo"} | (env or {})
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "stacks"), "w+") as stacks:
        places = [Mesh(count, per_node, rank, rank % per_node) for rank in range(count)]
        common = function, env, results, stacks.name, seconds
        processes = [context.Process(target=_rank_main, args=[place, *common]) for place in places]
        sys.stdout.flush()
        for process in processes:
            process.start()
        try:
            values, deadline = {}, time.monotonic() + seconds
            while len(values) < count:
                assert time.monotonic() < deadline, f"the ranks hang:\n{stacks.read(20_000)}"
                if results.empty():
                    assert not any(process.exitcode for process in processes), "a rank died"
                    time.sleep(0.01)
                    continue
                rank, values[rank], error = results.get()
                if error:
                    raise error
            return [values[rank] for rank in range(count)]
        finally:
            for process in processes:
                process.kill()
                process.join()


def _rank_main(place, function, env, results, stacks, seconds):
    os.environ.update(env)
    collectives.hold_to_nccls_rules(Path(stacks).parent)
    with open(stacks, "a") as file:
        faulthandler.dump_traceback_later(seconds - 5, file=file)
        try:
            results.put((place.rank, function(place), None))
        except Ending as ending:
            results.put((place.rank, None, ending))
        except BaseException:
            results.put((place.rank, None, RuntimeError(f"rank {place.rank}: {traceback.format_exc()}")))
        time.sleep(seconds)  # an exit would fail the other ranks' collectives


def train(config, ranks=1, task=None, **more):
    """Rank 0's reports."""
    return on_ranks(ranks, lambda place: list(commands.train(config, place, task)), **more)[0]


def stop_at(step, config, ranks=1, task=Toy, first=False):
    """Only the last rank asks to stop. `first` says that `step` is the first to be taken."""

    def work(place):
        file = Path(f"stop{place.rank}")
        if first:
            file.touch()
        with pytest.raises(Stopped):
            for report in commands.train(config, place, task, StopRequest([file])):
                if report.step == step - 1 and place.rank == ranks - 1:
                    file.touch()
        file.unlink(missing_ok=True)

    on_ranks(ranks, work)
    assert manifest.saved_steps(Path(config.run.dir))[0] == step


def evaluate(config, ranks=1, task=None):
    return on_ranks(ranks, lambda place: commands.evaluate(config, place, task))[0]


def predict(config, ranks=1, task=None):
    path = on_ranks(ranks, lambda place: commands.predict(config, place, task))[0]
    return [record["prediction"] for record in lines(path)]


def lines(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def untimed(path):
    return [{key: value for key, value in record.items() if key != "time"} for record in lines(path)]


def cli(*words, **options):
    return subprocess.run([*SAMESTEP, *map(str, words)], capture_output=True, text=True, timeout=200, **options)


def torchrun(ranks):
    """The start of a command that uses PyTorch's own launcher."""
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *options]


def run_main(*words):
    with pytest.raises(SystemExit) as caught:
        main(words)
    return caught.value.code


def wait_for(condition, seconds=120, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(pause)


def first_then_long(values):
    """Parameters of which `make test` takes the first, and CI all."""
    wrapped = [value if isinstance(value, tuple) else (value,) for value in values]
    return [pytest.param(*value, marks=[pytest.mark.long] if at else []) for at, value in enumerate(wrapped)]
