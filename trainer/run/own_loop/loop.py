"""The Loop: the user keeps the model, the optimizer, the schedule and the clipping."""

import contextlib
import dataclasses
import logging
import math
import weakref
from collections.abc import Generator, Hashable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from samestep.compat.attributes import replaced
from samestep.configs import Config, Refusal
from samestep.data.generators import Purpose, keeping_rng_state, reseed
from samestep.data.geometry import check_geometry
from samestep.data.sources.iterated import IteratedSource
from samestep.exiting import closed_at_exit
from samestep.trainer.checkpoint import resume, state
from samestep.trainer.checkpoint.changes import refuse_unless_accepted
from samestep.trainer.checkpoint.progress import under
from samestep.trainer.checkpoint.state import OptimizerState
from samestep.trainer.checks import agreement
from samestep.trainer.checks.schedule import check_eval_sums
from samestep.trainer.export.model import export_tensors
from samestep.trainer.logs.profile import profiled
from samestep.trainer.logs.terminal import collecting_warnings, printing
from samestep.trainer.run.own_loop import variables
from samestep.trainer.run.own_loop.adapt import DictState, ScriptTask, identity_of, prepared_model
from samestep.trainer.run.own_loop.guards import DROPPED, DatasetGuard, Guards
from samestep.trainer.run.own_loop.step import Forward, Step
from samestep.trainer.run.own_loop.sync_points import Doing, SyncPoints
from samestep.trainer.run.setup import at_work, heartbeat_of, prepare, start_loader
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import source_of
from samestep.trainer.run.trainer import Trainer
from samestep.trainer.run.watchdog import watching
from samestep.trainer.step import devices
from samestep.trainer.step.loss import Loss, Sums, named_sums
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.rendezvous import join

log = logging.getLogger(__name__)

_WORTH_SAVING = 3  # steps


