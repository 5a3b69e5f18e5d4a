"""Choosing the fastest setting and the largest micro-batch that fit."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

from samestep.configs.schema import Split
from samestep.configs.units import show_bytes
from samestep.trainer.job import Job
from samestep.trainer.memory.estimate import Estimate, Estimator
from samestep.trainer.memory.setting import Setting, ladder

# Padded tokens in a micro-batch. Below the first a device starts to idle. Past the second a pass gets
# no faster, and only takes more memory.
_BUSY = {"cuda": 2048, "cpu": 512}
_AMPLE = {"cuda": 65_536, "cpu": 1536}
_BUSY_ROWS = 8  # for a task that gives no lengths
_DOUBT = 1.15  # a traced estimate may be this much too high


@dataclass(frozen=True)
class Plan:
    setting: Setting
    budget: int  # padded tokens in a train micro-batch
    eval_budget: int


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    estimate: Estimate
    limit: int | None  # None if the device is not here to ask

    @property
    def fits(self) -> bool:
        return self.limit is None or self.estimate.peak <= self.limit

    @property
    def hopeless(self) -> bool:
        """It is beyond doubt that this does not fit. Anything less is left to the trial on the device."""
        certain = self.estimate.state if self.estimate.rough else max(self.estimate.state, self.estimate.peak / _DOUBT)
        return self.limit is not None and certain > self.limit


class Planner:
    def __init__(self, job: Job) -> None:
        self.job, self.estimator = job, Estimator(job)
        model, training = self.estimator.anatomy, self.estimator.training
        self.settings = ladder(job.config, job.layout, training=training, scalars=model.scalars, blocks=model.block > 0)

    def forecast(self, limit: int | None) -> Forecast:
        """The best plan within `limit` or, if there is none, the leanest."""
        for offload in (False, True):
            cramped = []
            for setting in (setting for setting in self.settings if setting.offload == offload):
                found = self._fill(setting, limit)
                if found.fits and found.plan.budget >= self._busy():
                    return found
                cramped += [found] * found.fits
            if cramped:
                return max(cramped, key=lambda found: found.plan.budget)
        return self._at(min(self.settings, key=self.least), 1, 1, limit)

    def least(self, setting: Setting) -> int:
        """The peak with one group at a time."""
        return self.estimator.estimate(setting, 1, 1).peak

    def advice(self, limit: int) -> str:
        """What would make the job fit."""
        job, model, leanest = self.job, self.estimator.anatomy, min(self.settings, key=self.least)
        estimate, ways = self.estimator.estimate(leanest, 1, 1), []
        passes = max(estimate.activations, estimate.eval_activations)
        if 0 < (room := limit - (estimate.peak - passes)) < passes:
            longest = int(next(iter(job.examples.values())).lengths[:, 0].max())
            ways.append(
                f"examples of at most about {max(longest * room // passes, 1)} {job.task._unit} (data.max_length)"
            )
        if estimate.gradients > model.weights / job.layout.ranks / 10:
            saved = show_bytes(estimate.gradients + estimate.optimizer)
            ways.append(f"LoRA (model.lora.rank=16) or freezing (model.train_only), which save up to {saved}")
        else:
            ways.append("a smaller model")
        if estimate.state and (room := limit - (estimate.peak - estimate.state)) > 0:
            ranks = -(-estimate.state * leanest.shards(job.layout) // room)
            ways += [f"{ranks} or more GPUs, with memory.shard=full"] * (ranks > job.layout.ranks)
        fixed = [f"memory.{key}" for key, value in dataclasses.asdict(job.config.memory).items() if value != "auto"]
        if fixed:
            ways.append(f"leaving {', '.join(fixed)} at auto")
        ways.append("--cpu, which is slow but has all of the host's memory" if job.layout.device == "cuda" else "")
        return "\n  - ".join(["What would help:", *filter(None, ways)])

    def _fill(self, setting: Setting, limit: int | None) -> Forecast:
        """The largest micro-batches that fit with `setting`."""

        def largest(most: int, peak: Callable[[int], int]) -> int:
            while limit is not None and most > 1 and (top := peak(most)) > limit:
                # Memory grows about in line with the rows.
                most = 1 + (most - 1) * max(limit - peak(1), 0) // max(top - peak(1), 1)
            return most

        estimate, scored = self.estimator.estimate, self.estimator.scored
        groups, eval_groups = self._most("train"), self._most(scored)
        if not self._at(setting, groups, eval_groups, limit).fits:
            groups = largest(groups, lambda count: estimate(setting, count, 1).peak)
            eval_groups = largest(eval_groups, lambda count: estimate(setting, 1, count).peak)
        return self._at(setting, groups, eval_groups, limit)

    def _at(self, setting: Setting, groups: int, eval_groups: int, limit: int | None) -> Forecast:
        plan = Plan(setting, self._budget("train", groups), self._budget(self.estimator.scored, eval_groups))
        return Forecast(plan, self.estimator.estimate(setting, groups, eval_groups), limit)

    def _budget(self, split: Split | None, groups: int) -> int:
        return self.estimator.tokens(split, groups) if split in self.job.examples else 0

    def _most(self, split: Split | None) -> int:
        """How many of the longest groups a micro-batch has any use for."""
        if split not in self.job.examples:
            return 1
        shape = self.job.geometry[split]
        ample = _AMPLE[self.job.layout.device] // max(self.estimator.tokens(split, 1), 1)
        return max(min(shape.share[1] // shape.group, shape.rows // shape.group, self.job.most_groups(split), ample), 1)

    def _busy(self) -> int:
        if not self.estimator.training:
            return 0
        enough = _BUSY[self.job.layout.device] if self.job.examples["train"].lengths.max() > 1 else _BUSY_ROWS
        return min(enough, self._budget("train", self._most("train")))
