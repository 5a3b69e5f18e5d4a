"""What surrounds the steps of a run: its progress, its evaluations, the best model, stopping, saving and its logs."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from samestep.configs import Failure, Refusal, Stopped
from samestep.configs.script import hints
from samestep.data.loader import Loader, Share
from samestep.data.sources.encoded import log_skipped
from samestep.data.sources.examples import Ints
from samestep.data.sources.source import Halt, Sources, ends_epoch
from samestep.trainer.checkpoint import state, weights
from samestep.trainer.checkpoint.progress import under
from samestep.trainer.checkpoint.resume import Start
from samestep.trainer.checkpoint.state import OptimizerState
from samestep.trainer.checkpoint.store import Store
from samestep.trainer.checks import hardware
from samestep.trainer.checks.best_metric import check_best
from samestep.trainer.checks.compiling import switch_on_if_exact
from samestep.trainer.checks.memory_trial import try_worst
from samestep.trainer.export.model import export_run
from samestep.trainer.logs import phases
from samestep.trainer.logs.data_report import preview, show_stream, truncated_rows
from samestep.trainer.logs.logger import RunLogger
from samestep.trainer.logs.phases import phase
from samestep.trainer.logs.records import MetricsFile
from samestep.trainer.logs.starts import record_start
from samestep.trainer.logs.status import Heartbeat
from samestep.trainer.logs.step_metrics import Report, StepMetrics
from samestep.trainer.memory.leaks import LeakWatch
from samestep.trainer.memory.usage import peak_bytes
from samestep.trainer.run.eval_records import EvalRecords
from samestep.trainer.run.evaluate import Evaluator
from samestep.trainer.run.optim import MovingAverage
from samestep.trainer.run.setup import set_up
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.step.bad_rows import bad_groups
from samestep.trainer.step.buffers import slots_of
from samestep.trainer.step.loss import Loss
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.module_state import persistent_buffers
from samestep.trainer.step.passes import Unforeseen
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.stepper import Result
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import objective_of, weight_count
from samestep.wording import IMPORTANT, listed

log = logging.getLogger(__name__)

_SAVE_INTERVAL = 600  # seconds, unless checkpoint.every is set
_PREVIEWED = 3  # rows
_GIVE_UP_AFTER = 5  # steps in a row that are not finite


class Trainer:
    """A new run, or the folder's run at its newest whole checkpoint. All ranks call the same methods together."""

    def __init__(
        self,
        task: Task,
        sources: Sources,
        mesh: Mesh,
        start: Start,
        stop: StopRequest,
        heartbeat: Heartbeat,
        stack: contextlib.ExitStack,
    ) -> None:
        config = self.config = task.config
        self.task, self.mesh, self.start, self.progress, self._stop = task, mesh, start, start.progress, stop
        self.steps: int = start.identity["steps"]
        self.heartbeat = heartbeat
        setup = set_up(task, sources, mesh, stack, start.checkpoint, start.stored.get("plan"), steps=self.steps)
        self._compiled = setup.compiled
        self._plans, self.stepper, self.loaders, self.checks = setup.plans, setup.stepper, setup.loaders, setup.checks
        self.stepper.loss_scale, self.model = self.progress.scale, self.stepper.model
        self._in_base = self._frozen = weights.frozen_names(self.model)  # the second follows the script
        self.state: dict[str, state.Stateful] = {}
        self.logger = RunLogger(config, mesh.leads, self.progress.run_id)
        self.store = Store(
            config.run.folder,
            mesh,
            self.progress.step,
            constants=lambda: weights.named(self.model, self._in_base),
            keep=config.checkpoint.keep,
            also_needs=lambda manifest: manifest["progress"]["best_step"],
        )
        self.records = EvalRecords(task, self.progress)
        self._evaluator = Evaluator(task, self.stepper, self.logger, stop)
        self._leaks = LeakWatch(mesh.device, self._plans.limit)
        self._metrics = StepMetrics(self.progress, self.stepper, sources["train"])
        self._saved_at, self._saved_eval = time.monotonic(), self.progress.eval_step
        self._dead_steps = self.losses = 0  # the second counts those of the step under way
        self._has_only_bad_rows = False  # that step
        self._average = None if config.optim.ema is None else MovingAverage(config.optim.ema, self.model)
        self._averaged_step = self.progress.step
        if self._average:
            self.keep(weights.EMA, self._average)

    @property
    def is_finished(self) -> bool:
        """All steps are taken, or the best metric has stopped improving."""
        return self.progress.step >= self.steps or self.records.is_out_of_patience

    def recovering(self) -> contextlib.AbstractContextManager[None]:
        return self._plans.recovering(self.stepper)

    @contextlib.contextmanager
    def open(self) -> Iterator[None]:
        """The logs are open within it, and at its end a save that is under way is waited for."""
        with self.logger, self.store:
            yield

    def keep(self, name: str, holder: state.Stateful) -> None:
        """Save `holder` with every checkpoint, and restore it now if the run resumes."""
        like: dict[str, Tensor] = {f"{weights.AVERAGE}{path}": p for path, p in self.model.named_parameters()}
        if isinstance(holder, torch.optim.Optimizer):
            holder = OptimizerState(holder, self.model)
            parameters = dict(self.model.named_parameters()) | holder.parameters()
            like = {f"{name}/{path}": parameter for path, parameter in parameters.items()}
        if isinstance(holder, nn.Module):  # a loss may run it, as it does a teacher
            slots = slots_of(holder, persistent_buffers(holder))
            self.stepper.slots += [slot for slot in slots if slot not in self.stepper.slots]
        self.state[name] = holder
        state.restore(holder, name, self.start.checkpoint, like)

    @phase("checking the model")
    def check(self) -> None:
        """Try on the model in hand what the run will rely on. That has more room before the optimizer has its state."""
        trained = sum(parameter.numel() for parameter in self.stepper.strategy.trained.values())
        total = weight_count(self.model)
        log.info(f"Training {trained:,} of {total:,} parameters ({trained / total:.1%})")
        if not self.is_finished or (self._eval_loaders and self.progress.eval_step < self.progress.step):
            self.stepper.plan = self.checks.first(self.loaders["train"].source, learnt=self._learnt())
            hardware.check_cards(self.task, self.stepper, self.loaders["train"].source)

    def begin(self) -> None:
        """Try the worst micro-batches, and record the start."""
        if not self.is_finished:
            if self._compiled.is_optional and self._compiled.has_blocks:
                with phase("compiling"):
                    switch_on_if_exact(self._compiled, self.task, self.stepper, self.loaders["train"].source)
            with phase("trying the longest rows"):
                plans = self._plans
                try_worst(self.task, self.stepper, self.loaders, plans.layout(), plans.limit, plans.is_roomy)
            if self.config.eval.metrics:
                self._try_metrics()
            seconds = phases.report()
            if self.mesh.leads:
                rows = preview(self.task, self.loaders["train"].source, _PREVIEWED)
                facts = self._plans.describe(self.stepper.plan) | {"preview": rows, "seconds": seconds}
                record_start(self.config, self.progress.step, facts)
        self.heartbeat.begin()
        self._show_status()
        if self.mesh.leads:
            evaluates_again = self.config.eval.at_start and not self.progress.step
            MetricsFile(self.config.run.folder / "metrics.jsonl").rewind(-1 if evaluates_again else self.progress.step)

    def _show_status(self, **values: Any) -> None:
        progress, best = self.progress, self.records.best
        self.heartbeat.update(step=progress.step, steps=self.steps, metrics=progress.metrics, best=best, **values)

    def _try_metrics(self) -> None:
        """A user's metric that is going to fail does so now, on a few rows, and so does a misspelt eval.best."""
        names: list[str] = []
        for source in (loader.source for loader in self._eval_loaders):
            names += under(source.set_name, self._evaluator.trial(source))
        check_best(self.task, names)

    def restore_freezing(self) -> None:
        """Freeze and unfreeze what a script had by the step that it resumes at."""
        if (toggled := self.start.stored.get("toggled")) is not None:
            frozen = self._in_base ^ set(toggled)
            for name, parameter in self.model.named_parameters():
                parameter.requires_grad_(name not in frozen)

    @property
    def has_other_freezing(self) -> bool:
        return weights.frozen_names(self.model) != self._frozen

    def follow_freezing(self) -> bool:
        """Take account of what the script has frozen or unfrozen. True if a parameter trains for the first time."""
        count = len(self.stepper.strategy.trained)
        self._frozen = weights.frozen_names(self.model)
        if any(other != self._frozen for other in self.mesh.gather(self._frozen)):
            raise Refusal("The ranks have frozen different parameters. Make each such change on every rank.")
        self.stepper.strategy.follow_freezing()
        if self._average:
            self._average.cover_trained()
        return len(self.stepper.strategy.trained) > count

    def _learnt(self) -> dict[str, Any] | None:
        """What the checks found out in mid-run. It is dropped with the code that it was true of."""
        stored = self.start.stored
        return stored.get("learnt") if stored.get("source") == self.start.identity["source"] else None

    def shares(self) -> Iterator[Share]:
        """This rank's share of each step that is left."""
        if self.is_finished:
            return
        self._metrics.begin_step()
        left = range(self.progress.step, self.steps)
        if self.progress.step:  # a stream may have to read its way back to the cursor
            self.mesh.activity.mark("the loading of rows", patient=True)
        try:
            for share in self.stepper.shares(self.loaders["train"], self.progress.cursor, left):
                self._metrics.loaded()
                self.losses = 0
                self.mesh.activity.step = share.index + 1
                yield share
                if self.is_finished:
                    return
                self.mesh.activity.mark("the loading of rows")
                self._metrics.begin_step()
        except Halt as halt:
            self.halt(halt)

    def halt(self, refusal: Refusal) -> NoReturn:
        """All ranks refuse to take the same step, so those before it can be saved, unless it is half taken."""
        if not self.progress.step or self.losses:
            raise refusal
        self.save_and_wait()
        raise Refusal(f"{refusal}\nStep {self.progress.step} is saved, and the run can resume from it.") from None

    def check_further_loss(self, step: int) -> None:
        """Try another of a script's loss functions. The plan keeps the precautions of all."""
        if plan := self._checked(partial(self.checks.another, self.loaders["train"].source, step)):
            self.stepper.plan = plan

    def backward(self, share: Share, identity: Hashable = None) -> tuple[Share, Result]:
        """Find the gradient of the task's loss, without the step's bad rows. A script may do so for several losses.

        The result's flags say whether to stop and to save.
        """
        loader, loss = self.loaders["train"], objective_of(self.task)
        if too_long := self._plans.outgrown(self.stepper.plan, share.examples):
            self.save_and_wait()
            raise too_long
        self.stepper.begin_loss(self.losses, identity)
        share, result = self._gradient(share, loss)
        bad = () if math.isfinite(result.sums["loss"]) else bad_groups(self.stepper, loader, share, loss)
        self._has_only_bad_rows = len(bad) == len(share.examples.terms)
        if len(bad):
            self._pass_over(share.examples.take(list(bad)).rows)
            if len(good := np.setdiff1d(np.arange(len(share.examples.terms)), bad)):
                share = self.stepper.refilled(loader, dataclasses.replace(share, examples=share.examples.take(good)))
                share, result = self._gradient(share, loss)
        self.progress.step, self.progress.cursor, self.losses = share.index + 1, share.cursor, self.losses + 1
        return share, result

    def _gradient(self, share: Share, loss: Loss) -> tuple[Share, Result]:
        """The step is taken again whenever it has done something that the checks had not seen."""
        stepper, loader, step = self.stepper, self.loaders["train"], share.index + 1
        if plan := self._checked(partial(self.checks.spot, loader.source, step)):
            stepper.plan = plan
            share = stepper.refilled(loader, share)
        while True:
            with contextlib.suppress(Unforeseen):
                return share, stepper.backward(loader, share, loss, self._flags)
            if not (plan := self._checked(partial(self.checks.again, loader.source, share.examples, step))):
                return self._in_fixed_passes(share, loss)
            stepper.plan = plan
            share = stepper.refilled(loader, share)

    def _checked(self, check: Callable[[], Plan | None]) -> Plan | None:
        try:
            return check()
        except Refusal as refusal:
            self.halt(refusal)

    def _in_fixed_passes(self, share: Share, loss: Loss) -> tuple[Share, Result]:
        """Take one step whose draws no survey explains. They are exact if every machine has the same passes."""
        stepper, loader, usual = self.stepper, self.loaders["train"], self.stepper.plan.traits
        log.info(
            "Step %d does something that depends on the cut, so it takes fixed passes: exact, but slower.",
            share.index + 1,
        )
        stepper.plan = dataclasses.replace(stepper.plan, traits=usual.in_fixed_passes(loader.source.group))
        try:
            share = stepper.refilled(loader, share)
            return share, stepper.backward(loader, share, loss, self._flags)
        finally:
            stepper.plan = dataclasses.replace(stepper.plan, traits=usual)

    def _pass_over(self, rows: Ints) -> None:
        source, progress = self.loaders["train"].source, self.progress
        cause = "holds a NaN or an infinity"
        cause += ", or overflows fp16 (try precision=bf16)" if self.stepper.plan.precision == "fp16" else ""
        fault = f"The loss of {source.names(rows)} is not finite, even alone. Probably such a row {cause}."
        if not self.config.data.skip_bad:
            way = hints(self.config).setting.format(key="data.skip_bad")
            self.halt(Refusal(f"The training data has a bad row. {fault}\nTo go on without such rows, {way}."))
        log_skipped(lambda: fault, progress.bad_rows, len(rows))
        progress.bad_rows += len(rows)

    def _flags(self) -> dict[str, float]:
        is_time = not self.config.checkpoint.every and time.monotonic() - self._saved_at > _SAVE_INTERVAL
        return {
            "stop": self._stop.requested(),
            "save": is_time or self.store.has_failed,
            "leak": bool(self._leaks.warning),
            "peak_bytes": peak_bytes(self.mesh.device),
        }

    def _count_dead_step(self, share: Share, result: Result) -> None:
        self._dead_steps = self._dead_steps + 1 if result.grad_norm == 0 else 0
        if self.is_dead_after(self._dead_steps):
            self.halt(
                Refusal(
                    f"The gradient was exactly 0 in {self._dead_steps} steps in a row, up to step {share.index + 1}, "
                    "so nothing is learnt. See that the loss depends on the trained parameters, and that the rows "
                    "have targets. If the loss may rest at 0, as one with a margin does, set run.dead_steps=null."
                )
            )

    def is_dead_after(self, steps: int) -> bool:
        """Whether so many steps in a row that learn nothing end the run. In a short run, all of its steps do."""
        return bool((most := self.config.run.dead_steps) and steps == min(most, max(self.steps, 2)))

    def _count_skip(self, share: Share, result: Result) -> None:
        progress = self.progress
        progress.skipped += not result.finite
        progress.skipped_in_a_row = 0 if result.finite else progress.skipped_in_a_row + (not self._has_only_bad_rows)
        if progress.skipped_in_a_row < min(_GIVE_UP_AFTER, self.steps):
            return
        cause = f"Either {hints(self.config).rate} is too high, or these rows give a gradient that is NaN or infinite."
        if self.stepper.plan.precision == "fp16":
            cause = "Activations probably overflow fp16: set precision=bf16, or fp32."
        raise Failure(
            f"The loss or its gradient was not finite {progress.skipped_in_a_row} steps in a row, up to step "
            f"{progress.step}, whose rows are {self.loaders['train'].source.names(share.examples.rows)}.\n"
            f"{cause} Those steps were skipped, and no broken weights were saved."
        )

    def update_average(self, result: Result) -> None:
        """Once a step. A script may evaluate after its update, before the step has ended."""
        if self._average and result.finite and self._averaged_step < self.progress.step:
            self._average.update()
            self._averaged_step = self.progress.step

    def end_step(self, share: Share, result: Result, lr: float, extra: dict[str, float] | None = None) -> Report:
        """Once the optimizer has taken the step: log it, and evaluate and save if that is due.

        `extra` is recorded whatever log.every says.
        """
        self.losses = 0
        self._count_skip(share, result)
        self.update_average(result)
        for holder in self.state.values():
            if isinstance(holder, OptimizerState):
                holder.end_step()
        report = self._metrics.add(share, result, lr)
        self.logger.step(report, self.steps, self._metrics.speed())
        if report.step % self.config.log.every == 0 or report.step == self.steps:
            self.logger.summary(record := self._metrics.close(report) | (extra or {}), self.steps)
            self._show_status(loss=record["train/loss"])
        elif extra:
            self.logger.write(self._metrics.position(report) | extra)
        if result.flags["leak"]:
            self._leaks.report(self.mesh)
        self._leaks.note(report.step, [micro.batch for micro in share.passes])
        self._count_dead_step(share, result)
        if not result.flags["stop"]:
            report = dataclasses.replace(report, scores=self.evaluate_if_due())
        self._show_status(seconds_left=self.logger.seconds_left)
        self._share_out_by_speed(share)
        step, every = report.step, self.config.checkpoint.every or math.inf
        if result.flags["stop"] or result.flags["save"] or self.progress.best_step == step or not step % every:
            self.save()
        return report

    def _share_out_by_speed(self, share: Share) -> None:
        """A rank that is steadily slower gets fewer rows from here on."""
        plan = self.stepper.plan
        speeds = self.stepper.pace.speeds(share, plan.limits(self.loaders["train"].source, self.mesh))
        if speeds is not None and self.config.batch.by_speed:
            self.stepper.plan = dataclasses.replace(plan, speeds=speeds)
            slow = [f"{self.mesh.name_of(rank)} has {own:.0%}" for rank, own in enumerate(speeds) if own < 1]
            told = f"{listed(slow)} of the others' speed, and gets fewer rows" if slow else "The ranks are even again"
            log.info("%s. The step stays the same.", told[0].upper() + told[1:])

    @property
    def _eval_loaders(self) -> list[Loader]:
        return [loader for loader in self.loaders.values() if loader.source.split == "eval"]

    def evaluate_if_due(self) -> dict[str, float] | None:
        """The metrics of all eval sets that the run was set up with."""
        asked, progress, step = self.config.eval, self.progress, self.progress.step
        source = self.loaders["train"].source
        is_time = step % asked.every == 0 if asked.every else ends_epoch(source, step, progress.cursor)
        is_due = progress.eval_step < step and (is_time or step == self.steps) if step else asked.at_start
        if not (is_due and self._eval_loaders):
            return None
        metrics: dict[str, float] = {}
        try:
            for loader in self._eval_loaders:
                metrics |= under(loader.source.set_name, self.evaluate(loader, loader.source.set_name, self._stop))
        except Stopped:
            self.stop()
        self._check_best(list(metrics))
        if step:  # the untrained model has no checkpoint, and so cannot be the best
            self.records.add(metrics)
        return metrics

    def evaluate(self, loader: Loader, name: str | None, stop: StopRequest) -> dict[str, float]:
        """The metrics of one set, which are logged too. The moving average stands for the weights, if there is one."""
        self._evaluator.stop = stop
        with self._average.in_model() if self._average else contextlib.nullcontext():
            return self._evaluator.metrics(loader, self.progress.step, name)

    def _check_best(self, names: list[str]) -> None:
        """Refuse an eval.best that is none of these metrics, once the step is saved."""
        if self.config.eval.best not in (None, *names):
            self.save_and_wait()
            check_best(self.task, names)

    def save(self) -> None:
        """Start saving the present step, unless that has been done."""
        progress = self.progress
        if (progress.step, progress.eval_step) == (self.store.step, self._saved_eval):
            return
        content = self.start.identity | {"plan": self._plans.record(self.stepper.plan)}
        content["learnt"] = self.checks.learnt
        content["toggled"] = sorted(weights.frozen_names(self.model) ^ self._in_base)
        content["progress"] = dataclasses.asdict(progress)
        if progress.step == self.store.step:  # an evaluation came later
            self.store.amend(content)
        else:
            hardware.check_weights(self.stepper, progress.step, hints(self.config).rate)
            states = {name: holder.state_dict() for name, holder in self.state.items()}
            self.store.save(progress.step, weights.changing(self.model, self._in_base), states, content)
        self._plans.past_checks(self.stepper.plan)
        self._saved_at, self._saved_eval = time.monotonic(), progress.eval_step

    def save_and_wait(self) -> None:
        self.save()
        self.store.wait()

    def finish(self, export: Callable[[Path, Path], None]) -> None:
        """Save the last step, `export(checkpoint, folder)` the best or the last, and sum up."""
        self.save_and_wait()
        if (best := self.config.eval.best) and self.progress.best_step is None:
            if self.records.other_metrics:
                self._check_best(sorted(self.records.other_metrics))
            IMPORTANT.warning(f"No evaluation after a step has given a finite {best}, so the last step is exported.")
        exported = export_run(self.config, self.mesh, self.progress, export)
        sources, cursor = {split: loader.source for split, loader in self.loaders.items()}, self.progress.cursor
        show_stream(sources["train"], cursor)
        figures, truncated = self._metrics.data_figures(), truncated_rows(sources, cursor)
        self.logger.finished(self.progress, self.steps, exported, figures, truncated)
        self._show_status(state="finished")

    def stop(self) -> NoReturn:
        self.save_and_wait()
        stopped = Stopped(f"Stopped and saved at step {self.progress.step}. The same command resumes.")
        stopped.by_signal = not any(self.mesh.gather(self._stop.by_file()))
        raise stopped
