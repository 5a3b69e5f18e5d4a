"""Meeting the other ranks, on a network interface that the other nodes can reach."""

import contextlib
import functools
import ipaddress
import os
import socket
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.rendezvous import rendezvous

from samestep.compat import of_torch
from samestep.configs.errors import Refusal, Stopped
from samestep.trainer.step import devices
from samestep.trainer.step.mesh import Activity, Mesh, elastic_endpoint, slurm_gpus

# A rank may wait long for a healthy one, as during a download. Telling that from a hang is the watchdog's job.
TIMEOUT = timedelta(hours=12)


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
    if place.leads and (endpoint := _outlasting_store()) and elastic_endpoint():
        of_torch.admit_later_nodes(dist.TCPStore(*endpoint, timeout=TIMEOUT))  # type: ignore[attr-defined]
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
    return replace(mesh, bf16=all(bf16), hosts=hosts)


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
        store = _store_of_attempt(place)
        store.set_timeout(TIMEOUT)
        if interface := _gloo_interface(place, dist.PrefixStore("addresses", store)):  # type: ignore[attr-defined]
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = dist.PrefixStore("default_pg", store)  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.ranks, timeout=TIMEOUT)
    host, background, layers = (dist.new_group(backend=each, timeout=TIMEOUT) for each in ("gloo", "gloo", backend))
    return host, background, layers


def _outlasting_store() -> tuple[str, int] | None:
    """The address of a store that a user's torchrun keeps from one start of the ranks to the next, if there is one."""
    env = os.environ
    if env.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    if endpoint := elastic_endpoint():
        return parse_rendezvous_endpoint(endpoint, default_port=29400)
    return (env["MASTER_ADDR"], int(env["MASTER_PORT"])) if int(env["TORCHELASTIC_MAX_RESTARTS"]) else None


def _store_of_attempt(place: Mesh) -> Any:
    """A store without the addresses of earlier ranks, on which new ones would be refused for ever.

    Where torchrun's own outlasts them, rank 0 opens another, and leaves only the way to it there.
    """
    if not (lasting := _outlasting_store()):
        return next(rendezvous("env://", place.rank, place.ranks, timeout=TIMEOUT))[0]
    open_store = functools.partial(dist.TCPStore, timeout=TIMEOUT)  # type: ignore[attr-defined]
    key = f"samestep/{os.environ['TORCHELASTIC_RUN_ID']}"
    board, os.environ["MASTER_ADDR"] = open_store(*lasting), lasting[0]
    if place.leads:
        store = open_store("localhost", 0, is_master=True, wait_for_workers=False)
        beside_board = not (address := _routable_address(lasting[0]))
        board.set(key, f"{lasting[0] if beside_board else _address_towards(address)} {store.port}")
        return store
    while True:
        host, port = board.get(key).decode().split()
        with contextlib.suppress(OSError):  # it may still be that of an earlier rank 0
            socket.create_connection((host, int(port)), timeout=2).close()
            return open_store(host, int(port))
        time.sleep(0.2)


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


def _address_towards(address: str) -> str:
    """This machine's own."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((address, 1))  # this only looks up the route, and sends nothing
        return str(probe.getsockname()[0])


def _interface_towards(address: str) -> str | None:
    interfaces, own = psutil.net_if_addrs().items(), _address_towards(address)
    return next((name for name, entries in interfaces if any(entry.address == own for entry in entries)), None)
