"""Cross-entropy over target tokens. The logits of tokens x vocabulary never exist.

The model runs with its last projection cut down to one position. Only the positions that have a target
are then projected, a chunk at a time, and each chunk's gradient is taken while its logits are at hand.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from samestep.compat.of_torch import is_fake, tree_leaves, tree_map_only
from samestep.trainer.models.packed import end_to_end
from samestep.trainer.step import context, devices
from samestep.trainer.step.parallel.tiles import MOST_TILES
from samestep.trainer.step.passes import running
from samestep.trainer.step.precision import is_sliced

IGNORE = -100
_CHUNKS, _AMPLE = 8, 2048  # in a pass, and tokens in one
_LEAST_TILE = 256  # tokens

Finish = Callable[[Tensor], Tensor]  # from a projection's output to the model's logits


def token_targets(labels: Tensor) -> dict[str, Tensor]:
    """The positions at which padded `labels` have a target, and those targets.

    Found while collating, so the device never waits.
    """
    flat = labels.reshape(-1)
    at = (flat != IGNORE).nonzero()[:, 0]
    return {"at": at, "ids": flat[at]}


def token_loss(model: Any, inputs: dict[str, Any], targets: dict[str, Tensor]) -> Tensor:
    """The sum over targets."""
    own, targets = _own_targets(inputs, targets)
    head, hidden, finish, finish_learns = _before_projection(model, inputs, targets)
    step = _chunk_size(hidden)
    if hasattr(head, "base_layer"):  # it has an adapter
        loss = -_recomputed(head, hidden, targets["ids"], finish, step).sum()
    elif finish_learns or not _is_one_product(head, hidden):
        loss = _cross_entropy(finish, head(hidden), targets["ids"])
    else:
        loss = _in_chunks(head, hidden, targets["ids"], finish, step, "sum")
    return loss if own is None else context.summed(loss, inputs["packing"].slice)


def token_log_probs(model: Any, inputs: dict[str, Any], targets: dict[str, Tensor]) -> Tensor:
    """The log-probability of each target.

    Their weights in the loss come later, so an output layer that trains projects twice.
    """
    count, (own, targets) = len(targets["at"]), _own_targets(inputs, targets)
    head, hidden, finish, finish_learns = _before_projection(model, inputs, targets)
    step = _chunk_size(hidden)
    if _is_one_product(head, hidden) and not (finish_learns or any(p.requires_grad for p in head.parameters())):
        each = -_in_chunks(head, hidden, targets["ids"], finish, step, "none")
    else:
        each = _recomputed(head, hidden, targets["ids"], finish, step)
    if own is None:
        return each
    return context.summed(each.new_zeros(count).index_copy(0, own, each), inputs["packing"].slice)


def _own_targets(inputs: dict[str, Any], targets: dict[str, Tensor]) -> tuple[Tensor | None, dict[str, Tensor]]:
    """Which of the targets are this rank's, if the pass is split, and those, by their places among its tokens."""
    if not (packing := inputs.get("packing")):
        return None, targets
    at = packing.places.flatten().index_select(0, targets["at"])
    if not packing.slice:
        return None, targets | {"at": at}
    tokens = packing.slice.of(len(packing.origins))
    if is_fake(at):  # the memory trace takes the most that a slice may have
        own = torch.arange(min(len(at), len(tokens)))
    else:
        own = ((tokens.start <= at) & (at < tokens.stop)).nonzero()[:, 0]
    return own, {"at": at[own] - tokens.start, "ids": targets["ids"][own]}


