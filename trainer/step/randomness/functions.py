"""torch's random functions, written with keys.

Each takes a `Source` of keys and then the arguments of the function that it stands for. It returns None to leave the
call to torch: if that draws nothing, or if the source has no key for it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samestep.compat import of_torch
from samestep.data.generators import keeping
from samestep.trainer.step.randomness.attention import Dropping, attention, scores_shape
from samestep.trainer.step.randomness.keys import Key, dropout, kept

_SELU_FLOOR = 1.7580993408473766  # minus the least value of SELU, which alpha dropout sets


class Source(Protocol):
    muted: bool
    on_gpu: bool

    def key(self, kind: str, shape: Sequence[int], generator: torch.Generator | None = None) -> Key | None: ...


def _dropout(source: Source, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    return _dropped(source, input, p, training, inplace=inplace)


def _dropout_key(source: Source, input: Tensor, p: float, train: bool, channels: bool) -> Key | None:
    shape = (*input.shape[:2], *[1] * (input.ndim - 2)) if channels else input.shape
    return source.key("dropout", shape) if train and 0 < p < 1 else None


def _dropped(
    source: Source, input: Tensor, p: float, train: bool, *, inplace: bool = False, channels: bool = False
) -> Any:
    if not (key := _dropout_key(source, input, p, train, channels)):
        return None
    output = input.clone() if source.muted else dropout(input, key.factors(input.device), p).view(input.shape)
    return input.copy_(output) if inplace else output


def _alpha_dropped(
    source: Source, input: Tensor, p: float, train: bool, *, inplace: bool = False, channels: bool = False
) -> Any:
    if not (key := _dropout_key(source, input, p, train, channels)):
        return None
    mask = 1 if source.muted else kept(key.factors(input.device), p, input.dtype)
    output = (input * mask + _SELU_FLOOR * (mask - 1 + p)) * ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    return input.copy_(output) if inplace else output


def _attention(
    source: Source,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if not 0 < dropout_p < 1 or not (drawn := source.key("dropout", scores_shape(query, key))):
        return None
    if source.muted:
        options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    dropping = Dropping(drawn.factors(query.device), dropout_p, source.on_gpu)
    return attention(dropping, query, key, value, attn_mask, is_causal, scale)


def _fill(kind: str, values: Callable[..., Tensor]) -> Callable[..., Any]:
    """The keyed form of a method such as `uniform_`.

    `values` takes the key and the tensor, and then the method's arguments.
    """

    def filled(source: Source, tensor: Tensor, *arguments: Any, generator: Any = None, **options: Any) -> Any:
        if tensor.is_complex() or not (key := source.key(kind, tensor.shape, generator)):
            return None
        return tensor.copy_(values(key, tensor, *arguments, **options).reshape(tensor.shape))

    return filled


def _uniform_values(key: Key, like: Tensor, low: float = 0.0, high: float = 1.0, **named: float) -> Tensor:
    low, high = named.get("from", low), named.get("to", high)
    below_one = key.uniform(like.device).clamp_(max=1 - torch.finfo(like.dtype).eps / 2)  # or it may round up to 1
    return below_one * (high - low) + low


def _normal_values(key: Key, like: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    return (key.uniform(like.device) * 2 - 1).erfinv_().mul_(2**0.5).reshape(like.shape) * std + mean  # type: ignore[no-any-return]


def _whole_values(key: Key, like: Tensor, low: int = 0, to: int | None = None) -> Tensor:
    if to is None:
        low, to = 0, low or _count_of_whole_numbers(like.dtype)
    return key.bits(like.device) % (to - low) + low


def _count_of_whole_numbers(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return int(2 / torch.finfo(dtype).eps) + 1
    return 2 if dtype == torch.bool else min(torch.iinfo(dtype).max + 1, 2**62)


_uniform = _fill("uniform", _uniform_values)
_normal = _fill("normal", _normal_values)
_whole = _fill("whole", _whole_values)
_coins = _fill("coin", lambda key, like, p=0.5: key.uniform(like.device).reshape(like.shape) < p)
_exponential = _fill("exponential", lambda key, like, lambd=1.0: -key.uniform(like.device).log() / lambd)


def _made(
    fill: Callable[..., Any], source: Source, make: Callable[..., Tensor], *arguments: Any, **options: Any
) -> Any:
    """The keyed form of a function that returns a new tensor.

    `make` is `torch.empty` or `torch.empty_like`, with its shape.
    """
    generator, needs_gradient = options.pop("generator", None), options.pop("requires_grad", False)
    tensor = fill(source, make(**options), *arguments, generator=generator)
    return None if tensor is None else tensor.requires_grad_(needs_gradient)


def _sized(fill: Callable[..., Any], source: Source, *size: Any, **options: Any) -> Any:
    return _made(fill, source, partial(torch.empty, *size), **options)


def _like(fill: Callable[..., Any], source: Source, input: Tensor, **options: Any) -> Any:
    return _made(fill, source, partial(torch.empty_like, input), **options)


def _randint(source: Source, *given: Any, **options: Any) -> Any:
    *bounds, size = *given, *(options.pop(name) for name in ("low", "high", "size") if name in options)
    dtype = options.pop("dtype", None) or torch.int64
    return _made(_whole, source, partial(torch.empty, size, dtype=dtype), *bounds, **options)


def _randint_like(source: Source, input: Tensor, *given: Any, **options: Any) -> Any:
    bounds = *given, *(options.pop(name) for name in ("low", "high") if name in options)
    return _made(_whole, source, partial(torch.empty_like, input), *bounds, **options)


def _gaussian(source: Source, mean: Any = 0.0, std: Any = 1.0, size: Any = None, **options: Any) -> Any:
    make = partial(torch.empty, size) if size is not None else partial(torch.empty_like, mean + std)
    with torch.no_grad():
        return _made(_normal, source, make, mean, std, **options)


def _bernoulli(source: Source, input: Tensor, p: float | None = None, **options: Any) -> Any:
    return _made(_coins, source, partial(torch.empty_like, input), input if p is None else p, **options)


def spec_augment(
    source: Source,
    compute: Callable[..., Any],
    shape: tuple[int, int],
    mask_prob: float,
    mask_length: int,
    attention_mask: Tensor | None = None,
    min_masks: int = 0,
) -> Any:
    """The spans that transformers' speech models mask. Its own function chooses them, for each clip alone."""
    if not (key := source.key("spans", (shape[0], 1))):
        return None
    masks = np.zeros(shape, dtype=bool)
    lengths = [shape[1]] * shape[0] if attention_mask is None else attention_mask.sum(-1).tolist()
    with keeping([np.random]):
        for mask, length, seed in zip(masks, map(int, lengths), key.seeds(), strict=True):
            if length >= mask_length and not source.muted:
                np.random.seed(seed)
                mask[:length] = compute((1, length), mask_prob, mask_length, min_masks=min_masks)[0]
    return masks


