"""The one place that a run reports to. It only consumes, and on ranks other than 0 it shows and stores nothing."""

import contextlib
import logging
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self

from samestep.configs import Config
from samestep.trainer.checkpoint.progress import Progress
from samestep.trainer.logs.records import MetricsFile
from samestep.trainer.logs.step_metrics import Report
from samestep.trainer.logs.terminal import Bar
from samestep.trainer.logs.trackers import trackers_of
from samestep.trainer.logs.trackers.tracker import Feed
from samestep.trainer.step.mesh import T
from samestep.wording import counted, show_bytes, show_seconds

log = logging.getLogger(__name__)


class RunLogger(contextlib.ExitStack):
    """Open it with `with`. Records go to the trackers too if there is a `run_id`."""

    def __init__(self, config: Config, leads: bool, run_id: str | None = None) -> None:
        super().__init__()
        self.config, self._leads, self._run_id = config, leads, run_id
        self._bar = Bar(False)  # until it is opened
        self._began, self._steps, self._pace = time.monotonic(), 0, ""
        self.seconds_left = 0.0

    def __enter__(self) -> Self:
        config, folder = self.config, self.config.run.folder
        self._bar = self.enter_context(Bar(self._leads))
        self._sinks: list[MetricsFile | Feed] = [MetricsFile(folder / "metrics.jsonl")] if self._leads else []
        if self._leads and self._run_id:
            self._sinks += [self.enter_context(Feed(tracker)) for tracker in trackers_of(config, self._run_id)]
        return self

    def step(self, report: Report, steps: int, speed: str) -> None:
        if not self._steps:
            self._began = time.monotonic() - report.seconds
        self._steps += 1
        left = self.seconds_left = (time.monotonic() - self._began) / self._steps * (steps - report.step)
        self._pace = f"{speed}  {show_bytes(report.peak_bytes)}  {show_seconds(left)} left"
        self._bar.update("train", report.step, steps, f"loss {report.loss:.4f}  {self._pace}")
        if report.skipped:
            log.info("step %d was skipped: its loss or gradient is not finite", report.step)

    def summary(self, record: dict[str, Any], steps: int) -> None:
        """The record of the steps since the last one."""
        self.write(record)
        parts = [f"step {record['step']}/{steps}", f"loss {record['train/loss']:.4f}"]
        if "train/lr" in record:
            parts.append(f"lr {record['train/lr']:.2e}")
        waits = [f"{share:.0%} {on} wait" for on in ("data", "rank") if (share := record[f"train/{on}_wait"]) > 0.01]
        saved = [f"{share:.0%} of tokens saved"] if (share := record.get("train/tokens_saved", 0)) > 0.01 else []
        log.log(logging.DEBUG if self._bar.visible else logging.INFO, "  ".join([*parts, self._pace, *saved, *waits]))
        for name in (found[1] for key in record if (found := re.fullmatch("data/(.+)/epochs", key))):
            loss = f"  loss {record[key]:.4f}" if (key := f"data/{name}/loss") in record else ""
            seen = f"{record[f'data/{name}/rows']:,} rows  {record[f'data/{name}/epochs']:.2f} epochs"
            log.log(logging.DEBUG if self._bar.visible else logging.INFO, "  %s: %s%s", name, seen, loss)

    def metrics(self, step: int, metrics: dict[str, float], name: str | None) -> None:
        """Rows that are not the run's own have a `name`."""
        section = f"eval/{name}" if name else "eval"
        self.write({"step": step} | {f"{section}/{key}": value for key, value in metrics.items()})
        log.info("%s at step %d  %s", section, step, _listed(metrics))

    def samples(self, step: int, samples: list[dict[str, Any]], origins: list[Path]) -> None:
        """`origins` are the files that they come from."""
        for sink in self._sinks:
            sink.show(step, samples, origins)

    def track(self, name: str, items: Iterable[T], total: int) -> Iterator[T]:
        try:
            for done, item in enumerate(items):
                self._bar.update(name, done, total)
                yield item
        finally:
            self._bar.remove(name)

    def finished(
        self, progress: Progress, steps: int, exported_step: int, of_data: dict[str, float], truncated: dict[str, int]
    ) -> None:
        folder, best = self.config.run.folder, self.config.eval.best
        self._bar.remove("train")
        early = f", early: {best} had stopped improving" if best and progress.step < steps else ""
        lines = [f"Done at step {progress.step} after {show_seconds(time.monotonic() - self._began)}{early}."]
        if progress.skipped:
            lines.append(f"  skipped      {counted(progress.skipped, 'step')} whose loss or gradient was not finite")
        if bad := sum(count for name, count in of_data.items() if name.rpartition("/")[2] == "bad_rows"):
            lines.append(f"  skipped      {counted(int(bad), 'bad row')} of data.train")
        for split, count in truncated.items():
            lines.append(f"  truncated    {counted(count, 'row')} of data.{split}")
        if progress.metrics:
            lines.append(f"  last eval    {_listed(progress.metrics)}")
        why = f", best {best} {progress.best_value:.4f}" if exported_step == progress.best_step else ""
        lines.append(f"  model        {folder / 'model'} (step {exported_step}{why})")
        lines.append(f"  metrics      {folder / 'metrics.jsonl'}")
        lines.append(f"  checkpoints  {folder / 'checkpoints'}")
        log.info("\n".join(lines))

    def write(self, record: dict[str, Any]) -> None:
        for sink in self._sinks:
            sink.write(record | {"time": round(time.time(), 3)})


def _listed(metrics: dict[str, float]) -> str:
    counts = {name: count for name, count in metrics.items() if name.rpartition("/")[2] == "count"}
    shown = [f"{name} {value:.4f}" for name, value in metrics.items() if name not in counts]
    return f"{'  '.join(shown)}  ({sum(counts.values())} rows)"
