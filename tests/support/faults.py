"""Tasks that go wrong on purpose. They work under a real launcher too, as task=support.faults:Faulty."""

import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist

from support.toy import Toy, is_planned


class Faulty(Toy):
    @dataclass
    class Options(Toy.Options):
        fault: str = ""  # forward, backward or eval run out of memory; also raise, abort, die, hang and freeze
        rank: int = 1
        call: int = 4  # of `loss` in training mode, or in eval mode for the eval fault; the first is the trial's
        always: bool = False  # also after a restart
        pause: float = 0.0  # seconds for each pass
        paused_by: str = ""  # a file. While it exists, each step takes a while

    calls = 0

    def loss(self, model, batch):
        loss, options = super().loss(model, batch), self.options
        time.sleep(options.pause)
        rank = dist.get_rank() if dist.is_initialized() else 0
        if not (options.fault and is_planned()) or rank != options.rank or model.training == (options.fault == "eval"):
            return loss
        self.calls += 1
        if self.calls < options.call or len(batch["x"]) < 2 or (Path("struck").exists() and not options.always):
            return loss
        with Path("struck").open("a") as file:
            file.write(f"{len(batch['x'])}\n")
        if options.fault == "backward":  # once the head has its gradient
            self.hook = model.first.weight.register_hook(self.run_out)
        elif options.fault in ("forward", "eval"):
            raise torch.OutOfMemoryError("injected")
        elif options.fault == "raise":
            raise ValueError("a bug in the task")
        elif options.fault == "abort":
            os.write(
                2,
                b"Indexing.cu:1553: Assertion `srcIndex < srcSelectDimSize` failed.\n" + b"frame #1: c10::Error\n" * 30,
            )
            os.abort()
        elif options.fault == "hang":
            wait_for_ever()
        else:
            os.kill(os.getpid(), {"die": signal.SIGKILL, "freeze": signal.SIGSTOP}[options.fault])
        return loss

    def after_step(self, model, step):
        if self.options.paused_by and Path(self.options.paused_by).exists():
            time.sleep(0.25)

    def run_out(self, _):
        self.hook.remove()
        raise torch.OutOfMemoryError("injected")


class BadRow(Toy):
    """Row 17 cannot be decoded."""

    class Rows(list):
        def __getitem__(self, row):
            if row == 17 and torch.utils.data.get_worker_info():
                with Path("struck").open("a") as file:
                    file.write(".")
                raise OSError("image file is truncated")
            return super().__getitem__(row)

    def dataset(self, split):
        return self.Rows(super().dataset(split))


def wait_for_ever():
    time.sleep(1000)
