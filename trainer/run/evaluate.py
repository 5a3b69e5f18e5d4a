"""Evaluating and predicting. Each row counts once, on any number of ranks, and no logits are kept."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from samestep.compat.attributes import replaced
from samestep.configs import Refusal, Stopped
from samestep.data.batches import map_tensors
from samestep.data.loader import Loader
from samestep.data.passes import Pass
from samestep.data.privacy import origins_of
from samestep.data.sources.dataset import DatasetSource
from samestep.data.sources.examples import Examples, Ints, Size
from samestep.data.sources.source import Source
from samestep.trainer.checks.schedule import Checks, for_evaluating
from samestep.trainer.logs.logger import RunLogger
from samestep.trainer.logs.predictions import write_predictions_file
from samestep.trainer.models.encoding import encoding_once
from samestep.trainer.run.own_metrics import OwnMetrics
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import use_of
from samestep.trainer.step.coupled import whole_loss
from samestep.trainer.step.loss import TERMS, Outputs, Part, joined, named_sums, on_host
from samestep.trainer.step.mesh import T
from samestep.trainer.step.module_state import in_eval_mode
from samestep.trainer.step.passes import Collator, Unforeseen
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.stepper import Stepper
from samestep.trainer.tasks import Task

_SAMPLES = 4


class _Evaluated(NamedTuple):
    """What the evaluation of one micro-batch gives, on the host."""

    sums: dict[str, float]
    outputs: Outputs  # for a loss over the whole batch
    predictions: Any


@dataclass
class Evaluator:
    """All ranks call the same methods together, and get the same results."""

    task: Task
    stepper: Stepper
    logger: RunLogger
    stop: StopRequest
    _test_plan: Plan | None = None  # what the checks have found for eval rows that are predicted apart
    _own_metrics: dict[Any, OwnMetrics] = field(default_factory=dict)

    def metrics(self, loader: Loader, step: int, name: str | None) -> dict[str, float]:
        """The eval loss and metrics. They are logged under the `name`, if the set has one."""
        task, source = self.task, loader.source
        metrics, predictions = self._measured(loader)
        is_first = name == next(iter(task.config.data.eval_sets()))
        shown = predictions[:_SAMPLES] if task.capabilities.has_preview_sample and is_first else []
        samples = [self._sample(source, *pair) for pair in enumerate(shown)]
        self.logger.metrics(step, metrics, name)
        if samples:
            self.logger.samples(step, samples, origins_of(task.config) + source.media)
        return metrics

    def trial(self, source: Source) -> dict[str, float]:
        """The metrics of a set's first rows. Nothing is logged."""
        assert isinstance(source, DatasetSource)
        return self._measured(self._loader(source.first(_SAMPLES * source.group)))[0]

    def _measured(self, loader: Loader) -> tuple[dict[str, float], list[Any]]:
        task, source, mesh = self.task, loader.source, self.stepper.mesh
        metrics, predictions = self._losses_and_predictions(loader)
        if "perplexity" in (task.metric_names or ()):
            metrics["perplexity"] = math.exp(min(metrics["loss"], 700))
        if predictions is None:
            is_needed = task.capabilities.predicts_in_eval
            predictions = self._predicted_apart(source) if is_needed else [None] * (source.count or 0)
        mesh.activity.mark("the computing of metrics", patient=True)
        if mesh.leads:
            metrics |= {key: float(value) for key, value in task.metrics(predictions, source.dataset).items()}
            metrics |= self._own(source).computed(predictions, metrics)
        return mesh.broadcast(metrics), predictions

    def _own(self, source: Source) -> OwnMetrics:
        own = OwnMetrics(self.task, source, use_of(self.task, "test", self.stepper.mesh))
        return self._own_metrics.setdefault((source.name, source.count), own)

    def _loader(self, source: Source) -> Loader:
        """One that has no workers, and so needs no stopping."""
        loader = Loader(source, Collator(self.task.collate, self.task.capabilities.pack), *self.stepper.mesh.data_axis)
        loader.start()
        return loader

    def _losses_and_predictions(self, loader: Loader) -> tuple[dict[str, float], list[Any] | None]:
        """The mean losses, and each row's prediction if the task gives any. Only rank 0 keeps all of those."""

        def evaluate(model: Any, batch: Any) -> _Evaluated:
            needs_own = self.task.capabilities.predicts_in_eval or source.is_coupled or not replaces_loss
            value, guesses = self.task.evaluate(model, batch) if needs_own else (None, None)
            if source.is_coupled:
                return _Evaluated({}, on_host(value), _as_lists(guesses))
            value = self.task.loss(model, batch) if replaces_loss else value
            return _Evaluated(_floats(named_sums(value)), None, _as_lists(guesses))

        source, has_predictions, replaces_loss = loader.source, False, self.task.capabilities.replaces_loss
        totals, all_terms, predictions = Counter[str](), 0.0, [None] * (source.count or 0)
        for results in self._results(loader, evaluate):
            all_terms += (terms := sum(result.sums.pop(TERMS, terms) for _, terms, result in results))
            if source.is_coupled:
                totals.update(self._step_loss(source, [(rows, each.outputs) for rows, _, each in results], int(terms)))
            for rows, _, result in results:
                totals.update(result.sums)
                if result.predictions is not None:
                    has_predictions = True
                    for row, prediction in _by_row(rows, result.predictions, source):
                        predictions[row] = prediction if self.stepper.mesh.leads or row < _SAMPLES else None
        means = {key: total / (all_terms or 1) for key, total in totals.items()} | {"count": len(predictions)}
        return means, predictions if has_predictions else None

    def _predicted_apart(self, source: Source) -> list[Any]:
        """What `predict` would give for the eval rows."""
        stepper, test = self.stepper, self._own(source).as_test_rows
        with replaced(stepper, "plan", stepper.plan), in_eval_mode(stepper.model):
            stepper.plan = self._test_plan or Checks(self.task, stepper).first(test)
            found, self._test_plan = dict(self.for_each_row(self._loader(test), self.task.predict)), stepper.plan
        return [found[row] for row in range(len(found))]

    def _step_loss(self, source: Source, outputs: list[tuple[list[int], Outputs]], terms: int) -> dict[str, float]:
        """The loss over one eval batch, from each micro-batch's rows and outputs."""
        whole = joined([Part.of(own, np.array(rows), source.group) for rows, own in outputs], self.stepper.mesh.device)
        rows = np.concatenate([rows for rows, _ in outputs])
        return self._call(source, rows, lambda model: _floats(whole_loss(self.task.step_loss, model, whole, terms)))

    def _sample(self, source: Source, row: int, prediction: Any) -> dict[str, Any]:
        (example,) = source.load_all(Examples(np.array([row]), np.array([Size()])))
        with in_eval_mode(self.stepper.model):
            return self._call(source, np.array([row]), lambda m: self.task.preview_sample(m, example, prediction))

    def _call(self, source: Source, rows: Ints, function: Callable[[Any], T]) -> T:
        """`function(model)`. Every rank takes part, because sharded weights need them all."""
        nothing = Pass(np.sort(rows), np.arange(len(rows)), source.seed, unoptimised=self.stepper.plan.unoptimised)
        return self.stepper.infer_pass(source, nothing, lambda model, _: function(model))

    def write_predictions(self, loader: Loader) -> Path:
        results, path = self.for_each_row(loader, self.task.predict), self.task.config.run.folder / "predictions.jsonl"
        if self.stepper.mesh.leads:
            write_predictions_file(results, path, loader.source, self.task.config)
        for _ in results:  # the other ranks still have their part to compute
            pass
        return path

    def for_each_row(self, loader: Loader, function: Callable[[Any, Any], Any]) -> Iterator[tuple[int, Any]]:
        """Each row's number, and its entry of `function(model, batch)`."""
        for results in self._results(loader, lambda model, batch: _as_lists(function(model, batch))):
            for rows, _, outputs in results:
                yield from _by_row(rows, outputs, loader.source)

    def _results(self, loader: Loader, function: Callable[[Any, Any], T]) -> Iterator[list[tuple[list[int], int, T]]]:
        """The rows, the loss terms and the output of all ranks' micro-batches, for each global batch."""
        stepper, source, batches = self.stepper, loader.source, loader.source.steps_per_epoch or 0
        if source.generates and self.task.capabilities.is_self_contained:  # whose loss has the inputs of its generation
            function = partial(_encoding_once, function)
        with in_eval_mode(stepper.model):
            for share in self.logger.track(source.name, stepper.shares(loader, {}, range(batches)), batches):
                while True:
                    with contextlib.suppress(Unforeseen):
                        # Asked once a batch, so that a stop does not have to wait for a long evaluation.
                        results, flags = stepper.infer(loader, share, function, lambda: {"stop": self.stop.requested()})
                        break
                    stepper.plan = for_evaluating(self.task, stepper, source, share.examples, function)
                    share = stepper.refilled(loader, share)
                if flags["stop"]:
                    raise Stopped(f"Stopped before the {source.split} rows were done.")
                yield results


def _encoding_once(function: Callable[[Any, Any], T], model: Any, batch: Any) -> T:
    with encoding_once(model):
        return function(model, batch)


def _floats(sums: dict[str, Tensor]) -> dict[str, float]:
    return {name: float(total) for name, total in sums.items()}


def _as_lists(outputs: Any) -> Any:
    return outputs.tolist() if isinstance(outputs, np.ndarray) else map_tensors(Tensor.tolist, outputs)


def _by_row(rows: list[int], outputs: Any, source: Source) -> Iterator[tuple[int, Any]]:
    if len(outputs) * source.group == len(rows):
        outputs = [output for output in outputs for _ in range(source.group)]
    if len(outputs) != len(rows):
        raise Refusal(f"predict returned {len(outputs)} predictions for {len(rows)} rows. Return one per row.")
    return zip(rows, outputs, strict=True)
