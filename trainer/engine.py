"""A model on its device, and how a micro-batch is put through it."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from samestep.configs.errors import Ending, Refusal
from samestep.configs.schema import Split
from samestep.data.batches import map_tensors, to_device
from samestep.data.loader import Loader, Micro
from samestep.data.sampler import LongestFirst, Order, StepSampler
from samestep.data.seeds import Stream, reseed
from samestep.data.split import Limits
from samestep.trainer.cpu_kernels import fast_cpu_kernels
from samestep.trainer.job import Job
from samestep.trainer.parallel import Strategy, T
from samestep.trainer.precision import autocast
from samestep.trainer.signals import StopRequest
from samestep.trainer.world import World

# What one more pass costs, in tokens: a GPU wants few and full micro-batches, a CPU takes many.
_OVERHEAD = {"cuda": 1024, "cpu": 64}


@dataclass(frozen=True)
class Engine:
    job: Job
    world: World
    strategy: Strategy
    stop: StopRequest

    def loader(self, split: Split) -> Loader:
        config, examples, shape = self.job.config, self.job.examples[split], self.job.geometry[split]
        groups = shape.size // shape.group
        order: Order = LongestFirst(examples.shapes, groups)
        if split == "train":
            order = StepSampler(len(examples.shapes), groups, config.seed, config.data.shuffle)
        most = groups if config.batch.micro == "auto" else config.batch.micro // shape.group
        limits = Limits(4096, 1 if self.job.task._one_at_a_time else most, _OVERHEAD[self.world.device.type])
        batches = self.job.steps if split == "train" else shape.batches
        return Loader(
            *(examples, order, batches, self.job.task.collate, limits, config.seed),
            rank=self.world.rank,
            ranks=self.world.size,
            workers=self._workers(),
            pin=self.world.device.type == "cuda",
        )

    def backward(self, micro: Micro, position: tuple[int, int], weight: float, last: bool) -> Tensor:
        """Add `weight` times the gradient of a micro-batch's loss. `position` is its step and its index."""

        def loss(model: nn.Module) -> Tensor:
            with autocast(self.world.device, self.job.precision):
                value = self.job.task.loss(model, batch)
            if not isinstance(value, Tensor) or value.numel() != 1:
                raise Refusal(f"{type(self.job.task).__name__}.loss must return one number: the sum over the batch.")
            return value.reshape(())

        with self._on_device("train", micro, position) as batch:
            return self.strategy.backward(loss, weight, last)

    def infer(self, split: Split, micro: Micro, position: tuple[int, int], method: Callable[[Any, Any], T]) -> T:
        with (
            self._on_device(split, micro, position) as batch,
            autocast(self.world.device, self.job.precision),
        ):
            return self.strategy.infer(lambda model: method(model, batch))

    @contextlib.contextmanager
    def _on_device(self, split: Split, micro: Micro, position: tuple[int, int]) -> Iterator[Any]:
        """The batch, moved once, with seeded random streams. An error says what it was working on."""
        seed = reseed(self.job.config.seed, Stream.PASS, self.world.rank, *position)
        if self.world.device.type == "cuda":
            torch.cuda.manual_seed(seed)
        try:
            with fast_cpu_kernels() if self.world.device.type == "cpu" else contextlib.nullcontext():
                yield to_device(micro.batch, self.world.device)
        except Ending:
            raise
        except Exception as error:
            shapes = map_tensors(lambda tensor: list(tensor.shape), micro.batch)
            error.add_note(
                f"In a {split} micro-batch of {len(micro.rows)} rows: {self.job.examples[split].name(micro.rows)}"
            )
            error.add_note(f"Its shapes: {str(shapes)[:400]}")
            if any(word in str(error) for word in ("shape", "size")):
                group = self.job.examples[split].group
                error.add_note(
                    f"If the model folds several rows into one, set batch.group (now {group}) to their number."
                )
            raise

    def _workers(self) -> int:
        asked = self.job.config.data.workers
        if sys.platform != "linux":  # they are forked
            return 0
        if asked != "auto":
            return asked
        # On CPU a loader takes its core from the model, which pays only where there are several.
        threads = torch.get_num_threads()
        return max(1, min(threads - 1, 4)) if self.world.device.type == "cuda" else int(threads >= 4)
