"""The attention functions that samestep registers with transformers, and which of them a pass goes through.

All compute what the model's own function does, with the model's own masks. One takes padded rows, one takes those in
tiles of queries, and one takes packed rows, which it keeps apart.
"""

import copy
import inspect
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from samestep.compat import of_transformers
from samestep.compat.of_torch import is_fake
from samestep.data.batches import as_collated
from samestep.data.packing import Packing
from samestep.data.sources.examples import Ints
from samestep.trainer.models import packed_t5, query_tiles, varlen, windows
from samestep.trainer.models.families import quirks
from samestep.trainer.models.layout import Layout, Pattern, Window
from samestep.trainer.step import context, devices
from samestep.trainer.step.context import Heads
from samestep.trainer.step.parallel.tiles import is_tiled
from samestep.trainer.step.passes import running

_PADDED, _PACKED = "samestep", "samestep_packed"
_TILED = {"sdpa": "samestep_tiles", "eager": "samestep_tiles_of_scores"}  # by the model's own
_masks_on_host: dict[int, Tensor] = {}  # of the calls that are under way, by their model's config


def choose_for_each_pass(model: nn.Module) -> None:
    """Generation, unless it is in tiles, and unoptimised passes keep the model's own function."""
    parts = [part for part in model.modules() if isinstance(part, transformers.PreTrainedModel)]
    owns = {part: own for part in parts if (own := _own_attention(part))}
    is_t5 = packed_t5.allow_packing(model)
    for part in parts:
        has_unknown_decoder = getattr(part.config, "is_encoder_decoder", False) and not is_t5
        if owns.get(part) != "sdpa" or _has_convolution(part) or _has_linear_attention(part) or has_unknown_decoder:
            part.register_forward_pre_hook(_refuse_packed_rows, with_kwargs=True)
            if part in (model, getattr(model, "base_model", None)):
                vars(model)["refuses_packed_rows"] = True  # for the memory plan
        if part in owns:  # it may make the masks of the models within it
            within = {name: owns[inner] for name, inner in part.named_modules() if inner in owns}
            part.register_forward_pre_hook(partial(_choose, within), with_kwargs=True)
            part.register_forward_hook(_forget_mask, always_call=True)


def _own_attention(model: Any) -> str | None:
    """The name of its function, if one of these can stand in for that."""
    own = None if quirks(model.config).needs_own_attention else of_transformers.attention_of(model)
    return own if own == "sdpa" or (own == "eager" and _eager_attention(model)) else None


def _eager_attention(module: nn.Module) -> Any:
    return getattr(inspect.getmodule(type(module)), "eager_attention_forward", None)


def _has_convolution(module: nn.Module) -> bool:
    """Models within it aside, such as an audio tower. Recurrent layers have one too."""
    own = (child for child in module.children() if not isinstance(child, transformers.PreTrainedModel))
    return isinstance(module, nn.Conv1d) or any(map(_has_convolution, own))


def _has_linear_attention(model: Any) -> bool:
    return "linear_attention" in (getattr(model.config, "layer_types", None) or ())


def _refuse_packed_rows(model: Any, _: Any, inputs: dict[str, Any]) -> None:
    """A leak can be too faint on a few short rows for the check before step 1 to see it."""
    if "packing" in inputs:
        raise ValueError("the model mixes tokens outside the attention that keeps packed rows apart")


def _choose(owns: dict[str, str], model: Any, _: Any, inputs: dict[str, Any]) -> None:
    """The choice outlasts the call, because backward may run the blocks again."""
    # Evaluation, and a loss over the whole step, have passes without a graph.
    trains = model.training or torch.is_grad_enabled() or inputs.get("use_cache") is False
    for name, own in reversed(owns.items()):  # its own last, since those within it may share its config
        part = model.get_submodule(name)
        chosen = _PADDED if own == "sdpa" and trains and not running().micro.unoptimised else own
        if is_tiled() and not quirks(part.config).reads_its_mask:
            chosen = _TILED[own]
        of_transformers.set_attention(part, _PACKED if "packing" in inputs and not name else chosen)
    _forget_mask(model)
    masks = [given for key, given in inputs.items() if "mask" in key and given is not None]
    if len(masks) == 1 and masks[0] is inputs.get("attention_mask") and (mask := as_collated(masks[0])) is not None:
        _masks_on_host[id(model.config)] = mask


def _forget_mask(model: Any, *_: Any) -> None:
    _masks_on_host.pop(id(model.config), None)


def _padded_mask(**asked: Any) -> Any:
    """Flash attention takes no mask. To learn that none is needed, transformers would wait for the GPU."""
    if asked.get("attention_mask") is None or _sees_no_padding(asked):
        return sdpa_mask(**asked | {"attention_mask": None})
    if not devices.is_gpu(torch.device(asked["device"])):
        return sdpa_mask(**asked)
    is_worth_a_wait = asked.get("allow_is_causal_skip", True) and asked["batch_size"] == 1
    return sdpa_mask(**asked | {"allow_is_causal_skip": is_worth_a_wait, "allow_is_bidirectional_skip": False})


