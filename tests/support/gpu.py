"""Running on GPUs: the stand-in, or with --real-gpus this machine's own.

A process that has used either cannot fork, and the stand-in cannot be removed from one. So the test's process never
sees a GPU, and what runs on the ranks has to be picklable: a function of a module, and its arguments.
"""

import multiprocessing
import multiprocessing.forkserver
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import pytest

from samestep.trainer.run import commands
from support import ranks

STAND_IN = Path(__file__).parents[1] / "standin"
_MODELS = ("bert", "gpt2", "llama", "t5", "wav2vec2")
# bf16 keeps 8 bits of each number and fp16 11. The update may be off by about 25 times their rounding error.
NEAR = {"bf16": 0.1, "fp16": 0.0125}


class Gpus:
    count: int
    variables: dict  # with which a new process sees the GPUs

    def run(self, count, function, *arguments, seconds=ranks.SECONDS, **env):
        """Every rank's `function(*arguments, place)`."""
        self.require(count)
        env = os.environ | self.variables | env
        with mock.patch.dict(os.environ, self.variables):
            return ranks.in_processes(self.context, count, partial(function, *arguments), seconds=seconds, env=env)

    def train(self, config, count=1, task=None, **env):
        """Rank 0's reports."""
        return self.run(count, train, config, task, **env)[0]

    def evaluate(self, config, count=1, task=None):
        return self.run(count, _evaluate, config, task)[0]

    def predict(self, config, count=1, task=None):
        return [record["prediction"] for record in ranks.lines(self.run(count, _predict, config, task)[0])]

    def cli(self, *words, **env):
        return ranks.cli(*words, env=os.environ | self.variables | env)

    def require(self, count):
        if count > self.count:
            pytest.skip(f"needs {count} GPU{'s' * (count > 1)}")


class StandIns(Gpus):
    """Ranks are forked from a server that has the stand-in and the slow imports."""

    count = 8
    workspace_bytes = 0

    def __init__(self):
        self.variables = {"PYTHONPATH": os.pathsep.join([str(STAND_IN), os.environ["PYTHONPATH"]])}
        self.context = multiprocessing.get_context("forkserver")
        models = [f"transformers.models.{name}.modeling_{name}" for name in _MODELS]
        self.context.set_forkserver_preload(["torch", "torch._dynamo", "peft", "support.gpu", "support.cases", *models])
        with mock.patch.dict(os.environ, self.variables):
            multiprocessing.forkserver.ensure_running()
        sys.path.append(str(STAND_IN))  # ranks inherit it. It has no effect here, where torch is imported already


class RealGpus(Gpus):
    context = multiprocessing.get_context("spawn")
    workspace_bytes = 80 * 2**20  # that cuBLAS takes from the allocator, for the forward and the backward thread

    def __init__(self):
        visible = os.environ["TEST_GPUS"]
        env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        env |= {} if visible == "all" else {"CUDA_VISIBLE_DEVICES": visible}
        ask = "from samestep.trainer.step.devices import gpu_count; print(gpu_count())"
        self.count = int(subprocess.check_output([sys.executable, "-c", ask], env=env))
        self.variables = {
            "CUDA_VISIBLE_DEVICES": env.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(self.count))))
        }


def train(config, task, place):
    return list(commands.train(config, place, task))


def _evaluate(config, task, place):
    return commands.evaluate(config, place, task)


def _predict(config, task, place):
    return commands.predict(config, place, task)


def waits_of_three_steps(config, place):
    """Where the host waited, from the end of step 2 to that of step 5."""
    from standin import card

    seen = [card.waits.copy() for _ in commands.train(config, place)]
    return seen[4] - seen[1]
