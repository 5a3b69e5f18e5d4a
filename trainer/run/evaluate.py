"""Evaluating and predicting. Each row counts once, on any number of ranks, and no logits are kept."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from samestep.configs import Refusal, Stopped
from samestep.data.batches import map_tensors
from samestep.data.loader import Loader
from samestep.data.passes import Pass
from samestep.data.privacy import origins_of
from samestep.data.sources.examples import Examples, Ints, Size
from samestep.data.sources.source import Source
from samestep.trainer.checks.evaluation import for_evaluating
from samestep.trainer.logs.logger import RunLogger
from samestep.trainer.logs.records import write_predictions_file
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.coupled import whole_loss
from samestep.trainer.step.loss import named_sums
from samestep.trainer.step.mesh import T
from samestep.trainer.step.module_state import in_eval_mode
from samestep.trainer.step.outputs import Outputs, Part, joined, on_host
from samestep.trainer.step.passes import Unforeseen
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task, overrides

_SAMPLES = 4


class _Evaluated(NamedTuple):
    """Of one micro-batch, on the host."""

    sums: dict[str, float]
    outputs: Outputs  # for a loss over the whole batch
    predictions: Any


def evaluate_split(
    task: Task,
    stepper: Stepper,
    loader: Loader,
    logger: RunLogger,
    stop: StopRequest,
    step: int,
    name: str | None = None,
) -> dict[str, float]:
    """The eval loss and metrics, the same on every rank. Rows that are not the run's own are logged under a `name`."""

    def evaluate(model: Any, batch: Any) -> _Evaluated:
        value, guesses = task.evaluate(model, batch)
        if source.is_coupled:
            return _Evaluated({}, on_host(value), _as_lists(guesses))
        return _Evaluated(_floats(named_sums(value)), None, _as_lists(guesses))

    source, mesh = loader.source, stepper.mesh
    totals, all_terms, predictions = Counter[str](), 0, [None] * (source.count or 0)
    for results in _results(task, stepper, loader, logger, stop, evaluate):
        all_terms += (terms := sum(terms for _, terms, _ in results))
        if source.is_coupled:
            outputs = [(rows, result.outputs) for rows, _, result in results]
            totals.update(_step_loss(task, stepper, source, outputs, terms))
        for rows, _, result in results:
            totals.update(result.sums)
            if result.predictions is not None:
                for row, prediction in _by_row(rows, result.predictions, source):
                    predictions[row] = prediction if mesh.leads or row < _SAMPLES else None

    metrics = {key: total / max(all_terms, 1) for key, total in totals.items()} | {"count": len(predictions)}
    if "perplexity" in (task.metric_names or ()):
        metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
    mesh.activity.mark("the computing of metrics", patient=True)
    if mesh.leads:
        metrics |= {key: float(value) for key, value in task.metrics(predictions, source.dataset).items()}
    metrics = mesh.broadcast(metrics)
    shown = predictions[:_SAMPLES] if overrides(task, "preview_sample") else []
    samples = [_sample(task, stepper, source, *pair) for pair in enumerate(shown)]
    logger.metrics(step, metrics, name)
    if samples and not name:
        logger.samples(step, samples, origins_of(task.config) + source.media)
    return metrics


def _step_loss(
    task: Task, stepper: Stepper, source: Source, outputs: list[tuple[list[int], Outputs]], terms: int
) -> dict[str, float]:
    """Over one eval batch, from each micro-batch's rows and outputs."""
    whole = joined([Part.of(own, np.array(rows), source.group) for rows, own in outputs], stepper.mesh.device)
    rows = np.concatenate([rows for rows, _ in outputs])
    return _without_batch(stepper, source, rows, lambda model: _floats(whole_loss(task.step_loss, model, whole, terms)))


def _without_batch(stepper: Stepper, source: Source, rows: Ints, function: Callable[[Any], T]) -> T:
    """`function(model)`. Every rank takes part, because sharded weights need them all."""
    nothing = Pass(np.sort(rows), np.arange(len(rows)), source.seed, plain=stepper.plan.plain)
    return stepper.infer_pass(source, nothing, lambda model, _: function(model))


def _floats(sums: dict[str, Tensor]) -> dict[str, float]:
    return {name: float(total) for name, total in sums.items()}


def _sample(task: Task, stepper: Stepper, source: Source, row: int, prediction: Any) -> dict[str, Any]:
    (example,) = source.load_all(Examples(np.array([row]), np.array([Size()])))
    with in_eval_mode(stepper.model):
        return _without_batch(stepper, source, np.array([row]), lambda m: task.preview_sample(m, example, prediction))


def write_predictions(
    task: Task, stepper: Stepper, loader: Loader, logger: RunLogger, stop: StopRequest, step: int
) -> Path:
    results = for_each_row(task, task.predict, stepper, loader, logger, stop)
    path = task.config.run.folder / "predictions.jsonl"
    if stepper.mesh.leads:
        write_predictions_file(results, path, loader.source, task.config)
    for _ in results:  # the other ranks still have their part to compute
        pass
    return path


def for_each_row(
    task: Task,
    function: Callable[[Any, Any], Any],
    stepper: Stepper,
    loader: Loader,
    logger: RunLogger,
    stop: StopRequest,
) -> Iterator[tuple[int, Any]]:
    """Each row's number, and its entry of `function(model, batch)`. Every rank gets them all."""
    for results in _results(
        task, stepper, loader, logger, stop, lambda model, batch: _as_lists(function(model, batch))
    ):
        for rows, _, outputs in results:
            yield from _by_row(rows, outputs, loader.source)


def _results(
    task: Task,
    stepper: Stepper,
    loader: Loader,
    logger: RunLogger,
    stop: StopRequest,
    function: Callable[[Any, Any], T],
) -> Iterator[list[tuple[list[int], int, T]]]:
    """For each global batch: the rows, the loss terms and the output of every rank's micro-batches."""
    source, batches = loader.source, loader.source.steps_per_epoch or 0
    shares = stepper.shares(loader, {}, range(batches))
    with in_eval_mode(stepper.model):
        for share in logger.track(source.split, shares, batches):
            while True:
                with contextlib.suppress(Unforeseen):
                    # Asked once a batch, so that a stop does not have to wait for a long evaluation.
                    results, flags = stepper.infer(loader, share, function, lambda: {"stop": stop.requested()})
                    break
                stepper.plan = for_evaluating(task, stepper, source, share.examples, function)
                share = stepper.refilled(loader, share)
            if flags["stop"]:
                raise Stopped(f"Stopped before the {source.split} rows were done.")
            yield results


def _as_lists(outputs: Any) -> Any:
    return outputs.tolist() if isinstance(outputs, np.ndarray) else map_tensors(Tensor.tolist, outputs)


def _by_row(rows: list[int], outputs: Any, source: Source) -> Iterator[tuple[int, Any]]:
    if len(outputs) * source.group == len(rows):
        outputs = [output for output in outputs for _ in range(source.group)]
    if len(outputs) != len(rows):
        raise Refusal(f"predict returned {len(outputs)} predictions for {len(rows)} rows. Return one per row.")
    return zip(rows, outputs, strict=True)
