"""A model on its device, and how a micro-batch is put through it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from samestep.configs.errors import Ending
from samestep.configs.schema import Split
from samestep.data.batches import map_tensors, to_device
from samestep.data.loader import Loader, Micro
from samestep.data.seeds import Stream, reseed
from samestep.trainer import devices
from samestep.trainer.cpu_kernels import fast_cpu_kernels
from samestep.trainer.job import Job
from samestep.trainer.logs.timing import Waits
from samestep.trainer.memory.recovery import Allowance, is_out_of_memory
from samestep.trainer.model import keeping_modes
from samestep.trainer.parallel import Strategy, T
from samestep.trainer.precision import autocast
from samestep.trainer.signals import StopRequest
from samestep.trainer.task import summed_loss
from samestep.trainer.world import World

Position = tuple[int, int]  # the global batch, and the micro-batch within this rank's share


@dataclass(frozen=True)
class OutOfMemory:
    """What a pass returns instead of its result, if this rank may try again with a finer cut."""

    budget: int


@dataclass(frozen=True)
class Engine:
    job: Job
    world: World
    strategy: Strategy
    allowance: Allowance
    loaders: dict[Split, Loader]
    stop: StopRequest
    waits: Waits

    def backward(self, micro: Micro, position: Position, weight: float, last: bool) -> Tensor | OutOfMemory:
        """Add `weight` times the gradient of a micro-batch's loss, and return the loss."""

        def loss(model: nn.Module, batch: Any) -> Tensor:
            with autocast(self.world.device, self.job.precision, weight):
                value = summed_loss(self.job.task, model, batch)
            self.waits.watch(value)
            return value

        def run(batch: Any) -> Tensor:
            return self.strategy.backward(lambda model: loss(model, batch), weight, last)

        return self._pass("train", micro, position, run)

    def infer(self, split: Split, micro: Micro, position: Position, method: Callable[[Any, Any], T]) -> T | OutOfMemory:
        def run(batch: Any) -> T:
            with autocast(self.world.device, self.job.precision):
                return self.strategy.infer(lambda model: method(model, batch))

        return self._pass(split, micro, position, run)

    @contextlib.contextmanager
    def eval_mode(self) -> Iterator[None]:
        with keeping_modes(self.strategy.model):
            self.strategy.model.eval()
            yield

    def _pass(self, split: Split, micro: Micro, position: Position, run: Callable[[Any], T]) -> T | OutOfMemory:
        """`run` on the batch, which is moved once, with seeded random streams."""
        self.world.status.mark(f"a{'n' * (split == 'eval')} {split} pass")
        device, seed = self.world.device, reseed(self.job.config.seed, Stream.PASS, self.world.rank, *position)
        own_kernels = device.type == "cpu" and not self.job.config.run.compile and not self.job.task._plain
        try:
            with devices.seeded(device, seed), fast_cpu_kernels() if own_kernels else contextlib.nullcontext():
                result = run(to_device(micro.batch, device))
            self.world.status.mark("the exchange of results, or the loading of rows")
            return result
        except Exception as error:
            if not is_out_of_memory(error):
                self._explain(error, split, micro)
                raise
        # Only out here are the failed pass's activations free.
        return OutOfMemory(self.allowance.after_failure(split, micro, self.strategy.can_retry))

    def _explain(self, error: Exception, split: Split, micro: Micro) -> None:
        if isinstance(error, Ending):
            return
        examples, shapes = self.job.examples[split], map_tensors(lambda tensor: list(tensor.shape), micro.batch)
        error.add_note(f"In a {split} micro-batch of {len(micro.rows)} rows: {examples.name(micro.rows)}")
        error.add_note(f"Its shapes: {str(shapes)[:400]}")
        if any(word in str(error) for word in ("shape", "size")):
            error.add_note(
                f"If the model folds several rows into one, set batch.group (now {examples.group}) to match."
            )
