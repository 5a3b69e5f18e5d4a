"""For a job that fits no plan: what would make it fit."""

import bisect
import contextlib
import copy
import dataclasses
import itertools
import math
from dataclasses import replace
from functools import partial
from typing import cast

from samestep.configs.errors import Refusal
from samestep.configs.script import applies
from samestep.data.passes import Traits
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.source import Source
from samestep.data.sources.stretch import stretched
from samestep.trainer.memory.planner import LONG_ROW, Planner
from samestep.trainer.step.batch_norm import CHOICES
from samestep.trainer.tasks.table import TableTask
from samestep.wording import show_bytes

_ROUND = sorted(start * 2**power for start in (16, 24) for power in range(20))
_TRIED_ROWS = 8


def advice(planner: Planner, limit: int, traits: Traits | None = None) -> str:
    """What would make the job fit. `traits` are what the checks have found."""

    config, model = planner.task.config, planner.anatomy

    def key(name: str) -> str:
        return f" ({name})" if applies(name.partition("=")[0], config) else ""

    plan = planner.smallest(min(planner.candidates(), key=planner.least))
    estimate, source, ways = planner.estimate(plan), planner.train or planner.evaluated, []
    passes = max(estimate.activations, estimate.eval_activations)
    if lengths := _fitting_limits(planner, limit):
        ways.append(lengths)
    elif source and 0 < (room := limit - (estimate.peak - passes)) < passes:
        length = max(int(source.worst.lengths[:, 0].max()) * room // passes, 1)
        ways.append(f"examples of at most about {length} {source.unit}")
    traits = traits or plan.traits
    if traits.needs_whole_step:
        ways.append("more ranks or a smaller batch.size, since batch norm needs each share in one pass")
        ways.append(CHOICES)
    elif config.batch.together:
        ways.append("a smaller batch.together, in a new run")
    if source and source.is_coupled:
        takes = f", which takes {show_bytes(estimate.step_loss)}" if estimate.step_loss else ""
        ways.append(f"a smaller batch.size, for the loss over the whole step{takes}")
    if estimate.gradients > model.weights / planner.mesh.ranks / 10:
        saved = show_bytes(estimate.gradients + estimate.optimizer)
        ways.append(f"LoRA{key('model.lora.rank=16')} or freezing (model.train_only), which save up to {saved}")
    else:
        ways.append("a smaller model")
    if applies("optim.name", config) and config.optim.name == "adamw" and 8 * estimate.optimizer > estimate.peak:
        saved = show_bytes(estimate.optimizer * (1 - model.in_8_bits / (2 * model.trained)))
        ways.append(f"optim.name=adamw8bit, which saves {saved} and changes the result a little")
    is_plain = not model.quantised
    if applies("model.frozen_dtype", config) and is_plain and model.is_mostly_frozen:
        if plan.frozen_dtype == "fp32":
            frozen = model.weights - model.trained
            ways.append(f"model.frozen_dtype=bf16, which saves up to {show_bytes(frozen / 2)}")
        ways.append("frozen weights in 4 bits (model.frozen_dtype=nf4), which changes the result")
    room = limit - (estimate.peak - estimate.state)
    ranks = math.ceil(estimate.state * plan.shards(planner.mesh) / room) if room > 0 else 0
    if splitting := _ranks_that_split(planner, limit):
        ways.append(f"{splitting} GPUs, over which the longest rows are split")
    elif ranks > planner.mesh.ranks:
        ways.append(f"{ranks} or more GPUs, with memory.shard=full")
    asked = dataclasses.asdict(config.memory)
    if fixed := [f"memory.{name}" for name, value in asked.items() if value != "auto"]:
        ways.append(f"leaving {', '.join(fixed)} at auto")
    if planner.mesh.on_gpu:
        ways.append("--cpu, which is slow but has all of the host's memory")
    return "\n  - ".join(["What would help:", *ways])


def _ranks_that_split(planner: Planner, room: int) -> int | None:
    """The fewest ranks, up to eight times as many, on which a plan with a split fits."""
    sources, mesh = {source.name: source for source in (planner.train, planner.evaluated) if source}, planner.mesh
    for ranks in (mesh.ranks * times for times in (2, 4, 8)):
        other = planner.for_sources(sources, replace(mesh, ranks=ranks, per_node=max(min(ranks, 8), mesh.per_node)))
        with contextlib.suppress(Refusal):
            if any(other.least(plan) <= room for plan in other.candidates() if plan.context_parallel == ranks):
                return ranks
    return None


def _fitting_limits(planner: Planner, room: int) -> str | None:
    """The settings, with the largest round number of tokens for which a plan fits. None if cutting does not help."""
    task = cast(TableTask, planner.task)
    sources = [source for source in (planner.train, planner.evaluated) if source]
    if not task.capabilities.reads_tables or sources[0].unit != "tokens":
        return None
    inputs, targets = (max(int(source.worst.lengths[:, side].max()) for source in sources) for side in (0, 1))

    def is_too_long(length: int) -> bool:
        cut = {source.name: _cut_to(task, source, length, min(length, targets or length)) for source in sources}
        if not (found := {split: source for split, source in cut.items() if source}):
            return False  # a limit that leaves nothing to learn. It is named only if no larger one fits
        other = planner.for_sources(found)
        return all(other.least(plan) > room for plan in other.candidates())

    # A long row has more ways to fit than a short one, so each kind has a search of its own.
    for is_long in True, False:
        lengths = [each for each in _ROUND if each < max(inputs, targets) and (each > LONG_ROW) == is_long]
        if count := bisect.bisect(lengths, False, key=is_too_long):
            break
    else:
        return None
    length = lengths[count - 1]
    if not _cut_to(task, sources[0], length, length):
        return None
    settings = [f"data.max_length={length}"]
    if targets > length and hasattr(task, "target_length"):
        settings.append(f"data.max_target_length={length}")
    if getattr(task, "splits_long", False):
        return f"{settings[0]} options.split_long=true, which fits and trains all of the text in pieces"
    return f"{' '.join(settings)}, which fits but cuts the longer rows"


def _cut_to(task: TableTask, source: Source, length: int, target_length: int) -> Source | None:
    """One row that fills these limits."""
    split, data = source.split, replace(task.config.data, max_length=length, max_target_length=max(target_length, 2))
    limited = copy.copy(task)
    limited.config = replace(task.config, data=data)
    vars(limited).pop("max_length", None)
    encode = partial(limited.encode, split=split)
    rows = itertools.islice(task.rows(split if data.paths(split) else "train"), _TRIED_ROWS)
    if not (grown := next(filter(None, (stretched([row], data, encode, length) for row in rows)), None)):
        return None
    encoded = encode(grown[0])[0][0]
    example = task.load_example(lambda _: encoded.fields, 0, split)
    return DatasetSource([example], split, 1, size=lambda _: encoded.size, is_coupled=source.is_coupled)
