"""Whether the hardware computes what it should: the collectives, each card, and the copies of the weights."""

import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from samestep.configs.errors import Failure, HardwareFault
from samestep.data.sources.source import Source
from samestep.trainer.checks.examination import choose_groups
from samestep.trainer.checks.probe import Probe, leaving_no_trace
from samestep.trainer.checks.schedule import if_it_fits
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.parallel import local
from samestep.trainer.step.plan import Depth
from samestep.trainer.step.precision import MIXED
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks.task import Task
from samestep.wording import show_bytes

log = logging.getLogger(__name__)

_LARGE = {"cuda": 2**22, "cpu": 2**16}  # values
# Relative, between cards of one kind, which differ only where a kernel adds up in any order.
_TOLERANCE = {"fp32": 2e-3, "tf32": 5e-3, "fp16": 2e-2, "bf16": 3e-2}
_OTHER_KIND = 5  # times as much
_DRIFT = 1e-4  # relative. Cards of different kinds may round an update differently
_CHUNKS = 64  # of each parameter, whose sums are compared


def time_collectives(mesh: Mesh, with_layers: bool) -> None:
    """Make each kind of collective, and log how long it takes.

    NCCL takes its buffers at each kind's first call, and cannot have what torch's allocator holds by then.
    """
    if mesh.ranks == 1:
        return
    for group in [mesh.layer_group, None] if with_layers else [None]:
        # NCCL chooses its algorithm by the size, and connects at the first call of each.
        *_, seconds = (_timed(mesh, group, values) for values in (1, *[_LARGE[mesh.device_type]] * (1 + mesh.on_gpu)))
    if mesh.on_gpu:
        devices.reset_peak(mesh.device)
    times = ", ".join(f"{name} {1000 * each:.1f} ms" for name, each in seconds.items())
    log.info("Collectives of %s: %s", show_bytes(4 * _LARGE[mesh.device_type]), times)


