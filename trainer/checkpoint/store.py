"""Saving. Training waits only for a copy to host memory; a thread writes it."""

import contextlib
import dataclasses
import json
import logging
import shutil
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from samestep.configs.errors import Failure
from samestep.trainer import disk
from samestep.trainer.checkpoint import manifest, shards, state
from samestep.trainer.job import Job
from samestep.trainer.model import share_buffers
from samestep.trainer.optim import Optimizer, local
from samestep.trainer.progress import Progress
from samestep.trainer.world import World

log = logging.getLogger(__name__)

_INTERVAL = 600  # seconds, unless checkpoint.every is set


class Store(contextlib.AbstractContextManager["Store"]):
    """All ranks call the same methods at the same step."""

    def __init__(
        self,
        job: Job,
        world: World,
        model: nn.Module,
        optimizer: Optimizer,
        progress: Progress,
        facts: Callable[[], dict[str, Any]],
    ) -> None:
        self.job, self.world, self.model, self.optimizer, self.progress = (
            job,
            world,
            model,
            optimizer,
            progress,
        )
        self._facts = facts  # for the manifest
        self._saved = progress.step, progress.scored_step
        self._base_sums = _checksums(state.frozen(model)) if progress.step else {}
        resumed = manifest.step_folder(job.folder, progress.step)
        self._changed = state.frozen_that_changed(resumed) if progress.step else set()
        self._saved_at = time.monotonic()
        self._thread = ThreadPoolExecutor(1)
        self._pending: Future[None] | None = None

    def wanted(self) -> bool:
        """Whether this rank asks for a save: by the clock, or so that a failed one is reported."""
        failed = self._pending is not None and self._pending.done() and self._pending.exception() is not None
        return failed or (not self.job.config.checkpoint.every and time.monotonic() - self._saved_at > _INTERVAL)

    def save(self) -> None:
        """Start saving the present step, unless that has been done."""
        step, (saved_step, saved_score) = self.progress.step, self._saved
        if (step, self.progress.scored_step) == (saved_step, saved_score):
            return
        self.wait()
        folder = manifest.step_folder(self.job.folder, step)
        content = self._facts() | {"progress": dataclasses.asdict(self.progress)}
        if step == saved_step:  # an evaluation came later, and only the manifest is out of date
            self._by_leader(lambda: manifest.write(folder, manifest.read(folder) | content), folder)
        else:
            share_buffers(self.model, self.world)
            weights = state.changing(self.model)
            self._refuse_broken(weights)
            frozen = state.frozen(self.model)
            if not saved_step:
                self._base_sums = _checksums(frozen)
                self._write(manifest.base_folder(self.job.folder), self._copy(frozen), {})
            else:  # a frozen parameter may change all the same, as an EMA copy does
                own = {name for name, value in _checksums(frozen).items() if value != self._base_sums[name]}
                self._changed = self._changed.union(*self.world.gather(own))
            weights |= {name: frozen[name] for name in sorted(self._changed)}
            copy = self._copy(weights | state.of_optimizer(self.optimizer))
            self._pending = self._thread.submit(self._write_step, folder, copy, content)
        self._saved, self._saved_at = (step, self.progress.scored_step), time.monotonic()

    def wait(self) -> None:
        self.world.status.mark("a save or the export", patient=True)
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        # After a crash, a save that is under way is worth a wait, but another rank may never finish it.
        if self._pending and error is not KeyboardInterrupt:
            with contextlib.suppress(Exception):
                self._pending.result(timeout=None if self.world.size == 1 else 60)
        self._thread.shutdown(wait=False)

    def _refuse_broken(self, weights: dict[str, Tensor]) -> None:
        names = [f"model/{name}" for name in self.optimizer.trained]
        finite = torch.stack([local(weights[name]).sum() for name in names]).isfinite().tolist()
        broken = [name for name, is_finite in zip(names, finite, strict=True) if not is_finite]
        for name in (name for names in self.world.gather(broken[:1]) for name in names):
            raise Failure(
                f"{name} is not finite after step {self.progress.step}, so nothing was saved. "
                f"optim.lr ({self.job.config.optim.lr:g}) is probably too high."
            )

    def _copy(self, tensors: dict[str, Tensor]) -> tuple[str, dict[str, Tensor], shards.Index]:
        return shards.snapshot(tensors, self.world.rank, self.world.host)

    def _write_step(self, folder: Path, copy: Any, content: dict[str, Any]) -> None:
        self._write(folder, copy, content)
        log.debug("saved %s", folder)
        if self.world.leads:
            with disk.writing(folder.parent):
                _prune(self.job.folder, self.job.config.checkpoint.keep)

    def _write(self, folder: Path, copy: Any, content: dict[str, Any]) -> None:
        """Every rank writes its file into a hidden folder. One rename by rank 0 makes it a checkpoint."""
        (name, tensors, index), draft = copy, disk.partial(folder)

        def write_own() -> tuple[dict[str, Any], shards.Index]:
            draft.mkdir(parents=True, exist_ok=True)
            if not tensors:
                return {}, index
            save_file(tensors, draft / name)
            tensors.clear()
            disk.flush(draft / name)
            return {name: manifest.describe_file(draft / name)}, index

        def commit() -> None:
            (draft / shards.INDEX).write_text(json.dumps(shards.merge([index for _, index in receipts])))
            if not content:
                self.job.task._keep(draft)
            files = {name: facts for own, _ in receipts for name, facts in own.items()}
            for path in draft.rglob("*"):
                if path.is_file() and (name := path.relative_to(draft).as_posix()) not in files:
                    disk.flush(path)
                    files[name] = manifest.describe_file(path)
            manifest.write(draft, content | {"files": files})
            disk.flush(draft)
            if folder.exists():  # only the base of a run that never saved a step
                shutil.rmtree(folder.rename(disk.partial(folder.with_suffix(".old"))))
            draft.rename(folder)
            disk.flush(folder.parent)

        try:
            receipts = self._together(write_own, folder)
            self._by_leader(commit, folder)
        except Failure:
            shutil.rmtree(draft, ignore_errors=True)
            raise

    def _by_leader(self, action: Callable[[], None], folder: Path) -> None:
        self._together(action if self.world.leads else lambda: None, folder)

    def _together(self, action: Callable[[], Any], folder: Path) -> list[Any]:
        """Every rank's result. If the disk fails one rank, all raise."""
        try:
            with disk.writing(folder):
                result = action()
        except Failure as failure:
            result = Failure(str(failure))
        results = self.world.gather(result, self.world.background)
        for failure_of_any in (result for result in results if isinstance(result, Failure)):
            raise failure_of_any
        return results


