"""From a result to the fastest plan that takes the same step on every machine, or to a refusal."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from torch import nn

from samestep.configs import Refusal
from samestep.data.passes import WHOLE_STEP, Traits
from samestep.data.sources.source import Source
from samestep.trainer.checks.diagnosis import MEAN, TOLERANCE
from samestep.trainer.checks.examination import CheckResult
from samestep.trainer.step.batch_norm import CHOICES
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.plan import Plan
from samestep.trainer.tasks import Task
from samestep.wording import listed


def remedied(plan: Plan, result: CheckResult, task: Task, source: Source, mesh: Mesh) -> tuple[Plan, str | None]:
    """The plan that this result allows, and a note on what it means for the cut."""
    rows_alone = task.one_at_a_time or bool(result.unoptimised)
    plan = replace(plan, rows_alone=rows_alone, unoptimised=bool(result.unoptimised))
    plan = replace(plan, packs=result.packs, reuses_prefixes=result.reuses_prefixes)
    if not source.training:
        return plan, None
    batch, moving = task.config.batch, result.traits.moving_parameters
    is_mean_of_one = source.known.terms.max() <= 1 and source.group in (batch.micro, batch.together)
    if result.fault and not (result.fault == MEAN and is_mean_of_one):
        raise cut_refusal(result.fault)
    if result.means and not is_mean_of_one:
        raise named_mean(result.means[0])
    if moving and plan.uses_fsdp(mesh):
        raise Refusal(
            f"The loss changes frozen parameters ({listed(moving)}), of which a sharded rank holds only a part. Change "
            "them in `after_step` or in the loop's body, or set memory.shard=none and memory.offload=false."
        )
    traits, note = _passes(result, task, source.group, rows_alone)
    if task.config.run.randomness == "by_pass" and traits.is_random:
        traits = traits.left_to_torch()
    elif result.unkeyed and traits.is_keyable and traits.generators:  # the survey took its draws for the step's
        traits = replace(traits, generators="pass")
    check_one_pass(plan := replace(plan, traits=traits), source, mesh.data_axis.size)
    return plan, note


def _passes(result: CheckResult, task: Task, group: int, rows_alone: bool) -> tuple[Traits, str | None]:
    """Which rows have to share a pass, and which must not."""
    config, together = task.config, task.config.batch.together
    traits = replace(result.traits, together=together)
    is_whole = bool(traits.batch_norm) and config.batch_norm(task.freezes_batch_norm) == "whole_batch"
    is_unkeyed = result.unkeyed and config.run.randomness == "by_example"
    alone = result.alone or (_unkeyed(result.traits) if is_unkeyed else None)
    if rows_alone:
        if (together or 1) > 1 or (is_whole and config.model.batch_norm == "whole_batch"):
            key = "batch.together" if together else "model.batch_norm=whole_batch"
            raise Refusal(f"{key} needs several rows in a pass, but this model takes one at a time. Remove it.")
        note = "Each row goes alone through this model, so batch norm takes each row's own statistics."
        return traits.with_together(1), traits.batch_norm and note
    if is_whole and (alone or result.ties_batch_norm):
        return traits.with_together(WHOLE_STEP), (
            f"{alone or 'Padding reaches batch norm, or some rows skip it.'} So the whole step is one "
            "pass on one rank: exact, but more ranks make it no faster. With batch.together=N they do, and batch norm "
            "then takes N rows."
        )
    if is_whole:
        note = "Batch norm takes its statistics from the whole global batch, so each rank makes one pass."
        return replace(traits, batch_norm="step"), note
    if together:
        return traits, None
    if alone and not traits.batch_norm:
        note = f"{alone} So each {'group' if group > 1 else 'row'} has a pass to itself: exact, but slower."
        return traits.with_together(group), note
    note = "Batch norm takes its statistics from each micro-batch, so the step depends on the cut."
    return replace(traits, generators="pass") if is_unkeyed else traits, traits.batch_norm and note


def _unkeyed(traits: Traits) -> str:
    sites = [site.lstrip(": ") for site, axis in traits.axes.items() if axis == "pass"]
    return f"Some random numbers of this model cannot be keyed by example{f' ({min(sites)})' if sites else ''}."


def check_one_pass(plan: Plan, source: Source, ranks: int) -> None:
    """Refuse a `batch.micro` that leaves batch norm no way to see the whole step."""
    groups = source.most_rows // source.group
    rows = source.group * (groups if plan.traits.together == WHOLE_STEP else -(-groups // ranks))
    if plan.traits.needs_whole_step and plan.micro and plan.micro < rows:
        raise Refusal(
            f"Batch norm takes its statistics from the whole global batch, which needs {rows} rows in one pass, but "
            f"batch.micro is {plan.micro}. Remove batch.micro, or set {CHOICES}."
        )


def cut_refusal(fault: str) -> Refusal:
    return Refusal(f"The step would depend on how the batch is cut. {fault}")


def notes_on(result: CheckResult) -> Iterator[str]:
    if result.reuses_prefixes:
        yield "Rows are packed, without padding, and a prefix that they have in common is computed once."
    elif result.packs:
        yield "Rows are packed, without padding. They share no prefix, which needs causal attention and no dropout."
    if result.unoptimised:
        yield f"{result.unoptimised} So each row goes alone through the model's own forward pass: exact, but slower."
    if result.difference and result.difference > TOLERANCE and not result.fault:
        yield f"This model amplifies rounding: the cut changes its gradient by {result.difference:.1e}."


def named_mean(name: str) -> Refusal:
    return Refusal(f"The loss function returns {name!r} as a mean, which would be logged wrongly. Return its sum.")


def check_adapters(model: nn.Module, unreached: list[str], trained: Collection[str]) -> None:
    """Some models use a layer's weight without calling the layer, and so never run its adapter."""

    def layers(names: Iterable[str]) -> set[str]:
        paths = (name.partition(".lora_A.")[0] for name in names if ".lora_A." in name)
        # An adapter on experts wraps one parameter of theirs.
        return {getattr(model.get_submodule(path), "parameter_name", path.rpartition(".")[2]) for path in paths}

    working = layers(set(trained) - set(unreached))
    if idle := sorted(layers(unreached) - working):
        way = f"Set model.lora.targets=[{','.join(sorted(working))}]." if working else "Name other model.lora.targets."
        raise Refusal(
            f"The adapters on {', '.join(idle)} would get no gradient: for these rows, the model never calls those "
            f"layers. {way}"
        )