KEYED: dict[Any, Callable[..., Any]] = {
    F.dropout: _dropout,
    torch.dropout: _dropped,
    torch.dropout_: partial(_dropped, inplace=True),
    torch.feature_dropout: partial(_dropped, channels=True),
    torch.feature_dropout_: partial(_dropped, channels=True, inplace=True),
    torch.alpha_dropout: _alpha_dropped,
    torch.alpha_dropout_: partial(_alpha_dropped, inplace=True),
    torch.feature_alpha_dropout: partial(_alpha_dropped, channels=True),
    torch.feature_alpha_dropout_: partial(_alpha_dropped, channels=True, inplace=True),
    F.scaled_dot_product_attention: _attention,
    torch.rand: partial(_sized, _uniform),
    torch.rand_like: partial(_like, _uniform),
    Tensor.uniform_: _uniform,
    torch.randn: partial(_sized, _normal),
    torch.randn_like: partial(_like, _normal),
    torch.normal: _gaussian,
    Tensor.normal_: _normal,
    torch.randint: _randint,
    torch.randint_like: _randint_like,
    Tensor.random_: _whole,
    torch.bernoulli: _bernoulli,
    Tensor.bernoulli: _bernoulli,
    Tensor.bernoulli_: _coins,
    Tensor.exponential_: _exponential,
}
#: These do not draw each element by itself, so they cannot be keyed by example. A draw without rows can be seeded.
SEEDED = {
    *(torch.randperm, torch.multinomial, Tensor.multinomial, torch.poisson, torch.binomial),
    *(*of_torch.SAMPLERS, Tensor.cauchy_, Tensor.geometric_, Tensor.log_normal_),
}
#: These are written in Python, and what they call may draw.
COMPOSITE = {
    *(F.dropout1d, F.dropout2d, F.dropout3d, F.alpha_dropout, F.feature_alpha_dropout),
    *(F.multi_head_attention_forward, F.gumbel_softmax),
}
