"""Whether the batches divide over the ranks. Arithmetic only, so it runs before anything is loaded."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from samestep.configs.errors import Refusal
from samestep.configs.schema import Batch, Split


@dataclass(frozen=True)
class Geometry:
    """How one split is batched. All counts are in rows, except `batches`."""

    rows: int
    size: int
    group: int
    share: tuple[int, int]  # the smallest and the largest mean part of a rank
    batches: int  # in one pass over the rows
    last: int  # the size of the last batch


def geometry(
    batch: Batch, ranks: int, rows: Mapping[Split, int], task_group: int = 1, origin: str = "--gpus"
) -> dict[Split, Geometry]:
    """The geometry of each split in `rows`, or a Refusal that lists every broken rule.

    `origin` says where the number of ranks came from.
    """
    group = batch.group if batch.group > 1 else task_group
    sizes = {split: batch.size if split == "train" else batch.eval_size or batch.size for split in rows}
    users: dict[tuple[str, int], list[str]] = {}
    for split, size in sizes.items():
        key = "batch.eval_size" if split != "train" and batch.eval_size else "batch.size"
        users.setdefault((key, size), []).append(split)

    faults = [
        f"{key} is {size} ({' and '.join(splits)}), {fault}"
        for (key, size), splits in users.items()
        if (fault := _size_fault(size, ranks, group, batch.uneven))
    ]
    if group % task_group:
        faults.append(f"batch.group is {group}, but the task folds {task_group} rows. {_try(group, task_group)}")
    if batch.micro != "auto" and batch.micro % group:
        faults.append(f"batch.micro is {batch.micro}, {_cuts_a_group(batch.micro, group)}")
    for split, count in rows.items():
        if count % group:
            faults.append(f"data.{split} has {count} rows, {_cuts_a_group(count, group)}")
    if faults:
        heading = f"The batches do not fit {ranks} rank{'s' * (ranks > 1)} (from {origin}):"
        raise Refusal("\n  - ".join([heading, *faults]))
    return {split: _cut(rows[split], size, ranks, group) for split, size in sizes.items()}


def _cut(rows: int, size: int, ranks: int, group: int) -> Geometry:
    groups = size // group
    share = groups // ranks * group, math.ceil(groups / ranks) * group
    return Geometry(rows, size, group, share, math.ceil(rows / size), rows % size or size)


def _size_fault(size: int, ranks: int, group: int, uneven: bool) -> str | None:
    if uneven or ranks == 1:
        return _cuts_a_group(size, group) if size % group else None
    if size % (ranks * group) == 0:
        return None
    rule = f"{ranks} ranks x groups of {group} = {ranks * group}" if group > 1 else f"{ranks} ranks"
    fault = f"which does not divide by {rule}: {size} rows would be cut {_parts(size, ranks)}. "
    fault += _try(size, ranks * group)
    return fault if size % group else f"{fault} Or set batch.uneven=true, which takes the same step."


def _cuts_a_group(count: int, group: int) -> str:
    arithmetic = f"{count} = {count // group} x {group} + {count % group}"
    return f"which would cut a group of {group} (batch.group): {arithmetic}. {_try(count, group)}"


def _parts(size: int, ranks: int) -> str:
    small, larger = divmod(size, ranks)
    if ranks > 8:
        return f"{larger} x {small + 1} + {ranks - larger} x {small}"
    return "+".join(str(small + (rank < larger)) for rank in range(ranks))


def _try(count: int, unit: int) -> str:
    below = count // unit * unit
    return f"Nearest that work: {below} or {below + unit}." if below else f"Nearest that works: {unit}."
