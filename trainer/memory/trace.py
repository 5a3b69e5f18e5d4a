"""What a pass through the real model takes, found with fake tensors: shapes without data."""

import contextlib
import copy
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.compat import of_torch
from samestep.compat.attributes import replaced
from samestep.compat.of_torch import FakeTensorMode, TorchDispatchMode, tree_unflatten
from samestep.data.batches import map_tensors
from samestep.trainer.memory.repeats import Repeat, Stack, find_stacks
from samestep.trainer.step import grouped_heads, passes
from samestep.trainer.step.interception import Interception
from samestep.trainer.step.loss import flattened, named_sums, weighted_sum
from samestep.trainer.step.parallel.blocks import recompute
from samestep.trainer.step.parallel.tiles import tile
from samestep.trainer.step.precision import HALF, MIXED, Casting, autocast
from samestep.trainer.step.randomness.functions import KEYED
from samestep.trainer.step.randomness.keys import Factors

Dtypes = dict[nn.Parameter, torch.dtype]

_TRAINING = ("loss", "outputs")
_DROPPING = (F.dropout, F.scaled_dot_product_attention)
_IN_FP32 = (F.layer_norm, F.group_norm, F.softmax)  # under a GPU's autocast


def skeleton(build: Callable[[], nn.Module]) -> nn.Module | None:
    """The model without its weights, or None if it can only be built for real."""
    with contextlib.suppress(Exception), _silenced(), torch.device("meta"):
        return build()
    return None


def has_fakes(model: nn.Module) -> bool:
    """Whether a trace has left its mark on the real model, which its copy can reach through a hook's closure."""
    held = [*(vars(module) for module in model.modules()), *(parameter.grad for parameter in model.parameters())]
    return any(isinstance(leaf, Tensor) and of_torch.is_fake(leaf) for leaf in of_torch.tree_leaves(held))


class Setting(NamedTuple):
    device: str
    precision: str
    method: str  # of the task
    recomputed: bool
    is_keyed: bool  # dropout is samestep's, not torch's
    has_flash: bool = True  # the GPU has flash attention, as those with bf16 do
    tiled: bool = False
    on_host: bool = False  # the blocks' inputs wait there


class Traced(NamedTuple):
    peak: int  # bytes beyond weights and gradients
    is_whole: bool  # the pass got to its end, and did not stop where the model looks at a tensor's values
    block_input: int  # bytes


def trace(task: Any, model: nn.Module, dtypes: Dtypes, batch: Any, setting: Setting) -> Traced:
    stacks = find_stacks(model, task.blocks(model))
    traced = _trace(task, model, dtypes, batch, setting, stacks)
    if stacks and not traced.is_whole and setting.method in _TRAINING:  # the model may need its very blocks
        return _trace(task, model, dtypes, batch, setting, [])
    return traced


def _trace(task: Any, model: nn.Module, dtypes: Dtypes, batch: Any, setting: Setting, stacks: list[Stack]) -> Traced:
    precision, method, recomputed = setting.precision, setting.method, setting.recomputed
    training, inputs = method in _TRAINING, [0]
    with _silenced(), torch.autograd.set_detect_anomaly(False), FakeTensorMode(allow_non_fake_inputs=True) as fake:
        tracker = Tracker()
        try:
            model = _faked(model, dtypes, stacks) if training else _faked(model, dtypes, stacks).eval()
            for stack in stacks:
                stack.watch(model, tracker)
            blocks = [block for block in task.blocks(model) if not isinstance(block, Repeat)]
            for block in blocks if setting.on_host else ():
                block.register_forward_pre_hook(lambda _, given: inputs.extend(each.nbytes for each in given[:1]))
            if setting.tiled:
                tile(blocks, task.capabilities.balances_experts())
            if recomputed:
                recompute(blocks, setting.on_host)
            for parameter in model.parameters():
                parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None
            batch = map_tensors(fake.from_tensor, batch)
            tracker.ignore([*model.parameters(), *model.buffers(), *(p.grad for p in model.parameters())])
            halves = Casting(model, bool(set(HALF) & set(dtypes.values()))).during_pass(precision in MIXED)
            with tracker, torch.set_grad_enabled(training), _Kernels(setting), halves, of_torch.ending_checkpoints():
                map_tensors(tracker.count, batch)
                with passes.traced(setting.tiled):
                    with autocast(torch.device("cpu"), precision):
                        result = getattr(task, method)(model, batch)
                    if training:
                        (weighted_sum(result) if method == "outputs" else named_sums(result)["loss"]).backward()
        except Exception as error:
            logging.getLogger(__name__).debug("the memory trace of %s ended early: %r", method, error)
            return Traced(tracker.peak, False, max(inputs))
    return Traced(tracker.peak, True, max(inputs))


