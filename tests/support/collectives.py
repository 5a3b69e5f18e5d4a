"""Ranks whose collectives differ in kind, order, dtype or size fail at once. gloo forgives some of what NCCL hangs on.

The first rank to enter a group's n-th collective describes it in a link, and each later one compares. No rank waits.
"""

import contextlib
import functools
import itertools
import os
from collections import defaultdict
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves

_POINT_TO_POINT = ("send", "recv_", "recv_any_source_")
_ROOTED = ("gather_", "scatter_")  # the root has more tensors than the others
_numbers = defaultdict(itertools.count)  # by group


class Mismatch(BaseException):
    """No `except Exception` may swallow it."""


def _described(operator, arguments):
    parts = [operator._opname]
    for schema, value in zip(operator._schema.arguments, arguments, strict=False):
        tensors = [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
        if tensors and operator._opname not in _ROOTED:
            parts.append(str([(tensor.dtype, tensor.numel()) for tensor in tensors]))
        elif schema.name == "root_rank":
            parts.append(f"from {value}")
    return " ".join(parts)[:4000]


def _checked(folder, operator, keys, *arguments, **options):
    at = [argument.name for argument in operator._schema.arguments].index("process_group")
    group = dist.ProcessGroup.unbox(arguments[at])
    if group.size() > 1:
        name, own = f"{group.group_name} of {dist.get_process_group_ranks(group)}", _described(operator, arguments)
        link = Path(folder, f"{next(_numbers[name])} in {name}")
        with contextlib.suppress(FileExistsError):
            link.symlink_to(own)
        if (first := os.readlink(link)) != own:
            raise Mismatch(f"In group {name}, rank {dist.get_rank()} calls {own}, where another has called {first}.")
    return operator.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *arguments, **options)


@functools.cache
def hold_to_nccls_rules(folder):
    """For the rest of this process. It covers what DDP and FSDP call from C++ too."""
    library = torch.library.Library("c10d", "IMPL")
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("c10d::") and name[6:] not in _POINT_TO_POINT:
            operator = getattr(torch.ops.c10d, name[6:]).default
            if any(argument.name == "process_group" for argument in operator._schema.arguments):
                library.impl(operator, functools.partial(_checked, folder, operator), "BackendSelect", with_keyset=True)
    return library
