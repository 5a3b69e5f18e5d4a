"""The one place that the loop reports to. On ranks other than 0 it shows and stores nothing."""

import logging
import math
import time
from collections.abc import Iterable, Iterator
from typing import Any, Protocol, TypeVar

from samestep.configs.units import show_bytes, show_seconds
from samestep.trainer.job import Job
from samestep.trainer.logs.terminal import Bar
from samestep.trainer.logs.timing import Waits
from samestep.trainer.progress import Progress, Report

T = TypeVar("T")
log = logging.getLogger(__name__)


class Sink(Protocol):
    def write(self, record: dict[str, Any]) -> None: ...
    def show(self, step: int, samples: list[dict[str, Any]]) -> None: ...


class Journal:
    def __init__(self, job: Job, progress: Progress, sinks: list[Sink], waits: Waits, bar: Bar) -> None:
        self.job, self.progress, self.sinks, self.waits, self.bar = job, progress, sinks, waits, bar
        self._began, self._first_step = time.monotonic(), progress.step
        self._steps, self._tokens, self._seconds = 0, 0, 0.0  # since the last record

    def step(self, report: Report) -> None:
        progress, steps = self.progress, self.job.steps
        self._steps += 1
        self._tokens += report.tokens
        self._seconds += report.seconds
        speed = self._tokens / self._seconds
        left = (time.monotonic() - self._began) / (report.step - self._first_step) * (steps - report.step)
        pace = f"{speed:,.0f} {self.job.task._unit}/s  {show_bytes(report.peak_bytes)}  {show_seconds(left)} left"
        self.bar.update("train", report.step, steps, f"loss {report.loss:.4f}  {pace}")
        if report.skipped:
            log.info("step %d was skipped: its loss or gradient is not finite", report.step)
        if report.step % self.job.config.log.every and report.step != steps:
            return

        loss = progress.loss_sum / progress.loss_terms if progress.loss_terms else math.nan
        data_wait, rank_wait = self.waits.take(self._seconds)
        self._write(
            {
                "step": report.step,
                "train/epoch": report.step / self.job.geometry["train"].batches,
                "train/loss": loss,
                "train/lr": report.lr,
                "train/grad_norm": report.grad_norm,
                "train/skipped": progress.skipped,
                "train/tokens_per_s": speed,
                "train/seconds_per_step": self._seconds / self._steps,
                "train/data_wait": data_wait,
                "train/rank_wait": rank_wait,
                "memory/peak_bytes": report.peak_bytes,
            }
            | ({"train/loss_scale": progress.scale.value} if self.job.precision == "fp16" else {})
        )
        level = logging.DEBUG if self.bar.visible else logging.INFO
        waits = "".join(f"  {w:.0%} {on}" for on, w in (("data wait", data_wait), ("rank wait", rank_wait)) if w > 0.01)
        log.log(level, "step %d/%d  loss %.4f  lr %.2e  %s%s", report.step, steps, loss, report.lr, pace, waits)
        progress.loss_sum, progress.loss_terms = 0.0, 0
        self._steps, self._tokens, self._seconds = 0, 0, 0.0

    def scores(self, step: int, scores: dict[str, float], samples: list[dict[str, Any]]) -> None:
        self._write({"step": step} | {f"eval/{name}": value for name, value in scores.items()})
        for sink in self.sinks if samples else ():
            sink.show(step, samples)
        log.info("eval at step %d  %s", step, _listed(scores))

    def track(self, name: str, items: Iterable[T], total: int) -> Iterator[T]:
        try:
            for done, item in enumerate(items):
                self.bar.update(name, done, total)
                yield item
        finally:
            self.bar.remove(name)

    def finished(self, exported_step: int) -> None:
        progress, folder, config = self.progress, self.job.folder, self.job.config
        self.bar.remove("train")
        early = f", early: {config.eval.best} had stopped improving" * (progress.step < self.job.steps)
        took = show_seconds(time.monotonic() - self._began)
        lines = [f"Done at step {progress.step} after {took}{early}."]
        if progress.skipped:
            lines.append(f"  skipped      {progress.skipped} steps that were not finite")
        if progress.scores:
            lines.append(f"  last eval    {_listed(progress.scores)}")
        why = f", best {config.eval.best} {progress.best_score:.4f}" if exported_step == progress.best_step else ""
        lines.append(f"  model        {folder / 'model'} (step {exported_step}{why})")
        lines.append(f"  metrics      {folder / 'metrics.jsonl'}")
        lines.append(f"  checkpoints  {folder / 'checkpoints'}")
        log.info("\n".join(lines))
        for warning in self.job.task._warnings:
            log.warning(warning)

    def _write(self, record: dict[str, Any]) -> None:
        for sink in self.sinks:
            sink.write(record)


def _listed(scores: dict[str, float]) -> str:
    shown = [f"{name} {value:.4f}" for name, value in scores.items() if name != "count"]
    return f"{'  '.join(shown)}  ({scores['count']} rows)"
