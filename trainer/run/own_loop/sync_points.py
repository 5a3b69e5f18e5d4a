"""Making sure that all ranks are at the same place in the user's script, before a collective would wait for ever."""

import time
from enum import Enum
from typing import Any

import torch
import torch.distributed as dist

from samestep.configs import Refusal
from samestep.trainer.step.mesh import Mesh

_GRACE = 3  # seconds. A rank that has left the loop with an exception is to report that first


class Doing(Enum):
    START = "starts the loop"
    BACKWARD = "calls step.backward"
    END_OF_STEP = "is at the end of the loop's body"
    EVALUATE = "calls loop.evaluate"
    LEFT = "has left the loop"


class SyncPoints:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._answers: list[torch.Tensor] = []
        self._pending: Any = None

    def __call__(self, doing: Doing, step: int, *flags: bool) -> list[bool]:
        """Wait for all ranks, and return for each flag whether any of them has it set."""
        self._check()
        self.answer(doing, step, *flags)
        self._check()
        return list(map(bool, torch.stack(self._answers)[:, 2 : 2 + len(flags)].amax(dim=0)))

    def answer(self, doing: Doing, step: int, first: bool = False, second: bool = False) -> None:
        """Tell the others without waiting, as a rank must that may be handling an exception."""
        own = torch.tensor([list(Doing).index(doing), step, first, second], device="cpu")
        self._answers = [own.clone() for _ in range(self._mesh.ranks)]
        if self._mesh.ranks > 1:
            self._pending = dist.all_gather(self._answers, own, self._mesh.host_group, async_op=True)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            self._mesh.activity.mark("the wait for the other ranks")
            pending.wait()

    def _check(self) -> None:
        self.wait()
        places = [(list(Doing)[int(answer[0])], int(answer[1])) for answer in self._answers]
        for rank, (doing, step) in enumerate(places):
            if (doing, step) != places[0]:
                if Doing.LEFT in dict(places) and places[self._mesh.rank][0] is not Doing.LEFT:
                    time.sleep(_GRACE)
                raise Refusal(
                    f"The ranks are at different places in the script: rank 0 {places[0][0].value} at step "
                    f"{places[0][1]}, but rank {rank} {doing.value} at step {step}. "
                    "All ranks must make the same calls at the same steps. Decide by "
                    "what step.backward or loop.evaluate returned, which is the same on every rank, or end the "
                    "run with loop.stop(), which one rank may call alone."
                )
