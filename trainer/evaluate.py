"""Scoring and predicting. Each row counts once, on any number of ranks, and no logits are kept."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from samestep.configs.errors import Refusal, Stopped
from samestep.configs.schema import Split
from samestep.data.batches import map_tensors
from samestep.data.loader import Loader, Micro, Share
from samestep.trainer.engine import Engine, OutOfMemory
from samestep.trainer.logs.journal import Journal
from samestep.trainer.model import share_buffers

_SAMPLES = 4

Method = Callable[[Any, Any], tuple[Any, Any]]  # (model, batch) -> (loss sum, predictions)


def score(engine: Engine, journal: Journal, step: int) -> dict[str, float]:
    """The eval scores, the same on every rank."""
    task, examples = engine.job.task, engine.job.examples["eval"]
    losses, counts, predictions = [], [], [None] * len(examples)
    for rows, loss, terms, outputs in _results(engine, journal, "eval", task.evaluate):
        losses.append(loss)
        counts.append(terms)
        for row, output in zip(rows, outputs, strict=False) if engine.world.leads else ():
            predictions[row] = output

    scores = {"loss": sum(losses) / max(sum(counts), 1), "count": len(examples)}
    if "perplexity" in (task._scores or ()):
        scores["perplexity"] = math.exp(min(scores["loss"], 700))
    engine.world.status.mark("the computing of scores", patient=True)
    if engine.world.leads:
        scores |= {name: float(value) for name, value in task.metrics(predictions, examples.dataset).items()}
    scores = engine.world.leaders(scores)
    journal.scores(step, scores, _samples(engine, predictions))
    return scores


def _samples(engine: Engine, predictions: list[Any]) -> list[dict[str, Any]]:
    """The first few rows, to look at."""
    task, dataset = engine.job.task, engine.job.examples["eval"].dataset
    rows = range(min(_SAMPLES, len(dataset)) if task._has("_sample") else 0)
    if task._has("_question"):
        with engine.eval_mode():  # on every rank, because sharded weights need them all
            for row in rows:
                micro = Micro(np.array([row]), task.collate([task._question(dataset[row])]), 0, 0, filler=False)
                (predictions[row],) = engine.infer("eval", micro, (0, row), task._try)  # type: ignore[misc]
    return [task._sample(dataset[row], predictions[row]) for row in rows if engine.world.leads]


def predict(engine: Engine, journal: Journal) -> Iterator[tuple[int, Any]]:
    """Each test row with its prediction, in no particular order."""
    task = engine.job.task
    for rows, _, _, outputs in _results(engine, journal, "test", lambda *both: (0.0, task.predict(*both))):
        yield from zip(rows, outputs, strict=True)


def _results(
    engine: Engine, journal: Journal, split: Split, method: Method
) -> Iterator[tuple[list[int], float, int, list[Any]]]:
    """The rows, the loss, its terms and the predictions of every rank's micro-batches."""
    loader = engine.loaders[split]
    share_buffers(engine.strategy.model, engine.world)
    with engine.eval_mode():
        for share in journal.track(split, loader.shares(), loader.batches):
            # Once a batch, so that a stop does not have to wait for a long evaluation.
            stops, budgets, results = zip(
                *engine.world.gather(_infer(engine, split, loader, share, method)), strict=True
            )
            if any(stops):
                raise Stopped(f"Stopped before the {split} rows were done.")
            engine.allowance.lower(split, min(budgets))
            yield from itertools.chain.from_iterable(results)


def _infer(engine: Engine, split: Split, loader: Loader, share: Share, method: Method) -> tuple[bool, int, list[Any]]:
    """Whether this rank wants to stop, the budget that its share took, and the share's results."""
    results: list[Any] = []
    for index, micro in enumerate(share.micros):
        outcome = engine.infer(split, micro, (share.index, index), method)
        if isinstance(outcome, OutOfMemory):
            stop, budget, results = _infer(engine, split, loader, loader.finer(share, outcome.budget), method)
            return stop, min(budget, outcome.budget), results
        if not micro.filler:
            predictions = _per_row(outcome[1], micro, loader.examples.group)
            results.append((micro.rows.tolist(), float(outcome[0]), micro.terms, predictions))
    return engine.stop.requested(), engine.allowance.budget(split), results


def _per_row(outputs: Any, micro: Micro, group: int) -> list[Any]:
    if outputs is None:
        return []
    plain = outputs.tolist() if isinstance(outputs, np.ndarray) else map_tensors(Tensor.tolist, outputs)
    if len(plain) * group == len(micro.rows):
        return [output for output in plain for _ in range(group)]
    if len(plain) != len(micro.rows):
        raise Refusal(f"predict returned {len(plain)} predictions for {len(micro.rows)} rows. Return one per row.")
    return list(plain)