def _timed(mesh: Mesh, group: Any, values: int) -> dict[str, float]:
    whole = torch.zeros(mesh.ranks, -(-values // mesh.ranks), device=mesh.device)
    own, seconds = whole[0].clone(), {}
    calls: dict[str, Callable[[], Any]] = {
        "broadcast": partial(dist.broadcast, whole, 0, group),
        "all-reduce": partial(dist.all_reduce, whole, group=group),
        "all-gather": partial(dist.all_gather, list(whole), own, group),
        "reduce-scatter": partial(dist.reduce_scatter, own, list(whole), group=group),
    }
    for name, call in calls.items():
        began = time.perf_counter()
        call()
        own.sum().item()
        seconds[name] = time.perf_counter() - began
    return seconds


def check_cards(task: Task, stepper: Stepper, source: Source) -> None:
    """Unsharded ranks compute one same micro-batch, in the run's precision. A rank that disagrees is named."""
    mesh, plan = stepper.mesh, stepper.plan
    if mesh.ranks == 1 or stepper.strategy.lockstep:
        return
    probe, chosen = Probe(task, stepper, source, plan.traits), choose_groups(source, 3)

    def computed() -> Tensor | None:
        with leaving_no_trace(task, stepper.strategy), probe.attempting("comparing the cards"):
            groups = probe.loaded(chosen.take([0, -1]))
            return probe.signature(probe.smallest_parts(groups)[:1] if plan.rows_alone else groups, plan)
        return None

    own = if_it_fits(stepper, Depth.GRADIENTS, computed)
    found, kinds = zip(*mesh.gather((own, devices.name(mesh.device))), strict=True)
    if any(each is None for each in found):
        return

    def agree(first: Tensor, second: Tensor, are_alike: bool = True) -> bool:
        allowed = _TOLERANCE[plan.precision] * (1 if are_alike else _OTHER_KIND)
        pairs = zip(first.split([1, len(first) - 1]), second.split([1, len(first) - 1]), strict=True)
        is_finite_alike = torch.equal(first.isfinite(), second.isfinite())
        return is_finite_alike and not any((a - b).norm() > allowed * a.norm() + 1e-6 for a, b in pairs)

    votes = mesh.gather(
        sum(agree(found[mesh.rank], other, kinds[mesh.rank] == kind) for other, kind in zip(found, kinds, strict=True))
    )
    if min(votes) == mesh.ranks:
        return
    again = if_it_fits(stepper, Depth.GRADIENTS, computed)
    if not any(mesh.gather(again is not None and agree(found[mesh.rank], again))):
        return  # no rank can repeat its result, so the rows or the model are random
    suspects = [rank for rank, count in enumerate(votes) if 2 * count <= mesh.ranks] or [votes.index(min(votes))]
    if len(suspects) == mesh.ranks:  # as among two
        suspects = [
            rank for rank, right in enumerate(mesh.gather(_multiplies(mesh, plan.precision))) if not right
        ] or suspects
    differs = _blamed(mesh, suspects, len(suspects) == mesh.ranks, ("computes", "compute"), "another gradient")
    raise HardwareFault(
        f"{differs} from the same rows and weights. Probably a card is faulty: leave it out. A loss that depends on "
        "its rank has this effect too."
    )


def _multiplies(mesh: Mesh, precision: str) -> bool:
    """Whether the device gives the right product of two matrices of small whole numbers."""
    first, second = torch.randint(-1, 2, (2, 256, 256), generator=torch.Generator().manual_seed(0))
    on_device = (each.to(mesh.device, MIXED.get(precision, torch.float32)) for each in (first, second))
    return bool((torch.mm(*on_device).cpu().double().numpy() == first.numpy() @ second.numpy()).all())


def check_weights(stepper: Stepper, step: int, rate: str) -> None:
    """Before a save: the trained weights are finite, and alike on all ranks that hold the same part of them."""
    mesh, trained = stepper.mesh, stepper.strategy.trained
    own = torch.stack([_sums(local(parameter.detach())) for parameter in trained.values()]).cpu()
    by_rank, names = torch.stack(mesh.gather(own)), list(trained)  # ranks x parameters x sums
    shards, is_finite = stepper.plan.shards(mesh), by_rank.isfinite().all(dim=2)
    for shard in range(shards):
        copies = by_rank[shard::shards]
        if not (is_whole := is_finite[shard::shards].any(dim=0)).all():
            name = names[int(is_whole.int().argmin())]
            cause = f"Probably {rate} is too high."
            raise Failure(f"The parameter {name} is not finite after step {step}, so nothing was saved. {cause}")
        usual = copies.nanmedian(dim=0).values
        allowed = _DRIFT * (usual[:, -1:] / _CHUNKS**0.5 + usual.abs() / 10)
        if (apart := ~((copies - usual).abs() <= allowed).all(dim=2)).any():
            is_tied = len(copies) == 2 and is_finite[shard::shards].all()
            ranks = [shard + shards * at for at in range(len(copies)) if is_tied or apart[at].any()]
            what = f"other values of {names[int(apart.any(dim=0).int().argmax())]}"
            raise HardwareFault(
                f"{_blamed(mesh, ranks, bool(is_tied), ('has', 'have'), what)} after step {step}, so nothing was "
                "saved. Either a card is faulty, or the code changes weights on only some ranks."
            )


def _sums(tensor: Tensor) -> Tensor:
    """The sums of its chunks and of the rest, and last its norm."""
    values = tensor.reshape(-1).float()
    whole = len(values) - len(values) % _CHUNKS
    return torch.cat(
        [values[:whole].view(_CHUNKS, whole // _CHUNKS).sum(dim=1), values[whole:].sum()[None], values.norm()[None]]
    )


def _blamed(mesh: Mesh, ranks: list[int], is_tied: bool, verbs: tuple[str, str], what: str) -> str:
    """It starts with a rank only if that is known to be the wrong one, since a launcher may then leave its host out."""
    said = f"{' and '.join(map(mesh.name_of, ranks[:8]))} {verbs[len(ranks) > 1]} {what}"
    return f"The ranks disagree: {said} than each other" if is_tied else f"R{said[1:]} than the other ranks"
