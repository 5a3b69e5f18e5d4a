"""How many ranks there are, and which one this is."""

import os
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    device: str  # cuda or cpu
    ranks: int
    per_node: int
    origin: str = "--gpus"  # where the number of ranks came from, for messages


@dataclass(frozen=True)
class Place:
    rank: int = 0
    local_rank: int = 0
    ranks: int = 1
    per_node: int = 1
    origin: str = "--gpus"


def assigned_place(env: Mapping[str, str] = os.environ) -> Place | None:
    """The place that a launcher gave this process, if one did."""
    if "RANK" not in env or "WORLD_SIZE" not in env:
        return None
    ranks = int(env["WORLD_SIZE"])
    origin = "--gpus" if "SAMESTEP_MAILBOX" in env else "torchrun's WORLD_SIZE"
    local_rank, per_node = int(env.get("LOCAL_RANK", env["RANK"])), int(env.get("LOCAL_WORLD_SIZE", ranks))
    return Place(int(env["RANK"]), local_rank, ranks, per_node, origin)


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