class OwnLoop:
    def __init__(
        self,
        model: nn.Module,
        dataset: Any,
        config: Config,
        place: Mesh,
        stop: StopRequest,
        values: dict[str, str],
        collate: Any,
        size: Any,
        sampler: Any,
    ) -> None:
        config = resume.config_of_run(config)
        self._config, self._stop = config, stop
        self._kept: dict[str, Any] = {}
        self._warnings: list[str] = []
        self._changes: list[str] = []  # of what is kept. They count only if the script goes on to train
        self._is_open = self._has_begun = self._has_failed = self._is_ending = False
        self._step: Step | None = None
        self._checked: set[Hashable] = set()  # the loss functions so far

        self._resources = contextlib.ExitStack()  # the loaders' workers and the device mesh outlive the iteration
        weakref.finalize(self, self._resources.close)
        with keeping_rng_state(), printing(place.leads), collecting_warnings(self._warnings):
            mesh = self._mesh = join(place, config.device)
            agreement.check_config(config, mesh)
            task = self._task = ScriptTask(config, model, dataset, collate, size, sampler)
            before = list(prepared_model(model, task, mesh).parameters())
            sources, heartbeat = prepare(task, ["train"], mesh), heartbeat_of(config, mesh, stop)
            with at_work(config, mesh, stop):
                start = resume.find_start(task, sources, mesh)
                start.identity["variables"] = self._variables = mesh.broadcast(values)
                self._trainer = Trainer(task, sources, mesh, start, stop, heartbeat, self._resources)
        model.zero_grad()
        self._guards = Guards(model, before, self._kept, config, not start.checkpoint)
        self._sync_points = SyncPoints(mesh)
        is_iterated = isinstance(sources["train"], IteratedSource)  # by no worker
        self._dataset_guard = DatasetGuard(dataset, config.data.workers == 0 or is_iterated, sampler)
        self._resources.callback(_last_wait, self._sync_points)

    @property
    def rank(self) -> int:
        return self._mesh.rank

    @property
    def device(self) -> torch.device:
        return self._mesh.device

    def __len__(self) -> int:
        """The steps of the whole run, including those that a resume skips."""
        return self._trainer.steps

    def keep(self, **objects: Any) -> None:
        """Save these with each checkpoint, and restore them now if the run resumes.

        Each is a dict, or has `state_dict` and `load_state_dict`, as optimizers, schedulers and modules do.
        """
        if self._has_begun:
            raise Refusal("loop.keep restores what it is given, so call it before the loop's first step.")
        for name, thing in objects.items():
            if name == "model" or thing is self._trainer.model or name in self._trainer.state.keys() - self._kept:
                raise Refusal(
                    f"The Loop saves its model and its moving average itself. Leave {name}= out of loop.keep."
                )
            if not isinstance(thing, dict) and not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
                raise Refusal(
                    f"loop.keep cannot restore {name}, a {type(thing).__name__}: it needs state_dict and "
                    "load_state_dict. Put plain values into a dict, which is restored in place."
                )
            if isinstance(thing, torch.optim.Optimizer):
                self._guards.check_optimizer(thing)
            self._trainer.keep(name, DictState(thing) if isinstance(thing, dict) else thing)
            self._kept[name] = thing
        for name, held in self._trainer.state.items():
            if isinstance(held, OptimizerState):
                held.restore_groups()  # a scheduler that was made since has set the learning rates
                if name in objects and held.given != held.first:
                    self._changes.append(
                        f"The optimizer {name!r} has other values than when the run began: {held.given} now, "
                        f"{held.first} then. A resume takes the checkpoint's, unless they are set after loop.keep."
                    )

    def stop(self) -> None:
        """End the run after the present step, with a checkpoint and the export. One rank may call it alone."""
        self._is_ending = True

    def __iter__(self) -> Iterator[Step]:
        """The steps that are left."""
        if self._step or (self._has_begun and self._trainer.is_finished):
            raise Refusal("The Loop is iterated a second time. One `for step in loop` covers all epochs: pass epochs=.")
        if not self._has_begun:
            self._guards.check_first_weights()
            self._trainer.restore_freezing()
        self._meet(Doing.START)
        steps = self._steps()
        if self._config.log.profile:
            steps = profiled(steps, self._config.run.folder, self._mesh)
        return closed_at_exit(steps)

    def _steps(self) -> Generator[Step, None, None]:
        trainer, self._is_ending, self._has_failed = self._trainer, False, False
        with self._open(), trainer.heartbeat.beating(), self._stop.listening(), self._guards.watching_optimizers():
            self._stop.forget_signals()
            self._compare_kept()
            if trainer.is_finished:
                variables.check_finished(self._config, trainer.start.stored["variables"], self._variables)
            for share in trainer.shares():
                step = self._step = Step(share, self._backward, trainer.progress.cursor, self._guards.updates)
                self._return_to_script()
                try:
                    # What the body draws is the same on every rank, and after a resume.
                    with devices.seeded(self.device, reseed(self._config.seed, Purpose.BODY, step.number)):
                        yield step
                except GeneratorExit:
                    self._leave(step)
                    raise
                finally:
                    self._step = None
                if self._end(step):
                    break
            trainer.finish(partial(export_tensors, self._config.model.export_dtype))
            for warning in self._warnings:
                log.warning(warning)

    def _backward(self, step: Step, loss: Loss, outputs: Forward | None) -> Any:
        if step is not self._step:
            raise Refusal(f"step.backward was called for step {step.number} after that step had ended.")
        if not callable(loss) or not (outputs is None or callable(outputs)):
            raise Refusal(
                "step.backward takes a function loss(model, batch), not its result, so that it can repeat it."
            )
        trainer, task = self._trainer, self._task
        identity = trainer.losses, identity_of(loss), identity_of(outputs)
        with self._together(Doing.BACKWARD, trainer.has_other_freezing) as (has_other_freezing,):
            self._guards.check_model()
            self._halt_at(self._guards.lost_gradient(self._mesh, is_first=not trainer.losses))
            if has_other_freezing and trainer.follow_freezing():
                self._checked.clear()
            if identity not in self._checked:
                self._check(step, loss, outputs, identity)
            task.use(loss, outputs)
            step._share, result = trainer.backward(step._share, identity)
            step._result = step._result.followed_by(result, trainer.losses) if step._result else result
        self._guards.expects_gradients = result.finite
        if not result.finite:
            trainer.model.zero_grad()
        optimizers = (kept for kept in self._kept.values() if isinstance(kept, torch.optim.Optimizer))
        step._lr = next((float(optimizer.param_groups[0].get("lr", math.nan)) for optimizer in optimizers), math.nan)
        return result.means if task.returns_names else result.means["loss"]

    def _check(self, step: Step, loss: Loss, outputs: Forward | None, identity: Hashable) -> None:
        """Try a loss function at its first call. The first of all also begins the run."""
        trainer, plan = self._trainer, self._trainer.stepper.plan

        def inspected(model: nn.Module, batch: Any) -> Sums:
            self._guards.note_loss(named_sums(sums := loss(model, batch))["loss"])
            return sums

        self._task.use(inspected, outputs)
        trainer.stepper.begin_loss(trainer.losses, identity)
        if self._has_begun:
            trainer.check_further_loss(step.number)
        else:
            trainer.check()
            trainer.begin()
        if trainer.stepper.plan != plan:
            step._share = trainer.stepper.refilled(trainer.loaders["train"], step._share)
        self._has_begun = True
        self._checked.add(identity)

    def _end(self, step: Step) -> bool:
        """Log and save a step, and return whether it is the last."""
        trainer = self._trainer
        if step._result is None:
            raise Refusal(
                f"Step {step.number} ended without step.backward(loss). Call it once in every step, on every rank."
            )
        if step.ends_epoch or step.number == trainer.steps:
            self._dataset_guard.check_sampler()
        is_ending, is_stopping = self._meet(Doing.END_OF_STEP, self._is_ending, self._stop.requested())
        trainer.checks.warn_of_unreached()
        trainer.end_step(step._share, step._result, step._lr, step._logged)
        if step._result.finite and trainer.is_dead_after(dropped := self._guards.end_step(step._updates_before)):
            self._halt_at(Refusal(DROPPED.format(steps=dropped)))
        if is_stopping and not is_ending:
            trainer.stop()
        return is_ending

    def _halt_at(self, refusal: Refusal | None) -> None:
        """A new run's first steps are not saved, so that the mended script can start in the same folder."""
        if refusal:
            if self._trainer.progress.step < _WORTH_SAVING and not self._trainer.start.checkpoint:
                raise refusal
            self._trainer.halt(refusal)

    def _leave(self, step: Step) -> None:
        """End a step that the script has left by `break` or by an exception.

        The optimizer may not have stepped, so nothing is saved.
        """
        if self._guards.has_skipped_update(step._updates_before):  # the next iteration takes this step again
            self._trainer.progress.step, self._trainer.progress.cursor = step.number - 1, step._cursor_before
        if not self._has_failed:  # else the other ranks may be in the middle of another collective
            self._sync_points.answer(Doing.LEFT, step.number)
            last = self._trainer.store.step
            saved = f"The last checkpoint is of step {last}." if last else "Nothing is saved."
            log.info("The loop was left in step %d. %s loop.stop() saves and exports.", step.number, saved)

    def evaluate(self, dataset: Any, loss: Loss, outputs: Forward | None = None, *, name: str | None = None) -> Any:
        """The mean loss over every row once, in eval mode, the same on every rank. For named sums, a dict of means.

        With a `name`, it is logged as eval/NAME/loss, and that is how `eval.best` names it: NAME/loss.
        """
        trainer, task = self._trainer, self._task
        with self._together(Doing.EVALUATE):
            task.use(loss, outputs)
            task.datasets["eval"] = dataset
            if (source := source_of(task, "eval", self._mesh)) is None:
                raise Refusal("loop.evaluate takes a dataset, not None.")
            # Rows that the ranks do not divide leave some of them idle for a moment, which is no reason to refuse.
            check_geometry(self._config.batch, 1, {"eval": source.count or 0})
            agreement.check_data(task, {"eval": source}, self._mesh)
            name = trainer.records.name_of(source, name, in_loop=bool(step := self._step))
            plan = trainer.stepper.plan  # which knew no eval rows. They need less memory than training rows
            trainer.stepper.plan = dataclasses.replace(plan, eval_budget=plan.eval_budget or plan.budget)
            check_eval_sums(task, source, trainer.stepper)
            if step and step._result and not self._guards.awaits_update:
                trainer.update_average(step._result)
            loader = start_loader(task, source, self._mesh)
            try:
                metrics = trainer.evaluate(loader, name, StopRequest())
            finally:
                loader.stop()
            has_competed = trainer.records.add_one_set(under(name, metrics), name, in_loop=bool(step))
            if has_competed and step and not step._result and trainer.progress.best_step == trainer.progress.step:
                trainer.save()  # now, while the weights are still the last step's
        return {key: mean for key, mean in metrics.items() if key != "count"} if task.returns_names else metrics["loss"]

    def _meet(self, doing: Doing, *flags: bool) -> list[bool]:
        """Wait for all ranks where the script hands over. All ranks have to be at the same place."""
        self._dataset_guard.check()
        if self._is_open:
            return self._sync_points(doing, self._mesh.activity.step, *flags)
        with watching(self._mesh, self._config.run.folder, self._config.run.hang_timeout, self._stop.on_hang):
            try:
                return self._sync_points(doing, self._trainer.progress.step, *flags)
            except RuntimeError as error:
                raise Refusal(
                    f"Rank {self.rank} {doing.value}, but another rank has ended without that call. "
                    "Make it on every rank."
                ) from error

    def _return_to_script(self) -> None:
        self._dataset_guard.note()
        self._mesh.activity.mark("the loop's body")

    @contextlib.contextmanager
    def _together(self, doing: Doing, *flags: bool) -> Iterator[list[bool]]:
        """The context of a call from the script that all ranks have to make."""
        try:
            agreed = self._meet(doing, *flags)
            with keeping_rng_state(), self._open(), self._trainer.recovering():
                yield agreed
        except BaseException:
            self._has_failed = True
            raise
        finally:
            self._task.use(None)  # it may refer to this Loop, which could then never be freed
            self._return_to_script()

    @contextlib.contextmanager
    def _open(self) -> Iterator[None]:
        """The run's folder, its logs and the watchdog are held only while the script iterates or evaluates."""
        if self._is_open:
            yield
            return
        working, opened = at_work(self._config, self._mesh, self._stop), replaced(self, "_is_open", True)
        with printing(self._mesh.leads), collecting_warnings(self._warnings), working, self._trainer.open(), opened:
            yield

    def _compare_kept(self) -> None:
        if (checkpoint := self._trainer.start.checkpoint) and not self._has_begun:
            stored, changes = state.outlines(checkpoint).keys(), list(self._changes)
            for name in sorted(stored - self._trainer.state.keys()):
                changes.append(f"The checkpoint holds {name!r}, which loop.keep was not given.")
            for name in sorted(self._kept.keys() - stored):
                changes.append(f"The checkpoint does not hold {name!r}, so that cannot be restored.")
            if changes:
                refuse_unless_accepted(self._config, " ".join(changes))


def _last_wait(sync_points: SyncPoints) -> None:
    """A rank that has left the loop stays until the others know it, unless they have gone."""
    with contextlib.suppress(RuntimeError):
        sync_points.wait()