def _checksums(tensors: dict[str, Tensor]) -> dict[str, int]:
    parts = [local(tensor) for tensor in tensors.values()]
    words = [
        part.view(torch.int32) if part.element_size() == 4 else part.reshape(-1).view(torch.uint8) for part in parts
    ]
    sums = torch.stack([each.sum(dtype=torch.int32) for each in words]).tolist() if words else []
    return dict(zip(tensors, sums, strict=True))


def _prune(run: Path, keep: int) -> None:
    steps = manifest.saved_steps(run)
    needed: set[int | None] = set(steps[:keep])
    for step in steps[:keep]:  # a resume may fall back to any of these, and then wants its best
        with contextlib.suppress(manifest.Damaged):
            needed.add(manifest.read(manifest.step_folder(run, step))["progress"]["best_step"])
    for step in set(steps) - needed:
        folder = manifest.step_folder(run, step)
        if manifest.holds_only_its_own(folder):
            shutil.rmtree(folder.rename(disk.partial(folder)))
        elif not folder.is_symlink():  # what else it holds stays, under a name that is no checkpoint's
            rest = folder.rename(disk.free_name(folder.with_name(f"rest-of-{folder.name}")))
            for path in [*rest.glob("rank-*.safetensors"), rest / shards.INDEX, rest / manifest.NAME]:
                path.unlink(missing_ok=True)
