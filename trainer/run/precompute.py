"""What a task needs from the untrained model, such as a reference's log-probabilities. It is computed only once.

That model is freed before the one to train is built. The run keeps the values, so a resume does not need it again.
"""

import contextlib
import gc
import json
import logging
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from samestep.configs import Refusal
from samestep.data import cache
from samestep.data.sources.prepared import TableSource
from samestep.data.sources.source import Source
from samestep.trainer.checkpoint import disk, manifest
from samestep.trainer.run.build import build_stepper
from samestep.trainer.run.checks.exactness import check_model
from samestep.trainer.run.evaluate import for_each_row
from samestep.trainer.run.logs.journal import Journal
from samestep.trainer.run.planning import Planning
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import Sources, fetch
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.precision import choose_precision
from samestep.trainer.tasks import Restored, Task, create_task
from samestep.trainer.tasks.model import build_model, is_hugging_face

if TYPE_CHECKING:
    from samestep.trainer.tasks.huggingface.task import HuggingFaceTask

log = logging.getLogger(__name__)


def with_precomputed(task: Task, sources: Sources, mesh: Mesh, stop: StopRequest) -> Sources:
    """Each train and eval example then has the field "precomputed"."""
    if not is_hugging_face(task) or task.precompute is None:
        return sources
    completed = dict(sources)
    for split, source in ((split, source) for split, source in sources.items() if split != "test"):
        if not isinstance(source, TableSource):
            raise Refusal(f"{type(task).__name__} has a method precompute, so its rows have to come from `encode`.")
        values = _of_run(task, source, mesh, stop)
        completed[split] = replace(source, dataset=source.dataset.with_field("precomputed", values))
    return completed


def _of_run(task: "HuggingFaceTask", source: TableSource, mesh: Mesh, stop: StopRequest) -> list[Any]:
    content = source.dataset.content_key()
    file, values = task.config.run.folder / "precomputed" / f"{content}.json", None
    if mesh.leads and task.restored_from:
        with contextlib.suppress(OSError, ValueError):
            values = json.loads(file.read_bytes())
    if values := mesh.broadcast(values):
        return list(values)

    model, untrained = task.config.model, _untrained(task, source, mesh)
    arithmetic = mesh.device_type, choose_precision(task.config.precision, mesh), model.frozen_dtype, task.config.seed
    key = [content, untrained.model_key(), untrained.files.checksum(), arithmetic] if task.model_key() else None
    values = mesh.broadcast(key and mesh.leads and cache.recall(key)) or _computed(untrained, source, mesh, stop)
    if mesh.leads:
        if key:
            cache.remember(key, lambda: values)
        with disk.writing(file):
            file.parent.mkdir(exist_ok=True)
            disk.replace_text(file, json.dumps(values))
    return list(values)


def _untrained(task: "HuggingFaceTask", source: Source, mesh: Mesh) -> "HuggingFaceTask":
    if task.restored_from is None:
        return task
    config, base = task.config, manifest.base_folder(task.config.run.folder)
    untrained = create_task(config, type(task))
    assert is_hugging_face(untrained)
    try:
        fetch(untrained, [], mesh)
        if base.exists() and not create_task(config, type(task), Restored(base)).has_same_weights():
            raise Refusal(f"{config.model.name} holds other weights now.")
    except Refusal as refusal:
        raise Refusal(
            f"The rows of data.{source.split} are new to this run, so they need the model that it began with. "
            f"Point model.name to that. {refusal}"
        ) from None
    untrained.dataset(source.split)  # which may add tokens
    return untrained


def _computed(task: "HuggingFaceTask", source: Source, mesh: Mesh, stop: StopRequest) -> list[Any]:
    assert task.precompute is not None
    log.info("Running the untrained model once over the %d %s rows.", len(source), source.split)
    source = replace(source, split="eval", batch_size=task.config.batch.size_of("eval"))
    with contextlib.ExitStack() as stack:
        planning = Planning(task, partial(build_model, task), {"eval": source}, mesh, None)
        stack.enter_context(planning.recovering())
        stepper, loaders = build_stepper(planning, partial(build_model, task, mesh.device), None, stack)
        check_model(task, source, stepper)
        journal = stack.enter_context(Journal(task.config, mesh.leads))
        values = dict(for_each_row(task.precompute, stepper, loaders["eval"], journal, stop))
    del stepper
    gc.collect()
    return [values[row] for row in range(len(source))]
