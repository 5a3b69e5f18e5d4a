"""Saving. Training waits only for a copy to host memory; a thread writes it."""

import contextlib
import json
import logging
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from samestep.configs import Failure
from samestep.trainer.checkpoint import disk, manifest, shards, state
from samestep.trainer.checkpoint.manifest import Manifest
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.module_state import checksums

log = logging.getLogger(__name__)


@dataclass
class Store(contextlib.AbstractContextManager["Store"]):
    """A run's checkpoints. All ranks call the same methods at the same step."""

    run: Path
    mesh: Mesh
    step: int  # of the newest checkpoint, or 0
    constants: Callable[[], dict[str, Tensor]]  # they are in the base folder, and are saved only if they change
    keep: int  # how many of the newest checkpoints stay
    also_needs: Callable[[Manifest], int | None]  # the step of a checkpoint that has to stay as long as this one does
    _pending: Future[None] | None = field(default=None, init=False)
    _needs: dict[int, int | None] = field(default_factory=dict, init=False)  # `also_needs`, by step

    def __post_init__(self) -> None:
        self._base_sums, self._changed = checksums(self.constants()), set[str]()
        if self.step:
            self._changed = self._base_sums.keys() & shards.read_index(manifest.step_folder(self.run, self.step)).keys()

    @property
    def has_failed(self) -> bool:
        """The next `save` or `wait` raises the error."""
        return self._pending is not None and self._pending.done() and self._pending.exception() is not None

    def save(self, step: int, tensors: dict[str, Tensor], states: dict[str, Any], content: Manifest) -> None:
        """Start saving `tensors` and `states`, which are state dicts by name. `content` goes into the manifest."""
        self.wait()
        constants = self.constants()
        own = {name for name, value in checksums(constants).items() if value != self._base_sums.get(name)}
        self._changed = self._changed.union(*self.mesh.gather(own))
        tensors = tensors | {name: constants[name] for name in sorted(self._changed)}
        outlines = json.dumps({name: state.flatten(value, name, tensors) for name, value in states.items()})
        thread = ThreadPoolExecutor(1)
        copy = shards.snapshot(tensors, self.mesh.rank, self.mesh.host_group)
        self._pending, self.step = thread.submit(self._write, step, copy, outlines, content), step
        thread.shutdown(wait=False)

    def amend(self, content: Manifest) -> None:
        """Change the newest checkpoint's manifest."""
        self.wait()
        self._needs.pop(self.step, None)
        folder = manifest.step_folder(self.run, self.step)
        self._by_leader(lambda: manifest.write(folder, manifest.read_as_written(folder) | content), folder)

    def wait(self) -> None:
        self.mesh.activity.mark("a save or the export", patient=True)
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        # After a crash, a save that is under way is worth a wait, but another rank may never finish it.
        if self._pending and error is not KeyboardInterrupt:
            with contextlib.suppress(Exception):
                self._pending.result(timeout=None if self.mesh.ranks == 1 else 60)

    def _write(self, step: int, copy: Any, outlines: str, content: Manifest) -> None:
        """Every rank writes its file into a hidden folder. One rename by rank 0 makes it a checkpoint."""
        folder = manifest.step_folder(self.run, step)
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
            (draft / state.OUTLINES).write_text(outlines)
            manifest.commit(draft, folder, content, {name: facts for own, _ in receipts for name, facts in own.items()})

        try:
            receipts = self._together(write_own, folder)
            self._by_leader(commit, folder)
        except Failure:
            shutil.rmtree(draft, ignore_errors=True)
            raise
        log.debug("saved %s", folder)
        if self.mesh.leads:
            self._needs.pop(step, None)
            with disk.writing(folder.parent):
                self._prune()

    def _by_leader(self, action: Callable[[], None], folder: Path) -> None:
        self._together(action if self.mesh.leads else lambda: None, folder)

    def _together(self, action: Callable[[], Any], folder: Path) -> list[Any]:
        """Every rank's result. If the disk fails one rank, all raise."""
        try:
            with disk.writing(folder):
                result = action()
        except Failure as failure:
            result = Failure(str(failure))
        results = self.mesh.gather(result, self.mesh.background_group)
        if failures := [result for result in results if isinstance(result, Failure)]:
            raise failures[0]
        return results

    def _prune(self) -> None:
        steps = manifest.saved_steps(self.run)
        needed: set[int | None] = set(steps[: self.keep])
        for step in steps[: self.keep]:  # a resume may fall back to any of these
            with contextlib.suppress(manifest.Damaged):
                if step not in self._needs:
                    self._needs[step] = self.also_needs(manifest.read(manifest.step_folder(self.run, step)))
                needed.add(self._needs[step])
        for folder in (manifest.step_folder(self.run, step) for step in set(steps) - needed):
            if manifest.holds_only_its_own(folder):
                shutil.rmtree(folder.rename(disk.partial(folder)))
            elif not folder.is_symlink():  # what else it holds stays, under a name that is no checkpoint's
                rest = folder.rename(disk.free_name(folder.with_name(f"rest-of-{folder.name}")))
                for pattern in "rank-*.safetensors", shards.INDEX, state.OUTLINES, manifest.NAME:
                    for path in rest.glob(pattern):
                        path.unlink()
