"""Meeting the other ranks, on a network interface that the other nodes can reach."""

import contextlib
import functools
import ipaddress
import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from samestep.configs.errors import Refusal, Stopped
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Activity, Mesh, slurm_gpus

# A rank may wait long for a healthy one, as during a download. Telling that from a hang is the watchdog's job.
_TIMEOUT = timedelta(hours=12)
_LARGE = 2**22  # values


def choose_device(asked: str, per_node: int) -> str:
    """Either "cuda" or "cpu"."""
    if asked == "cpu":
        return "cpu"
    found = devices.gpu_count()
    if not found and slurm_gpus():
        raise Refusal(
            f"SLURM gave this job {slurm_gpus()} GPUs, but PyTorch {torch.__version__} sees none. "
            "Load the CUDA driver in slurm.setup, install a CUDA build of PyTorch, or set device=cpu."
        )
    if not found and asked == "cuda":
        raise Refusal(f"device is cuda, but PyTorch {torch.__version__} sees no GPU. Use --cpu to run without.")
    if 0 < found < per_node:
        raise Refusal(f"{per_node} GPUs were asked for, but this machine has {found}. Use --gpus {found}, or --cpu.")
    return "cuda" if found else "cpu"


def join(place: Mesh, device: str) -> Mesh:
    """The mesh with its device and its process groups. No GPU memory is taken yet."""
    # srun may have bound each task to its GPU or, under --gpu-bind=none, shown it all of the node's.
    is_bound = place.sees_own_gpu_only and devices.gpu_count() < place.per_node
    kind = choose_device(device, 1 if is_bound else place.per_node)
    mesh = replace(place, sees_own_gpu_only=is_bound, device_type=kind, activity=Activity())
    if mesh.on_gpu:
        devices.prefer_expandable_segments()
    if mesh.ranks > 1:
        host, background, layers = _process_groups(place, devices.backend(mesh.device))
        mesh = replace(mesh, host_group=host, background_group=background, layer_group=layers)
    # What `auto` resolves to has to be the same on every rank, whatever cards they have.
    own = mesh.device_type, devices.has_bf16(mesh.device), socket.gethostname()
    kinds, bf16, hosts = zip(*mesh.gather(own), strict=True)
    if len(set(kinds)) > 1:
        rank = kinds.index("cpu")
        raise Refusal(
            f"Rank {rank} on {hosts[rank]} sees no GPU, but rank {kinds.index('cuda')} does. "
            "Check that node's driver and CUDA_VISIBLE_DEVICES, or use --cpu on all nodes."
        )
    return replace(mesh, bf16=all(bf16))


def warm_up(mesh: Mesh, with_layers: bool) -> None:
    """NCCL takes its buffers at each kind's first collective, and cannot have what torch's allocator holds by then."""
    groups = [None, mesh.layer_group] if with_layers else [None]
    if mesh.on_gpu and mesh.ranks > 1:
        for group in groups:
            for values in 1, _LARGE:  # it chooses its algorithm by the size
                whole = torch.zeros(mesh.ranks, values // mesh.ranks + 1, device=mesh.device)
                own = whole[0].clone()
                dist.broadcast(own, 0, group)
                dist.all_reduce(whole, group=group)
                dist.all_gather(list(whole), own, group)
                dist.reduce_scatter(own, list(whole), group=group)
                own.sum().item()
                del whole, own
            devices.reset_peak(mesh.device)


@contextlib.contextmanager
def leaving_together(mesh: Mesh) -> Iterator[Mesh]:
    """The first rank to exit may get the others killed. After an error, though, they may never get here."""
    try:
        yield mesh
    except Stopped:
        mesh.barrier()
        raise
    mesh.barrier()


@functools.cache
def _process_groups(place: Mesh, backend: str) -> tuple[Any, Any, Any]:
    """Three groups beside the default one. They are made once, so that a script can train and then evaluate."""
    if not dist.is_initialized():
        store, _, _ = next(rendezvous("env://", place.rank, place.ranks, timeout=_TIMEOUT))
        store.set_timeout(_TIMEOUT)
        if interface := _gloo_interface(place, dist.PrefixStore("addresses", store)):  # type: ignore[attr-defined]
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = dist.PrefixStore("default_pg", store)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.ranks, timeout=_TIMEOUT)
    host, background, layers = (dist.new_group(backend=each, timeout=_TIMEOUT) for each in ("gloo", "gloo", backend))
    return host, background, layers


def _gloo_interface(place: Mesh, store: Any) -> str | None:
    """gloo listens where the host's name resolves to, which is a loopback address on many Debian and Ubuntu nodes."""
    if place.ranks == place.per_node:
        return _interface_towards("127.0.0.1")
    store.set(str(place.rank), _routable_address(os.environ["MASTER_ADDR"]))
    if _routable_address(socket.gethostname()):
        return None
    # The first node may not know its own address, but the others have reached it there.
    addresses = (store.get(str(rank)).decode() for rank in reversed(range(place.ranks)))
    return _interface_towards(next(filter(None, addresses), "127.0.0.1"))


def _routable_address(host: str) -> str:
    """A host's address, or nothing if its name resolves to loopback or not at all."""
    with contextlib.suppress(OSError):
        address = str(socket.getaddrinfo(host, None)[0][4][0])
        return "" if ipaddress.ip_address(address).is_loopback else address
    return ""


def _interface_towards(address: str) -> str | None:
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this only looks up the route, and sends nothing
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(entry.address == own for entry in entries)), None)
