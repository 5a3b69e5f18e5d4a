"""Creating the process groups, on a network interface that the other nodes can reach."""

import contextlib
import functools
import ipaddress
import os
import socket
from datetime import timedelta
from typing import Any

import psutil
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore
from torch.distributed.rendezvous import rendezvous

from samestep.configs.layout import Place

# A rank may wait long for a healthy one, as during a download. Telling that from a hang is watch.py's job.
_TIMEOUT = timedelta(days=7)


@functools.cache
def process_groups(place: Place, backend: str) -> tuple[Any, Any]:
    """Two gloo groups beside the default one. They are made once, so that a script can train and then evaluate."""
    if not dist.is_initialized():
        store, _, _ = next(rendezvous("env://", place.rank, place.ranks, timeout=_TIMEOUT))
        store.set_timeout(_TIMEOUT)
        if interface := _gloo_interface(place, PrefixStore("addresses", store)):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        store = PrefixStore("default_pg", store)
        dist.init_process_group(backend, store=store, rank=place.rank, world_size=place.ranks, timeout=_TIMEOUT)
    return dist.new_group(backend="gloo", timeout=_TIMEOUT), dist.new_group(backend="gloo", timeout=_TIMEOUT)


def _gloo_interface(place: Place, store: Any) -> str | None:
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
    """Empty if the name resolves to loopback, or not at all."""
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
