"""One optimizer step: the same one, however its examples were cut."""

import math
import time
from typing import NamedTuple

import torch
from torch import Tensor

from samestep.configs.errors import Failure
from samestep.data.loader import Share
from samestep.trainer.engine import OutOfMemory
from samestep.trainer.memory.usage import peak_bytes
from samestep.trainer.model import BufferCopy, buffers
from samestep.trainer.optim import learning_rate
from samestep.trainer.progress import Report
from samestep.trainer.run import Run

_GIVE_UP_AFTER = 5


class Agreed(NamedTuple):
    """What all ranks know after a step's one read from the device."""

    loss_sum: float
    terms: int
    grad_norm: float
    stop: bool
    save: bool
    leak: bool
    peak_bytes: int


def take_step(run: Run, share: Share, began: float) -> tuple[Report, Agreed]:
    job, progress = run.job, run.progress
    run.engine.waits.data += time.perf_counter() - began
    progress.step = run.engine.world.status.step = progress.step + 1
    lr = learning_rate(job.config.optim, progress.step, job.steps)

    agreed, scale = _find_gradient(run, share)
    factor = scale * max(agreed.terms, 1) / max(share.terms, 1)  # by which the gradients are too large
    loss, norm = agreed.loss_sum / max(agreed.terms, 1), agreed.grad_norm / factor
    finite = math.isfinite(loss) and math.isfinite(norm)
    if finite:
        run.optimizer.step(lr, norm, factor)
        progress.loss_sum += agreed.loss_sum
        progress.loss_terms += agreed.terms
        progress.skipped_in_a_row = 0
        if job.precision == "fp16":
            progress.scale.succeeded(scale)
    else:
        _count_skip(run, share)
    run.optimizer.clear()

    rows, seconds = share.rows.tolist(), time.perf_counter() - began
    return Report(progress.step, loss, lr, norm, not finite, rows, share.tokens, seconds, agreed.peak_bytes), agreed


def _find_gradient(run: Run, share: Share) -> tuple[Agreed, float]:
    """Leave the step's gradient times the returned loss scale. An overflow repeats the step at half the scale."""
    scale = run.progress.scale.value if run.job.precision == "fp16" else 1.0
    statistics = BufferCopy(buffers(run.engine.strategy.model).values()) if scale > 1 else None
    terms = sum(micro.terms for micro in share.micros if not micro.filler)
    while True:
        # Divided by the loss terms that the whole step is expected to have. The count is put right afterwards.
        agreed = _agree(run, terms, *_accumulate(run, share, scale / max(share.terms, 1)))
        overflowed = math.isfinite(agreed.loss_sum) and not math.isfinite(agreed.grad_norm)
        if not overflowed or statistics is None or scale <= 1:
            return agreed, scale
        run.optimizer.clear()
        statistics.restore()
        scale /= 2


def _accumulate(run: Run, share: Share, weight: float) -> tuple[Tensor, int]:
    """Put this rank's share through the model. Returns its loss, still on the device, and the budget that it took."""
    total = torch.zeros((), dtype=torch.float64, device=run.engine.world.device)
    for index, micro in enumerate(share.micros):
        last = index == len(share.micros) - 1
        loss = run.engine.backward(micro, (share.index, index), 0.0 if micro.filler else weight, last)
        if isinstance(loss, OutOfMemory):
            run.optimizer.clear()  # the failed pass may have added a part of its gradient
            total, budget = _accumulate(run, run.loader.finer(share, loss.budget), weight)
            return total, min(budget, loss.budget)
        if not micro.filler:
            total += loss
    return total, run.engine.allowance.budget("train")


def _agree(run: Run, terms: int, loss_sum: Tensor, budget: int) -> Agreed:
    """One collective, so that every rank skips, saves, stops and cuts finer at the same step."""
    engine, device = run.engine, run.engine.world.device
    flags = [engine.stop.requested(), run.checkpoints.wanted(), bool(run.leaks.warning), peak_bytes(device), -budget]
    on_host = torch.tensor([terms, *flags], dtype=torch.float64).to(device, non_blocking=True)
    squares = run.optimizer.squared_norm().to(device, non_blocking=True) / engine.strategy.copies
    ranks = engine.world.stack(torch.cat([torch.stack([loss_sum, squares]), on_host]))
    engine.waits.agreed()
    loss, squared_norm, all_terms = ranks[:, :3].sum(dim=0).tolist()
    stop, save, leak, peak, lowest = map(int, ranks[:, 3:].amax(dim=0).tolist())
    engine.allowance.lower("train", -lowest)
    return Agreed(loss, int(all_terms), math.sqrt(squared_norm), bool(stop), bool(save), bool(leak), peak)


def _count_skip(run: Run, share: Share) -> None:
    job, progress = run.job, run.progress
    progress.skipped += 1
    progress.skipped_in_a_row += 1
    if progress.skipped_in_a_row < min(_GIVE_UP_AFTER, job.steps):
        return
    cause = (
        "Activations probably overflow fp16: set precision=bf16, or fp32."
        if job.precision == "fp16"
        else f"Either optim.lr ({job.config.optim.lr:g}) is too high, or these rows hold a NaN or an infinity."
    )
    raise Failure(
        f"The loss or its gradient was not finite {progress.skipped_in_a_row} steps in a row, up to step "
        f"{progress.step}, whose rows are {job.examples['train'].name(share.rows)}.\n"
        f"{cause} Those steps were skipped, and no broken weights were saved."
    )
