"""Evaluating and predicting. Each row counts once, on any number of ranks, and no logits are kept."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from samestep.configs import Refusal, Stopped
from samestep.data.batches import map_tensors
from samestep.data.loader import Loader, Micro
from samestep.data.sources.source import Source
from samestep.trainer.run.logs.journal import Journal
from samestep.trainer.run.logs.records import write_predictions_file
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.loss import named_sums
from samestep.trainer.step.mesh import T
from samestep.trainer.step.module_state import broadcast_buffers, in_eval_mode
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task, overrides

_SAMPLES = 4


def evaluate_split(
    task: Task, stepper: Stepper, loader: Loader, journal: Journal, stop: StopRequest, step: int
) -> dict[str, float]:
    """The eval loss and metrics, the same on every rank."""

    def evaluate(model: Any, batch: Any) -> tuple[dict[str, float], Any]:
        sums, outputs = task.evaluate(model, batch)
        return {name: float(total) for name, total in named_sums(sums).items()}, _on_host(outputs)

    source, mesh = loader.source, stepper.mesh
    totals, all_terms, predictions = Counter[str](), 0, [None] * len(source)
    for rows, terms, (sums, outputs) in _results(stepper, loader, journal, stop, evaluate):
        totals.update(sums)
        all_terms += terms
        if outputs is not None:
            for row, output in _by_row(rows, outputs, source):
                predictions[row] = output if mesh.leads or row < _SAMPLES else None

    metrics = {name: total / max(all_terms, 1) for name, total in totals.items()} | {"count": len(source)}
    if "perplexity" in (task.metric_names or ()):
        metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
    mesh.activity.mark("the computing of metrics", patient=True)
    if mesh.leads:
        metrics |= {name: float(value) for name, value in task.metrics(predictions, source.dataset).items()}
    metrics = mesh.broadcast(metrics)
    shown = predictions[:_SAMPLES] if overrides(task, "preview_sample") else []
    journal.metrics(step, metrics, [_sample(task, stepper, source, *pair) for pair in enumerate(shown)])
    return metrics


def _sample(task: Task, stepper: Stepper, source: Source, row: int, prediction: Any) -> dict[str, Any]:
    """Every rank takes part, because sharded weights need them all."""
    example, no_batch = source.load(row), Micro(np.array([row]), None, 0, 0, filler=False)
    with in_eval_mode(stepper.model):
        return stepper.infer_pass(
            source, no_batch, (0, row), lambda model, _: task.preview_sample(model, example, prediction)
        )


def write_predictions(
    task: Task, stepper: Stepper, loader: Loader, journal: Journal, stop: StopRequest, step: int
) -> Path:
    batches = _results(stepper, loader, journal, stop, lambda model, batch: _on_host(task.predict(model, batch)))
    results = (pair for rows, _, outputs in batches for pair in _by_row(rows, outputs, loader.source))
    path = task.config.run.folder / "predictions.jsonl"
    if stepper.mesh.leads:
        write_predictions_file(results, path, loader.source.notes.gaps)
    for _ in results:  # the other ranks still have their part to compute
        pass
    return path


def _results(
    stepper: Stepper, loader: Loader, journal: Journal, stop: StopRequest, function: Callable[[Any, Any], T]
) -> Iterator[tuple[list[int], int, T]]:
    """The rows, the loss terms and the output of every rank's micro-batches."""
    source = loader.source
    broadcast_buffers(stepper.model, stepper.mesh)
    shares = stepper.shares(loader, {}, range(source.steps_per_epoch))
    with in_eval_mode(stepper.model):
        for share in journal.track(source.split, shares, source.steps_per_epoch):
            # Asked once a batch, so that a stop does not have to wait for a long evaluation.
            results, flags = stepper.infer(loader, share, function, lambda: {"stop": stop.requested()})
            if flags["stop"]:
                raise Stopped(f"Stopped before the {source.split} rows were done.")
            yield from results


def _on_host(outputs: Any) -> Any:
    return outputs.tolist() if isinstance(outputs, np.ndarray) else map_tensors(Tensor.tolist, outputs)


def _by_row(rows: list[int], outputs: Any, source: Source) -> Iterator[tuple[int, Any]]:
    if len(outputs) * source.group == len(rows):
        outputs = [output for output in outputs for _ in range(source.group)]
    if len(outputs) != len(rows):
        raise Refusal(f"predict returned {len(outputs)} predictions for {len(rows)} rows. Return one per row.")
    return zip(rows, outputs, strict=True)