def _recomputed(head: Any, hidden: Tensor, ids: Tensor, finish: Finish, step: int) -> Tensor:
    """The log-probabilities, by chunks that are projected again in the backward pass."""

    def of_chunk(states: Tensor, ids: Tensor) -> Tensor:
        return -_cross_entropy(finish, head(states), ids, "none")

    chunks = zip(hidden.split(step), ids.split(step), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


def _before_projection(
    model: Any, inputs: dict[str, Any], targets: dict[str, Tensor]
) -> tuple[Any, Tensor, Finish, bool]:
    """The output layer, its input at the targets, what follows it, and whether that has a trained parameter."""
    head, tail, states = model.get_output_embeddings(), _Tail(), []
    at, packing = targets["at"], inputs.get("packing")
    inputs = end_to_end(model, inputs) if packing else inputs

    def take_states(_: Any, arguments: tuple[Tensor, ...]) -> Tensor:
        states.append(arguments[0].flatten(0, 1).index_select(0, at))
        return arguments[0][:1, :1]

    with contextlib.ExitStack() as stack:
        if packing and packing.slice:
            tokens = packing.slice.of(len(packing.origins))
            stack.enter_context(running().draws.on_tokens(tokens.start, len(tokens), len(packing.origins)))
        stack.enter_context(head.register_forward_pre_hook(take_states))
        stack.enter_context(head.register_forward_hook(lambda _, __, output: stack.enter_context(tail).follow(output)))
        logits = model(**inputs, use_cache=False).logits
    (hidden,) = states
    return head, hidden, tail.finish_of(logits), tail.learns


def _is_one_product(head: Any, hidden: Tensor) -> bool:
    return type(head) is nn.Linear and (not is_sliced(head) or torch.is_autocast_enabled(hidden.device.type))


def _in_chunks(head: nn.Linear, hidden: Tensor, ids: Tensor, finish: Finish, step: int, reduction: str) -> Tensor:
    arguments = hidden, head.weight, head.bias, ids, finish, step, reduction, torch.is_grad_enabled()
    return _Chunked.apply(*arguments)  # type: ignore[no-any-return, no-untyped-call]


def _chunk_size(hidden: Tensor) -> int:
    """A chunk's logits are at most a quarter of the size of the output layer's weights."""
    size = hidden.shape[1] // 4
    if running().micro.tiled:
        size = min(size, max(len(hidden) // MOST_TILES, _LEAST_TILE))
    return max(size, 16)


def _cross_entropy(finish: Finish, projected: Tensor, ids: Tensor, reduction: str = "sum") -> Tensor:
    return F.cross_entropy(finish(projected[None]).squeeze(0).float(), ids, reduction=reduction)


class _Tail(TorchFunctionMode):
    """Notes what a model does after its projection, such as scaling or soft-capping, to do it to every chunk."""

    def __init__(self) -> None:
        super().__init__()
        self.learns = False  # a trained parameter takes part
        self._finishes: dict[int, tuple[Tensor, Finish]] = {}

    def follow(self, projected: Tensor) -> None:
        self._finishes[id(projected)] = projected, lambda chunk: chunk

    def finish_of(self, tensor: Tensor) -> Finish:
        return self._finishes[id(tensor)][1]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        changed = args[0] if func is Tensor.__setitem__ else result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        known = {id(tensor): self.finish_of(tensor) for tensor in tensors if id(tensor) in self._finishes}
        if not known or not isinstance(changed, Tensor):
            return result
        self.learns |= any(tensor.requires_grad and id(tensor) not in known for tensor in tensors)

        def again(chunk: Tensor) -> Tensor:
            def substitute(tensor: Tensor) -> Tensor:
                found = known[id(tensor)](chunk) if id(tensor) in known else tensor
                return found.clone() if tensor is changed else found  # it is about to change in place

            new_args, new_kwargs = tree_map_only(Tensor, substitute, (args, kwargs or {}))
            output = func(*new_args, **new_kwargs)
            return new_args[0] if output is None else output  # type: ignore[no-any-return]

        self._finishes[id(changed)] = changed, again
        return result


class _Chunked(torch.autograd.Function):
    """Without a reduction, only `hidden` may need a gradient: each of its rows is scaled by its own target's weight."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        ids: Tensor,
        finish: Finish,
        step: int,
        reduction: str,
        training: bool,
    ) -> Tensor:
        inputs = zip((hidden, weight, bias), ctx.needs_input_grad, strict=False)
        wanted = (x if needed and training else None for x, needed in inputs)
        ctx.gradients = [None if x is None else torch.zeros_like(x, dtype=torch.float32) for x in wanted]
        d_hidden, d_weight, d_bias = ctx.gradients
        losses, ctx.factor = hidden.new_zeros(len(ids), dtype=torch.float32), running().loss_factor
        if torch.is_autocast_enabled(weight.device.type):  # once, where autocast would cast for every product
            dtype = torch.get_autocast_dtype(weight.device.type)
            hidden, weight = hidden.to(dtype), weight.to(dtype)
        # In half precision, a small chunk's products take less time than rewriting `d_weight` does.
        if d_weight is not None and weight.dtype != d_weight.dtype:
            step = max(step, min(len(ids) // _CHUNKS, _AMPLE))
        count = min(len(ids), step) if is_fake(hidden) else len(ids)  # the memory trace needs to see only one
        for chunk in (slice(start, start + step) for start in range(0, count, step)):
            projected = F.linear(hidden[chunk], weight, bias).requires_grad_(training)
            with torch.set_grad_enabled(training):
                loss = _cross_entropy(finish, projected, ids[chunk], "none")
            losses[chunk] = loss
            if not training:
                continue
            (slope,) = torch.autograd.grad(loss, projected, torch.full_like(loss, ctx.factor))
            if d_hidden is not None:
                d_hidden[chunk] = slope @ weight
            if d_weight is not None:
                devices.add_product(d_weight, slope.T, hidden[chunk])
            if d_bias is not None:
                d_bias += slope.sum(dim=0)
            del projected, slope
        return losses.sum() if reduction == "sum" else losses

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients, weight = ctx.gradients, None, weight[..., None] / ctx.factor
        return *(None if gradient is None else gradient.mul_(weight) for gradient in gradients), *[None] * 5
