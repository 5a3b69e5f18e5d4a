"""What a task needs from the untrained model, such as a reference's log-probabilities. It is computed only once.

That model is freed before the one to train is built. The run keeps the values, so a resume does not need it again.
"""

import contextlib
import gc
import json
import logging
import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from samestep.compat.of_torch import tree_leaves
from samestep.configs import Refusal
from samestep.data import cache
from samestep.data.sources.mixture import Mixture
from samestep.data.sources.prepared import TableSource
from samestep.data.sources.source import Source, Sources
from samestep.trainer.checkpoint import disk, manifest
from samestep.trainer.run.setup import inferring
from samestep.trainer.run.signals import StopRequest
from samestep.trainer.run.sources import fetch
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.precision import choose_precision
from samestep.trainer.tasks import Restored, Task, create_task

if TYPE_CHECKING:
    from samestep.trainer.tasks.hugging_face import HuggingFaceTask

log = logging.getLogger(__name__)


def with_precomputed(task: Task, sources: Sources, mesh: Mesh, stop: StopRequest) -> Sources:
    """Each train and eval example then has the field "precomputed"."""
    if task.capabilities.precompute is None:
        return sources
    folder = task.config.run.folder / "precomputed"
    if mesh.leads and task.restored_from is None:  # what is there may be of another model
        for file in folder.glob("[0-9a-f]" * 24 + ".json"):
            file.unlink()

    def complete(source: Source) -> Source:
        if isinstance(source, Mixture):
            return replace(source, parts={name: complete(part) for name, part in source.parts.items()})
        if not isinstance(source, TableSource):
            raise Refusal(f"{type(task).__name__} has a method precompute, so its rows have to come from `encode`.")
        values = _of_run(cast("HuggingFaceTask", task), source, folder, mesh, stop)
        return replace(source, dataset=source.dataset.with_field("precomputed", values))

    return {split: source if split == "test" else complete(source) for split, source in sources.items()}


def _of_run(task: "HuggingFaceTask", source: TableSource, folder: Path, mesh: Mesh, stop: StopRequest) -> list[Any]:
    file, values = folder / f"{source.dataset.content_key()}.json", list[Any]()
    with contextlib.suppress(OSError, ValueError):
        values = json.loads(file.read_bytes()) if mesh.leads else []
    if not (values := mesh.broadcast(values)):
        values = _of_cache(_untrained(task, source, mesh), source, mesh, stop)
        if mesh.leads:
            with disk.writing(file):
                folder.mkdir(exist_ok=True)
                disk.replace_text(file, json.dumps(values))
    return values


def _of_cache(task: "HuggingFaceTask", source: TableSource, mesh: Mesh, stop: StopRequest) -> list[Any]:
    if task.model_key() is None:
        return _computed(task, source, mesh, stop)
    config = task.config
    precision = choose_precision(config.precision, mesh, task.overflows_fp16)
    arithmetic = mesh.device_type, precision, config.model.frozen_dtype, config.seed
    key = [source.dataset.content_key(), task.model_key(), task.files.checksum(), arithmetic] if mesh.leads else None
    values = mesh.broadcast(cache.recall(key) if mesh.leads else None) or _computed(task, source, mesh, stop)
    if mesh.leads:
        cache.remember(key, lambda: values)
    return values


def _untrained(task: "HuggingFaceTask", source: Source, mesh: Mesh) -> "HuggingFaceTask":
    config, base = task.config, manifest.base_folder(task.config.run.folder)
    if not config.model.lora.rank and not config.model.train_only:  # all weights will train, and so be held in fp32
        config = replace(config, model=replace(config.model, frozen_dtype="fp32"))
    untrained = cast("HuggingFaceTask", create_task(config, type(task)))
    if task.restored_from:
        try:
            fetch(untrained, [], mesh)
            if base.exists() and not create_task(config, type(task), Restored(base)).has_same_weights():
                raise Refusal(f"{config.model.name} holds other weights now.")
        except Refusal as refusal:
            raise Refusal(
                f"The rows of data.{source.split} are new to this run, so they need the model that it began with. "
                f"Point model.name to that. {refusal}"
            ) from None
    if hasattr(text := task.model_config.get_text_config(), "vocab_size"):  # the data may have added tokens
        untrained.model_config.get_text_config().vocab_size = text.vocab_size
    return untrained


def _computed(task: "HuggingFaceTask", source: Source, mesh: Mesh, stop: StopRequest) -> list[Any]:
    assert task.precompute is not None
    log.info("Running the untrained model once over the %d %s rows.", source.count, source.split)
    source = replace(source, split="eval", batch_size=task.config.batch.size_of("eval"), tokens=None)
    with inferring(task, {"eval": source}, mesh, stop) as (evaluator, loaders):
        values = dict(evaluator.for_each_row(loaders["eval"], task.precompute))
    for row in (row for row, value in values.items() if not all(map(_is_finite, tree_leaves(value)))):
        raise Refusal(f"The untrained model's output for {source.where(row)} is not finite. Try precision=fp32.")
    del evaluator
    gc.collect()
    return [values[row] for row in range(source.count or 0)]


def _is_finite(value: Any) -> bool:
    return not isinstance(value, float) or math.isfinite(value)
