"""Bytes per rank, under a given plan."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from importlib.metadata import version
from typing import Any, NamedTuple

import torch
from torch import nn

from samestep.data import cache
from samestep.data.packing import LONG, Slice, sliced
from samestep.data.passes import Scope, Traits
from samestep.data.sources.examples import Examples
from samestep.data.sources.source import Source, Sources
from samestep.trainer.memory.trace import Setting, Traced, has_fakes, skeleton, trace, trace_step_loss
from samestep.trainer.step.batch_norm import batch_norms
from samestep.trainer.step.devices import CPU
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.parallel.host_inputs import pinned_bytes
from samestep.trainer.step.parallel.tiles import tiled_layers
from samestep.trainer.step.plan import Plan
from samestep.trainer.step.precision import MIXED, choose_precision, held_dtypes, packed_parts
from samestep.trainer.tasks import Task
from samestep.trainer.tasks.model import build_model, has_4_bits

# Allowances on a GPU. They are usual figures, and were not measured for this project.
CONTEXT = 600 * 2**20
NCCL = 500 * 2**20
PROCESS = 2 * 2**30  # of host memory: Python, the libraries, the driver and the loader's workers
_FRAGMENTATION = 0.1  # of what is allocated and freed during a pass
BLOCK = 256  # values of a moment in 8 bits that share a scale
_DOUBT = 1.15  # a traced estimate may be this much too high


def base_plan(task: Task, mesh: Mesh) -> Plan:
    """The parts of a plan that do not depend on memory."""
    config, precision = task.config, choose_precision(task.config.precision, mesh, task.overflows_fp16)
    frozen: str = config.model.frozen_dtype
    if frozen in ("auto", "nf4"):  # nf4 is for linear layers, and leaves the embeddings
        frozen = precision if precision in MIXED and task.narrows_frozen else "fp32"
    return Plan(
        precision=precision,
        frozen_dtype=frozen,
        micro=None if config.batch.micro == "auto" else config.batch.micro,
        rows_alone=task.one_at_a_time,
        splits_all=config.memory.context_parallel not in ("auto", 1),
        traits=(traits := Traits(together=config.batch.together)),
        eval_traits=traits,
    )


def blocks_in_row(shape: Sequence[int]) -> int:
    """Of a parameter's moments under adamw8bit. Vectors and narrow matrices have none, and keep theirs in fp32."""
    width = math.prod(shape[1:])
    return -(-width // BLOCK) if 2 * width >= BLOCK else 0


class Activations(NamedTuple):
    device: int = 0  # bytes
    is_rough: bool = False
    host: int = 0


@dataclass(frozen=True)
class Estimate:
    weights: int
    gradients: int
    optimizer: int
    activations: int  # of the worst train micro-batch
    eval_activations: int  # of the worst eval micro-batch, with generation
    step_loss: int  # of a loss over the whole step, beside the activations
    exchange: int  # blocks that are gathered or being reduced
    runtime: int  # CUDA's context, NCCL's buffers and the allocator's slack
    checkpoint_copy: int  # on the device only if that is the CPU
    host: int  # per node, beside a GPU
    host_tensors: int  # of that, what is neither the processes themselves nor a mapped file, whose pages can be dropped
    whole_state: int  # weights, gradients and optimizer, if nothing were sharded or offloaded
    rough: bool  # the model could not be traced

    @property
    def state(self) -> int:
        return self.weights + self.gradients + self.optimizer

    @property
    def peak(self) -> int:
        passes = max(self.activations, self.eval_activations) + self.step_loss + self.exchange
        return self.state + max(passes, self.checkpoint_copy) + self.runtime

    def fits(self, limit: int | None) -> bool:
        """There is no limit if the device is not here to ask."""
        return limit is None or self.peak <= limit

    def is_hopeless(self, limit: int) -> bool:
        """Whether it is beyond doubt that this does not fit. Anything less is left to the trial on the device."""
        return self.state > limit or (not self.rough and self.peak / _DOUBT > limit)


class Anatomy(NamedTuple):
    """The sizes of a model's parts in bytes, as they are held."""

    weights: int
    trained: int
    built: int  # the weights as they are loaded, before they are cast
    mapped: int  # of those, what stays a view of the pretrained files
    gathered: int  # the weights as sharded ranks exchange them
    factored: int  # Adafactor's state
    in_8_bits: int  # adamw8bit's
    blocks: int
    has_tiled_layers: bool
    is_encoder_decoder: bool
    may_pack: bool  # as far as is known before the checks
    block: int  # the largest, gathered
    block_trained: int
    outside: int  # what is in no block, gathered
    outside_trained: int
    width: int  # the inputs and outputs of all linear layers, for one token
    tensors: list[tuple[int, int, bool]]  # of each parameter: its rows, their bytes, and whether it trains
    scalars: bool
    quantised: int  # the weights in 4 bits
    norms_in_training: bool  # some batch norm takes its statistics from the rows
    norms_in_eval: bool  # and keeps none of its own

    @property
    def is_mostly_frozen(self) -> bool:
        return self.weights > 2 * self.trained


class Estimator:
    def __init__(self, task: Task, sources: Sources, mesh: Mesh, build: Callable[[], nn.Module] | None = None):
        self.task, self.mesh, self._build = task, mesh, build or partial(build_model, task)
        sets = [source for source in sources.values() if source.split == "eval"]
        self.train = sources.get("train")
        self.evaluated = max(sets, key=lambda source: source.worst.longest(1).padded, default=sources.get("test"))
        self._known: dict[Any, Any] = {}
        self._may_train = False  # the skeleton, since it has its weights
        plan = base_plan(task, mesh)
        self._frozen_dtype, self._exchanged = plan.frozen_dtype, MIXED.get(plan.precision)

    def estimate(self, plan: Plan) -> Estimate:
        """The memory that the worst micro-batches within the plan's budgets need."""
        mesh, model, shards = self.mesh, self.anatomy, plan.shards(self.mesh)
        trained, optimizer = (model.trained, self._optimizer_bytes()) if self.train else (0, 0)
        held = 0 if plan.offload and mesh.on_gpu else 1 / shards
        weights, exchange = model.weights * held, 0.0
        activations, rough, waiting = self._activations(self.train, plan)
        eval_activations, rough_eval, _ = self._activations(self.evaluated, plan)
        passes = max(activations, eval_activations)
        if plan.uses_fsdp(mesh):
            # Gathering or reducing a unit holds it twice, and a part of it once more. Blocks do that
            # amid the activations. The rest of the model does it when there are none.
            reducing = model.outside_trained * ((1.5 if self._exchanged else 2) + 1 / shards) if self.train else 0
            if plan.shard == "full":
                blocks = 3 * model.block + model.block_trained
                exchange = max(model.outside + blocks, max(model.outside * 2, reducing) - passes)
                if plan.gather_to_generate:
                    exchange = max(exchange, model.gathered + 2 * model.block + eval_activations - passes)
            else:
                weights += model.gathered
                exchange = max(model.block + model.block_trained, max(model.outside, reducing) - passes)
            if shards < mesh.gradient_axis.size and not plan.offload:  # gradients wait for the exchange between nodes
                exchange += trained / shards
        saved = (trained + optimizer) / mesh.ranks
        runtime = CONTEXT + (NCCL if mesh.ranks > 1 else 0) + _FRAGMENTATION * (passes + self._step_loss + exchange)
        offloaded = self._pinned_bytes(shards) + (trained + optimizer) / shards if plan.offload else 0
        offloaded += waiting
        loading = model.built - model.mapped + model.quantised * plan.uses_fsdp(mesh)
        loading *= 1 if plan.shard == "full" else mesh.per_node
        host_tensors = offloaded * mesh.per_node + max(loading, saved * mesh.per_node)
        host = (offloaded + PROCESS) * mesh.per_node + max(loading + model.mapped, saved * mesh.per_node)
        return Estimate(
            weights=math.ceil(weights),
            gradients=math.ceil(trained * held),
            optimizer=math.ceil(optimizer * held),
            activations=activations,
            eval_activations=eval_activations,
            step_loss=self._step_loss,
            exchange=math.ceil(exchange),
            runtime=math.ceil(runtime) if mesh.on_gpu else 0,
            checkpoint_copy=0 if mesh.on_gpu else math.ceil(saved),
            host=math.ceil(host) if mesh.on_gpu else 0,
            host_tensors=math.ceil(host_tensors) if mesh.on_gpu else 0,
            whole_state=model.weights + trained + optimizer,
            rough=rough if self.train else rough_eval,
        )

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(*self._remembered(cache.key_of(Anatomy._fields, self._exchanged), self._dissect))

    @property
    def may_pack(self) -> bool:
        """Whether the task and the model allow packed rows, as far as is known before the checks."""
        return self.task.capabilities.pack is not None and self.anatomy.may_pack

    @cached_property
    def base_plan(self) -> Plan:
        """The parts of a plan that do not depend on memory, with what the model's layers say of batch norm.

        The checks will see what it really does.
        """
        plan, model = base_plan(self.task, self.mesh), self.anatomy
        mode = self.task.config.batch_norm(self.task.freezes_batch_norm)
        scope: Scope = "step" if mode == "whole_batch" and not plan.rows_alone else "pass"
        traits = replace(plan.traits, batch_norm=scope if model.norms_in_training and mode != "frozen" else None)
        eval_traits = replace(traits, batch_norm=scope if model.norms_in_eval else None)
        return replace(plan, traits=traits, eval_traits=eval_traits)

    @cached_property
    def _model(self) -> nn.Module:
        """The model's skeleton, as it is built. Its real weights, if it has any, are left alone."""
        before = dict(vars(self.task))
        if (model := skeleton(self._build)) is not None:
            return model
        model = self._build()
        # What `model()` has left on the task, such as a teacher, may keep fake tensors from the trace.
        leaves_nothing = all(name in before and before[name] is value for name, value in vars(self.task).items())
        is_traced_later = self.train is not None and self.train.is_sampled  # when a stream's rows grow
        self._may_train = leaves_nothing and not is_traced_later and not has_4_bits(self.task)
        return model

    def built(self, device: torch.device = CPU, is_sharded: bool = False) -> nn.Module:
        """A model with its weights, as `build_model` gives it. A skeleton that had to be built for real serves once."""
        if not self._may_train or has_fakes(self._model):
            return build_model(self.task, device, is_sharded)
        self._may_train = False
        vars(self).pop("_dtypes", None)
        return vars(self).pop("_model")  # type: ignore[no-any-return]

    def _dissect(self) -> Anatomy:
        model, blocks = self._model, self.task.blocks(self._model)
        dtypes, packed = self._dtypes, packed_parts(model)

        def held(parameters: Iterable[nn.Parameter]) -> int:
            return sum(p.numel() * dtypes[p].itemsize for p in parameters)

        def gathered(parameters: Iterable[nn.Parameter]) -> int:
            return sum(
                p.numel() * (p.dtype if p in packed else self._exchanged or dtypes[p]).itemsize for p in parameters
            )

        inside = {parameter for block in blocks for parameter in block.parameters()}
        outside = [parameter for parameter in dtypes if parameter not in inside]
        trained = [parameter for parameter in dtypes if parameter.requires_grad]
        layers = (module for module in model.modules() if not isinstance(module, nn.Embedding))
        shapes = [
            getattr(layer, "shape", p.shape) if p.dtype == torch.uint8 else p.shape
            for layer in layers
            for p in layer.parameters(recurse=False)
            if p.ndim > 1
        ]
        unbuilt = [p for p in dtypes if p.is_meta]  # what exists already takes no more room
        mapped = [p for p in unbuilt if p.ndim < 3 and getattr(model, "maps_its_files", False)]  # experts are stacked
        return Anatomy(
            weights=held(dtypes) + sum(buffer.nbytes for buffer in model.buffers()),
            trained=held(trained),
            built=sum(p.nbytes for p in unbuilt),
            mapped=sum(p.nbytes for p in mapped),
            gathered=gathered(dtypes),
            factored=sum(4 * (p.shape[:-2].numel() * sum(p.shape[-2:]) if p.ndim > 1 else p.numel()) for p in trained),
            in_8_bits=sum(
                2 * (len(p) * n * (BLOCK + 4) if (n := blocks_in_row(p.shape)) else held([p])) for p in trained
            ),
            blocks=len(blocks),
            has_tiled_layers=any(any(True for _ in tiled_layers(block)) for block in blocks),
            is_encoder_decoder=bool(getattr(getattr(model, "config", None), "is_encoder_decoder", False)),
            may_pack=not vars(model).get("refuses_packed_rows"),
            block=max((gathered(block.parameters()) for block in blocks), default=0),
            block_trained=max((held(p for p in block.parameters() if p.requires_grad) for block in blocks), default=0),
            outside=gathered(outside),
            outside_trained=held(p for p in outside if p.requires_grad),
            width=4 * sum(sum(shape[:2]) for shape in shapes),
            tensors=[(len(p), held([p]) // len(p), p.requires_grad) for p in dtypes if p.ndim and len(p)],
            scalars=any(not parameter.ndim for parameter in dtypes),
            quantised=held(packed),
            norms_in_training=any(norm.training or norm.running_mean is None for norm in batch_norms(model)),
            norms_in_eval=any(norm.running_mean is None for norm in batch_norms(model)),
        )

    @cached_property
    def _dtypes(self) -> dict[nn.Parameter, torch.dtype]:
        return held_dtypes(self._model, self._frozen_dtype, all_frozen=not self.train)

    def _pinned_bytes(self, shards: int) -> int:
        """A rank's weights and one pass's gradients. CUDA rounds each pinned tensor up to a power of two."""
        sizes = (
            (-(-rows // shards) * size, bool(trains and self.train)) for rows, size, trains in self.anatomy.tensors
        )
        return sum((1 + trains) << (size - 1).bit_length() for size, trains in sizes)

    def _optimizer_bytes(self) -> int:
        model, optim = self.anatomy, self.task.config.optim
        states = {"adamw": 2 * model.trained, "sgd": bool(optim.momentum) * model.trained, "adafactor": model.factored}
        states["adamw8bit"] = model.in_8_bits
        return states[optim.name] + (0 if optim.ema is None else model.trained)

    def _activations(self, source: Source | None, plan: Plan) -> Activations:
        if source is None:
            return Activations()
        limits, pack = plan.limits(source, self.mesh), self.task.capabilities.pack
        worst = source.worst.longest(limits.groups, limits.budget)
        if not pack or not plan.may_split(source) or (worst.padded <= limits.budget and not plan.splits_all):
            if self.may_pack and source.may_pack and worst.lengths.max() > LONG:
                packed = self._of_pass(source, plan, worst.take([0] * len(worst.terms)), Slice(0, 1))  # a full budget
                if not packed.is_rough:
                    return packed
            return self._of_pass(source, plan, worst, None)
        # No pass, split or not, takes more for each token than a slice of the longest row.
        longest, own = source.worst.longest(1), Slice(0, plan.context_parallel)
        found = self._of_pass(source, plan, longest, own)
        most = limits.groups * longest.padded / (own.count if plan.splits_all else 1)
        factor = max(min(limits.budget, most) / len(own.of(longest.padded)), 1)
        return Activations(int(found.device * factor), found.is_rough, int(found.host * factor))

    def _of_pass(self, source: Source, plan: Plan, worst: Examples, own: Slice | None) -> Activations:
        """The pass is packed if it has a slice, which may be the only one."""
        pack, ranks = self.task.capabilities.pack, own.count if own else 1
        recomputed = plan.recompute and source.training
        trained = "outputs" if source.is_coupled else "loss"
        method = {"train": trained, "eval": "evaluate", "test": "predict"}[source.split]
        is_keyed = self.task.config.run.randomness == "by_example"
        savings = plan.tiles, recomputed and plan.offload_activations
        setting = Setting(self.mesh.device_type, plan.precision, method, recomputed, is_keyed, self.mesh.bf16, *savings)
        exchanged = self._exchanged if plan.uses_fsdp(self.mesh) else None

        def measure() -> Traced:
            dtypes = {p: exchanged if exchanged and p.is_floating_point() else held for p, held in self._dtypes.items()}
            rows = source.load_all(worst)
            batch = sliced(pack(rows, 0.0), own if ranks > 1 else None) if pack and own else self.task.collate(rows)
            return trace(self.task, self._model, dtypes, batch, setting)

        peak, traced, block_input = self._remembered(
            cache.key_of(setting, exchanged, worst.sizes.tolist(), own), measure
        )
        guess = worst.padded // ranks * self.anatomy.width // (2 if plan.precision in MIXED else 1)
        one_block = guess * (self.anatomy.block or self.anatomy.gathered) // self.anatomy.gathered
        if source.training:
            guess = guess // 8 + 2 * one_block if recomputed else 2 * guess
            host = self.anatomy.blocks * pinned_bytes(block_input)
            return Activations(peak if traced else max(peak, guess), not traced, host)
        # Reading predictions off the device ends the trace, usually after its peak.
        generation = self.task.generation_bytes(len(worst.rows), int(worst.lengths.max(axis=0).sum()), source.split)
        return Activations((peak if source.split == "eval" else max(peak, one_block)) + generation, not traced)

    @cached_property
    def _step_loss(self) -> int:
        def measure(source: Source, groups: int) -> int:
            batch = self.task.collate(source.load_all(source.known.longest(1)))
            return trace_step_loss(self.task, self._model, self._dtypes, batch, groups)

        peaks = [0]
        for source in (self.train, self.evaluated):
            if source and source.is_coupled and source.split != "test":
                groups = min(source.most_rows, source.count or source.most_rows) // source.group
                key = cache.key_of("step_loss", groups, source.known.longest(1).sizes.tolist(), self.task.config.data)
                peaks.append(self._remembered(key, partial(measure, source, groups)))
        return max(peaks)

    def _remembered(self, key: str, compute: Callable[[], Any]) -> Any:
        """`compute()`, cached on disk if the task can say what its model is, so that a second start traces nothing."""
        if key not in self._known:
            model = self.task.model_key()
            whole = [model, version("samestep"), torch.__version__, self._frozen_dtype, not self.train, key]
            self._known[key] = cache.remember(whole, compute) if model else compute()
        return self._known[key]
