"""The attention functions that samestep registers with transformers, and which of them a pass goes through.

Both compute what transformers' own `sdpa` does, with the model's own masks. One takes padded rows, and the other
packed ones, which it keeps apart.
"""

from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from samestep.data.packing import Packing
from samestep.trainer.step import devices
from samestep.trainer.step.passes import running
from samestep.trainer.tasks.huggingface import varlen
from samestep.trainer.tasks.huggingface.layout import Layout, Pattern

_PADDED, _PACKED = "samestep", "samestep_packed"


def choose_for_each_pass(model: nn.Module) -> None:
    """Generation and the plain path keep transformers' own function."""
    for part in model.modules():
        if not isinstance(part, transformers.PreTrainedModel):
            continue
        if not _is_open(part) or _has_convolution(part) or _has_linear_attention(part):
            part.register_forward_pre_hook(_refuse_packed_rows, with_kwargs=True)
        if _is_open(part):
            part.register_forward_pre_hook(_choose, with_kwargs=True)


def _is_open(model: Any) -> bool:
    if model.config.model_type.startswith("minimax_m3"):  # its attention is sparse only under transformers' own names
        return False
    return model.config._attn_implementation == "sdpa" and bool(model._can_set_attn_implementation())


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


def _choose(model: Any, _: Any, inputs: dict[str, Any]) -> None:
    """The choice outlasts the call, because backward may run the blocks again."""
    trains = model.training or torch.is_grad_enabled()  # a loss over the whole step begins with passes without a graph
    name = _PACKED if "packing" in inputs else _PADDED if trains and not running().micro.plain else "sdpa"
    model.config._attn_implementation = {"": name}  # under "", so that its parts keep their own


def _padded_mask(**asked: Any) -> Any:
    """To learn that no row is padded, transformers would wait for the GPU. That pays only for one long causal row."""
    if devices.is_gpu(torch.device(asked["device"])) and asked.get("attention_mask") is not None:
        asked["allow_is_causal_skip"] = asked.get("allow_is_causal_skip", True) and asked["batch_size"] == 1
        asked["allow_is_bidirectional_skip"] = False
    return sdpa_mask(**asked)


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
    if pattern.is_whole(packing, is_causal) and not options.get("dropout") and varlen.serves(query, value, is_causal):
        rows = pattern.once(varlen.rows_of, packing)
        return varlen.attention(query, key, value, rows, is_causal, options.get("scaling"))[None], None
    layout = pattern.once(Layout, packing, pattern, bool(options.get("dropout")))
    calls = zip(layout.queries(query), layout.keys(key), layout.keys(value), layout.masks, strict=True)
    outputs = []
    for attended, call in zip(layout.rows, calls, strict=True):
        with running().draws.attending(attended):
            outputs.append(sdpa_attention_forward(module, *call, **options)[0])
    return layout.joined(outputs)[None], None


transformers.AttentionInterface.register(_PADDED, sdpa_attention_forward)
transformers.AttentionMaskInterface.register(_PADDED, _padded_mask)
transformers.AttentionInterface.register(_PACKED, _attend_packed)
transformers.AttentionMaskInterface.register(_PACKED, Pattern)