def trace_step_loss(task: Any, model: nn.Module, dtypes: Dtypes, batch: Any, groups: int) -> int:
    """The peak bytes of a loss over a step of so many groups, with its outputs. `batch` is one group."""
    with _silenced(), torch.autograd.set_detect_anomaly(False), FakeTensorMode(allow_non_fake_inputs=True) as fake:
        tracker = Tracker()
        try:
            model = _faked(model, {p: torch.float32 if p.is_floating_point() else p.dtype for p in dtypes}, [])
            with torch.no_grad(), _Kernels(Setting("cpu", "fp32", "outputs", False, False)):
                parts, layout = flattened(task.outputs(model, map_tensors(fake.from_tensor, batch)))
            tracker.ignore([*model.parameters(), *model.buffers()])
            with tracker:
                whole = [part.new_empty(len(part) * groups, *part.shape[1:]) for part in parts]
                # A rank's own outputs are spliced into a copy of the gathered ones.
                spliced = [leaf.requires_grad_(leaf.is_floating_point()).clone() for leaf in whole]
                named_sums(task.step_loss(model, tree_unflatten(spliced, layout)))["loss"].backward()
        except Exception as error:
            logging.getLogger(__name__).debug("the memory trace of step_loss ended early: %r", error)
    return tracker.peak


class Tracker(TorchDispatchMode):
    """Counts the storage of every tensor that an operator returns, until it is freed."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.live = self.peak = 0
        self._known: set[int] = set()

    def ignore(self, tensors: Any) -> None:
        map_tensors(lambda tensor: self._known.add(id(tensor.untyped_storage())), tensors)

    def count(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if id(storage) not in self._known:
            self._known.add(id(storage))
            self.add(storage.nbytes())
            weakref.finalize(storage, self._free, id(storage), storage.nbytes())

    def add(self, size: int) -> None:
        self.live += size
        self.peak = max(self.peak, self.live)

    def _free(self, key: int, size: int) -> None:
        self._known.discard(key)
        self.live -= size

    def __torch_dispatch__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        map_tensors(self.count, result)
        if func is torch.ops.aten.convolution_backward.default:
            # oneDNN and cuDNN copy their operands into a layout of their own.
            self.peak = max(self.peak, self.live + sum(tensor.numel() * tensor.element_size() for tensor in args[:2]))
        return result


class _Kernels(Interception):
    """Stand-ins for what fake tensors cannot run, and for the kernels that a GPU has and a CPU lacks."""

    watches = (torch.rand, F.ctc_loss, *_DROPPING, *_IN_FP32, F.multi_head_attention_forward)

    def __init__(self, setting: Setting) -> None:
        super().__init__()
        self.on_gpu, self.muted, self._is_keyed = setting.device == "cuda", False, setting.is_keyed
        self._fuses_groups = grouped_heads.is_fused(setting.has_flash, setting.precision in MIXED)

    def key(self, kind: str, shape: Sequence[int], generator: Any = None) -> Any:
        """It has the shapes of a key's factors."""
        factors = Factors(*(torch.empty(each, dtype=torch.int32) for each in ([*shape[:-1], 1], shape[-1:])))
        return SimpleNamespace(factors=lambda _: factors) if self._is_keyed else None

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.multi_head_attention_forward:
            return self.inside(func, args, kwargs)
        if func is torch.rand and args[:1] == ([],):  # a draw for layerdrop, which the model branches on
            return torch.tensor(1.0)
        if func is F.ctc_loss:  # it keeps a table of frames x (2 labels + 1) for each clip
            scores, labels = args[:2]
            return scores.sum(-1, keepdim=True).expand(-1, -1, 2 * labels.shape[1] + 1).exp().sum() + scores.exp().sum()
        if func in _DROPPING and (keyed := KEYED[func](self, *args, **kwargs)) is not None:
            return keyed
        if self.on_gpu and func is F.scaled_dot_product_attention and len(args) == 3:
            if not self._fuses_groups:
                args, kwargs = grouped_heads.ungrouped(args, kwargs)
            # Without dropout the CPU also fuses it, and keeps no length x length matrix.
            return func(*args, **kwargs | {"dropout_p": 0.0})
        if self.on_gpu and func is F.dropout and kwargs.get("training") and kwargs.get("p"):
            return torch.native_dropout(args[0], kwargs["p"], True)[0]  # a mask of bytes, not of floats
        if self.on_gpu and func in _IN_FP32:
            args = (args[0].float(), *args[1:])
        return func(*args, **kwargs)


def _faked(model: nn.Module, dtypes: Dtypes, stacks: list[Stack]) -> nn.Module:
    """A copy with fake weights, and with the random choices that need real values turned off."""
    repeats = {block: repeat for stack in stacks for block, repeat in stack.repeats.items()}
    skipped = {parameter for block in repeats for parameter in block.parameters()}
    fakes: dict[int, Any] = {id(block): repeat for block, repeat in repeats.items()}
    fakes |= {id(b): torch.empty(b.shape, dtype=b.dtype) for b in model.buffers()}
    for p, dtype in dtypes.items():
        fakes[id(p)] = p if p in skipped else nn.Parameter(torch.empty(p.shape, dtype=dtype), p.requires_grad)
    model = copy.deepcopy(model, fakes)
    for module in (module for module in model.modules() if not isinstance(module, Repeat)):
        for owner in (module, getattr(module, "config", None)):
            for name in ("layerdrop", "apply_spec_augment"):
                if value := getattr(owner, name, None):
                    setattr(owner, name, type(value)(0))
    return model


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Fake tensors log the errors that we catch, and have no values to look at in a debugger."""
    with replaced(of_torch.fake_tensor_log, "disabled", True), replaced(sys, "breakpointhook", lambda *_, **__: None):
        yield
