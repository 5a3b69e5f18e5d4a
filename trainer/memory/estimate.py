"""Bytes per rank, for a setting and a micro-batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samestep.configs.schema import Split
from samestep.data import cache
from samestep.data.split import padded
from samestep.trainer.job import Job
from samestep.trainer.memory.setting import Setting
from samestep.trainer.memory.trace import skeleton, trace
from samestep.trainer.precision import MIXED

# Allowances on a GPU. They are usual figures, and were not measured for this project.
CONTEXT = 600 * 2**20
_NCCL = 500 * 2**20
_FRAGMENTATION = 0.1  # of what is allocated and freed during a pass


@dataclass(frozen=True)
class Estimate:
    weights: int
    gradients: int
    optimizer: int
    activations: int  # of the worst train micro-batch
    eval_activations: int  # of the worst eval micro-batch, with generation
    exchange: int  # blocks that are gathered or being reduced
    runtime: int  # CUDA's context, NCCL's buffers and the allocator's slack
    checkpoint_copy: int  # on the device only if that is the CPU
    host: int  # per node, beside a GPU
    whole_state: int  # weights, gradients and optimizer, if nothing were sharded or offloaded
    rough: bool  # the model could not be traced

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> int:
        passes = max(self.activations, self.eval_activations) + self.exchange
        return self.state + max(passes, self.checkpoint_copy) + self.runtime


class Anatomy(NamedTuple):
    """In bytes, at fp32."""

    weights: int
    trained: int
    factored: int  # Adafactor's state
    block: int  # the largest
    outside: int  # what is in no block
    outside_trained: int
    width: int  # the inputs and outputs of all linear layers, for one token
    scalars: bool


class Estimator:
    def __init__(self, job: Job) -> None:
        self.job, self.training = job, "train" in job.examples
        self.scored: Split | None = next((split for split in ("eval", "test") if split in job.examples), None)
        self._known: dict[Any, Any] = {}

    def estimate(self, setting: Setting, groups: int, eval_groups: int) -> Estimate:
        """For micro-batches of the longest `groups` and `eval_groups`."""
        job, model = self.job, self.anatomy
        cuda, shards = job.layout.device == "cuda", setting.shards(job.layout)
        trained = model.trained * self.training
        moments = {"adamw": 2 * trained, "sgd": 0, "adafactor": model.factored * self.training}[job.config.optim.name]
        held = 0 if setting.offload and cuda else 1 / shards
        weights, exchange = model.weights * held, 0.0
        activations, rough = self._activations("train", groups, setting.recompute) if self.training else (0, False)
        scoring, rough_scoring = self._activations(self.scored, eval_groups, False) if self.scored else (0, False)
        if setting.uses_fsdp(job.layout):
            whole = setting.shard != "full"
            weights += model.weights * whole
            # Gathering or reducing a unit holds it twice, and a part of it once more. Blocks do that
            # amid the activations. The rest of the model does it when there are none.
            ends = max(model.outside * (1 if whole else 2), model.outside_trained * (2 + 1 / shards) * self.training)
            amid = model.block * 2 if whole else model.outside + model.block * 4
            exchange = max(amid, ends - max(activations, scoring))
        saved = (trained + moments) / job.layout.ranks
        runtime = CONTEXT + _NCCL * (job.layout.ranks > 1) + _FRAGMENTATION * (max(activations, scoring) + exchange)
        offloaded = (model.weights + 2 * trained + moments) / shards * setting.offload  # and a pass's gradients
        loading = model.weights * (1 if setting.shard == "full" else job.layout.per_node)
        host = offloaded * job.layout.per_node + max(loading, saved * job.layout.per_node)
        parts = weights, trained * held, moments * held, activations, scoring, exchange, runtime * cuda
        amounts: Any = map(math.ceil, (*parts, saved * (not cuda), host * cuda, model.weights + trained + moments))
        return Estimate(*amounts, rough=rough if self.training else rough_scoring)  # type: ignore[misc]

    def tokens(self, split: Split, groups: int) -> int:
        examples = self.job.examples[split]
        return padded(examples.shapes[examples.longest[:groups]])

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(*self._remembered("anatomy", lambda: _anatomy(self._model, self.job.task.blocks(self._model))))

    @cached_property
    def _model(self) -> nn.Module:
        return skeleton(self.job.task)

    def _activations(self, split: Split, groups: int, recomputed: bool) -> tuple[int, bool]:
        """Bytes, and whether they are only a guess."""
        job, examples = self.job, self.job.examples[split]
        worst, tokens = examples.longest[:groups], self.tokens(split, groups)
        method = {"train": "loss", "eval": "evaluate", "test": "predict"}[split]
        arguments = job.layout.device, job.precision, method, recomputed

        def measure() -> tuple[int, bool]:
            batch = job.task.collate([examples.load(row) for row in examples.rows(worst).tolist()])
            return trace(job.task, self._model, batch, *arguments)

        key = cache.key_of(arguments, examples.sizes[examples.rows(worst)].tolist())
        peak, whole = self._remembered(key, measure)
        guess = tokens * self.anatomy.width // (2 if job.precision in MIXED else 1)
        one_block = guess * (self.anatomy.block or self.anatomy.weights) // self.anatomy.weights
        if split == "train":
            return (
                (peak, False) if whole else (max(peak, guess // 8 + 2 * one_block if recomputed else 2 * guess), True)
            )
        # Reading predictions off the device ends the trace, usually after its peak.
        lengths = examples.lengths[examples.rows(worst)]
        generation = job.task._generation_bytes(len(lengths), int(lengths.max(axis=0).sum()), split)
        return (peak if split == "eval" else max(peak, one_block)) + generation, not whole

    def _remembered(self, key: str, compute: Callable[[], Any]) -> Any:
        """On disk if the task can say what its model is, so that a second start traces nothing."""
        if key not in self._known:
            model = self.job.task._model_key()
            self._known[key] = cache.remember([model, torch.__version__, key], compute) if model else compute()
        return self._known[key]


def _anatomy(model: nn.Module, blocks: list[nn.Module]) -> Anatomy:
    def size(tensors: Any) -> int:
        return sum(tensor.numel() * tensor.element_size() for tensor in tensors)

    inside = {parameter for block in blocks for parameter in block.parameters()}
    outside = [parameter for parameter in model.parameters() if parameter not in inside]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
    matrices = [p for layer in layers for p in layer.parameters(recurse=False) if p.ndim > 1]
    return Anatomy(
        weights=size(model.parameters()) + size(model.buffers()),
        trained=size(trained),
        factored=sum(
            4 * (p.numel() // p.shape[-1] + p.numel() // p.shape[-2] if p.ndim > 1 else p.numel()) for p in trained
        ),
        block=max((size(block.parameters()) for block in blocks), default=0),
        outside=size(outside),
        outside_trained=size(p for p in outside if p.requires_grad),
        width=int(4 * np.sum([sum(p.shape[:2]) for p in matrices])),
        scalars=any(not parameter.ndim for parameter in model.parameters()),
    )
