"""Whether the batches divide over the ranks. Arithmetic only, so it runs before anything is loaded."""

from collections.abc import Mapping

from samestep.configs import Refusal
from samestep.configs.schema import Batch
from samestep.wording import counted


def check_geometry(
    batch: Batch, ranks: int, rows: Mapping[str, int], task_group: int = 1, origin: str = "--gpus"
) -> None:
    """Raise a Refusal that lists every broken rule. `origin` says where the number of ranks came from."""
    group = batch.group if batch.group > 1 else task_group
    users: dict[tuple[str, int], list[str]] = {}
    for split in rows:
        key = "batch.eval_size" if split != "train" and (batch.eval_size or batch.tokens) else "batch.size"
        if split != "train" or not batch.tokens:
            users.setdefault((key, batch.size_of(split)), []).append(split)

    faults = [
        f"{key} is {size} ({' and '.join(splits)}), {fault}"
        for (key, size), splits in users.items()
        if (fault := _size_fault(size, ranks, group, batch.uneven or bool(batch.tokens)))
    ]
    if group % task_group:
        faults.append(f"batch.group is {group}, but the task folds {task_group} rows. {_try(group, task_group)}")
    if batch.micro != "auto" and batch.micro % group:
        faults.append(f"batch.micro is {batch.micro}, {_cuts_a_group(batch.micro, group)}")
    if batch.together and batch.together % group:
        faults.append(f"batch.together is {batch.together}, {_cuts_a_group(batch.together, group)}")
    for split, count in rows.items():
        if count % group:
            faults.append(f"data.{split} has {count} rows, {_cuts_a_group(count, group)}")
    if faults:
        heading = f"The batches do not fit {counted(ranks, 'rank')} (from {origin}):"
        raise Refusal("\n  - ".join([heading, *faults]))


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