def _sees_no_padding(asked: dict[str, Any]) -> bool:
    """Whether no real token is known to. The memory trace has no values, and takes padding to be on the right."""
    given = asked["attention_mask"]
    if is_fake(given):
        return bool(asked["batch_size"] == 1 or asked.get("allow_is_causal_skip", True))
    mask = given if given.is_cpu else _masks_on_host.get(id(asked.get("config")))
    if mask is None or not mask.shape == given.shape == (asked["batch_size"], asked["q_length"]):
        return False
    is_real = mask.bool()
    is_on_the_right = asked.get("allow_is_causal_skip", True) and (is_real[:, :-1] >= is_real[:, 1:]).all()
    return bool(is_real.all() or is_on_the_right)


def _tiled_mask(**asked: Any) -> Pattern | None:
    """None where a fused kernel needs no mask, and so no tiles."""
    pattern, is_square = Pattern(**asked), asked["q_length"] == asked["kv_length"]
    is_unpadded = asked.get("attention_mask") is None or _sees_no_padding(asked)
    return None if is_square and is_unpadded and pattern.needs_no_mask(asked["kv_length"]) else pattern


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_in_tiles(
    is_eager: bool, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    own = partial(_eager_attention(module) if is_eager else sdpa_attention_forward, module, **options)
    if not isinstance(attention_mask, Pattern):
        return own(query, key, value, attention_mask)

    def attend(query: Tensor, key: Tensor, value: Tensor, seen: Tensor) -> Any:
        mask = torch.where(seen, query.new_zeros(()), torch.finfo(query.dtype).min) if is_eager else seen
        return own(query, key, value, mask)

    return query_tiles.attention(attend, query, key, value, attention_mask, bool(options.get("dropout"))), None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _attend_packed(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Pattern, **options: Any
) -> tuple[Tensor, None]:
    """It stays out of compiled graphs, which would each serve only one set of lengths."""
    packing: Packing = options.pop("packing")
    pattern, stated = attention_mask, options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if stated is None else stated
    if packing.saved and not (is_causal and pattern.is_causal):
        raise ValueError("only causal attention can share a prefix")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))  # tokens x heads x width
    window = pattern.window(packing.places.shape[1], is_causal)
    if not (own := packing.slice):
        return _of_whole_rows(module, Heads(query, key, value), packing, pattern, window, 0, options)[None], None
    count, heads = query.shape[1], context.by_heads(query, key, value, own, len(packing.origins))
    vars(module := copy.copy(module))["num_key_value_groups"] = heads.query.shape[1] // heads.key.shape[1]
    output = _of_whole_rows(module, heads, packing, pattern, window, own.rank * heads.query.shape[1], options)
    return context.by_tokens(output, own, count)[None], None


def _of_whole_rows(
    module: nn.Module, heads: Heads, packing: Packing, pattern: Pattern, window: Window | None, first: int, options: Any
) -> Tensor:
    """`first` is the number of the first of these heads. With `first_queries`, only rows' first outputs are right."""
    only_firsts = options.pop("first_queries", False) and not pattern.is_causal
    bias: Any = options.pop("position_bias") if "attended" in options else None  # see packed_t5.py
    attended = options.pop("attended", packing)
    if window and not options.get("dropout") and bias is None and varlen.serves(heads.query, heads.value, window):
        return varlen.attention(*heads, pattern.once(varlen.rows_of, packing), window, options.get("scaling"))

    def call(rows: Ints, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *starts: int) -> Tensor:
        with running().draws.attending(rows, first, *starts):
            return sdpa_attention_forward(module, query, key, value, mask, **options)[0]  # type: ignore[no-any-return]

    def attend(rows: Ints, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        if only_firsts and (mask is not None or pattern.needs_no_mask(key.shape[2])):
            output = call(rows, query[:, :, :1], key, value, None if mask is None else mask[:, :, :1])
            return output.expand(-1, query.shape[2], -1, -1)
        if window and mask is None and not pattern.needs_no_mask(key.shape[2]):
            return windows.in_blocks(partial(call, rows), query, key, value, window)
        return call(rows, query, key, value, mask)

    has_bias = bias is not None and attended is packing
    layout = pattern.once(Layout, packing, attended, pattern, bool(options.get("dropout")), bool(window), has_bias)
    parts = layout.queries(heads.query), layout.keys(heads.key), layout.keys(heads.value)
    masks: Any = layout.masks
    if has_bias:  # the layers share the bias, and so these
        masks = pattern.once(layout.biased_masks, bias.to(heads.query.dtype), pattern.is_causal)
    return layout.joined(list(map(attend, layout.rows, *parts, masks)))


transformers.AttentionInterface.register(_PADDED, sdpa_attention_forward)
transformers.AttentionMaskInterface.register(_PADDED, _padded_mask)
transformers.AttentionInterface.register(_PACKED, _attend_packed)
transformers.AttentionMaskInterface.register(_PACKED, Pattern)
transformers.AttentionInterface.register(_TILED["sdpa"], partial(_attend_in_tiles, False))
transformers.AttentionMaskInterface.register(_TILED["sdpa"], _tiled_mask)
transformers.AttentionInterface.register(_TILED["eager"], partial(_attend_in_tiles, True))
transformers.AttentionMaskInterface.register(_TILED["eager"], Pattern)
