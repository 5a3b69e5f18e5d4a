"""Batch norm with the statistics of the whole global batch. Each rank takes one pass, and they add up at each layer."""

import zlib
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.compat import of_torch
from samestep.trainer.step.interception import Interception, calling_module
from samestep.trainer.step.mesh import Mesh
from samestep.trainer.step.passes import running

#: For a step that is too large for one pass on each rank.
CHOICES = (
    "batch.together=N, for statistics over the same N rows on any machine, "
    "or model.batch_norm=frozen, for the stored ones"
)


def batch_norms(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, of_torch.BatchNorm)]


def unsynchronise(model: nn.Module) -> None:
    """The exchange of a SyncBatchNorm needs GPUs, and would count filler."""
    for norm in batch_norms(model):
        if type(norm) is nn.SyncBatchNorm:
            norm.__class__ = of_torch.AnyBatchNorm  # type: ignore[assignment]


class _Normalising(Interception):
    watches = (F.batch_norm,)

    def intercept(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        return self.normalised(*args, **kwargs) if kwargs["training"] else func(*args, **kwargs)

    def normalised(self, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError


class BatchNorm(_Normalising):
    """Batch norm during one pass.

    If its traits say so, the statistics are those of all ranks' passes, without their filler.
    """

    def __init__(self, mesh: Mesh, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self._mesh, self._names = mesh, names
        self._is_in_step = mesh.data_axis.size > 1 and running().micro.traits.batch_norm == "step"  # with other ranks
        self._has_finished = False
        self.unforeseen = False  # the checks have not seen it train, or the ranks' rows have gone different ways

    def finish(self) -> None:
        """End the forward pass."""
        self._meet_at(None)
        self._has_finished = True

    def _meet_at(self, layer: tuple[str, int] | None) -> None:
        """Rows may skip a layer. Ranks that then went on exchanging would hang, or add up different layers."""
        if self._is_in_step and not self._has_finished:
            codes = torch.tensor([code := zlib.crc32(repr(layer).encode()), -code], device="cpu")
            dist.all_reduce(codes, dist.ReduceOp.MAX, self._mesh.layer_group)
            if codes.sum():
                self._is_in_step, self.unforeseen = False, True

    def add_up(self, sums: Tensor) -> Tensor:
        total = sums.clone(memory_format=torch.contiguous_format)
        if self._is_in_step:
            dist.all_reduce(total, group=self._mesh.layer_group)
        return total

    def normalised(
        self, states: Tensor, running_mean: Tensor | None, running_var: Tensor | None, **given: Any
    ) -> Tensor:
        micro, count = running().micro, states.numel() // states.shape[1]
        self.unforeseen |= not (micro.traits.batch_norm or micro.traits.together)
        if is_shared := micro.traits.batch_norm == "step" and self._mesh.data_axis.size > 1:
            self._meet_at((calling_module(self._names), states.shape[1]))
        if count > 1 and not is_shared:
            return F.batch_norm(states, running_mean, running_var, **given)
        mean, var = (moment.double() for moment in _Moments.apply(states))  # type: ignore[no-untyped-call]
        sums = torch.stack([torch.ones_like(mean), mean, var + mean.square()]) * count
        if is_shared:
            sums = _Total.apply(sums * (not micro.filler), self)  # type: ignore[no-untyped-call]
        total, mean = sums[0].detach(), sums[1] / sums[0]
        var = (sums[2] / total - mean.square()).clamp(min=0)
        if running_mean is not None and running_var is not None:
            # One value has no variance. torch would raise an error, as for an epoch's last batch of one row.
            unbiased = torch.where(total > 1, var * total / (total - 1), running_var)
            for stored, new in (running_mean, mean), (running_var, unbiased):
                stored.data.lerp_(new.detach().to(stored.dtype), given["momentum"])
        return _normalised(states, mean, var, given["weight"], given["bias"], given["eps"])


class FixedBatchNorm(_Normalising):
    """Batch norm during the checks.

    Each layer keeps the statistics of the first rows that it sees, so no row influences another.
    """

    def __init__(self, names: Mapping[nn.Module, str]) -> None:
        super().__init__()
        self.values = Counter[str]()  # that each layer has been given, for each channel
        self._names, self._moments = names, dict[tuple[str, int], tuple[Tensor, Tensor]]()

    def take(self) -> Counter[str]:
        """The `values` since the last call."""
        values, self.values = self.values, Counter()
        return values

    def normalised(self, states: Tensor, *_: Any, **given: Any) -> Tensor:
        name, count = calling_module(self._names), states.numel() // states.shape[1]
        self.values[name] += count
        if (layer := (name, states.shape[1])) not in self._moments:
            mean, var = (moment.nan_to_num(0, 0, 0) for moment in _moments(states.detach()))
            # A few rows may be nearly alike in some channel, and dividing by that would amplify rounding.
            self._moments[layer] = mean, var + var.mean() / 10 + (count == 1)
        return _normalised(states, *self._moments[layer], given["weight"], given["bias"], given["eps"])


def _normalised(states: Tensor, mean: Tensor, var: Tensor, weight: Any, bias: Any, eps: float) -> Tensor:
    """The input, normalised by torch's fused kernel, which takes the statistics for constants.

    Scale and shift carry their gradients.
    """
    dtype = torch.promote_types(states.dtype, torch.float32)
    inverse, fixed_mean, fixed_var = (var + eps).rsqrt(), mean.detach(), var.detach()
    weight, bias = 1 if weight is None else weight, 0 if bias is None else bias
    scale, shift = weight * inverse / inverse.detach(), bias - weight * inverse * (mean - fixed_mean)
    return F.batch_norm(states, fixed_mean.to(dtype), fixed_var.to(dtype), scale.to(dtype), shift.to(dtype), eps=eps)


def _moments(states: Tensor) -> tuple[Tensor, Tensor]:
    return torch.batch_norm_update_stats(states.to(torch.promote_types(states.dtype, torch.float32)), None, None, 0.0)


class _Moments(torch.autograd.Function):
    """Each channel's mean and variance, in fp32. It keeps no fp32 copy of its input."""

    @staticmethod
    def forward(ctx: Any, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, var = _moments(states)
        ctx.save_for_backward(states, mean)
        return mean, var

    @staticmethod
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> Tensor:
        states, mean = ctx.saved_tensors
        count, shape = states.numel() // states.shape[1], (-1, *[1] * (states.ndim - 2))
        return torch.addcmul((d_mean / count).view(shape), states - mean.view(shape), (2 * d_var / count).view(shape))


class _Total(torch.autograd.Function):
    """The sum over ranks. Every rank's loss depends on it, so its gradient is a sum over ranks too."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, norm: BatchNorm) -> Tensor:
        ctx.norm = norm
        return norm.add_up(own)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Total.apply(gradient, ctx.norm), None  # type: ignore[no-untyped-call]
