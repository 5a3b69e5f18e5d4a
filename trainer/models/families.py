"""What sets some families of models apart, where neither their config nor a check before step 1 would show it."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from samestep.configs import Refusal

UNLIMITED = 2**30  # tokens
_NO_CAPACITY = 10**9  # tokens: more than any pass holds


@dataclass(frozen=True)
class Quirks:
    overflows_fp16: bool = False
    positions_after_padding: bool = False  # positions are numbered from after the padding token's id
    looks_ahead: int = 0  # by so many positions, which a row cannot use
    classifies_from: Literal["first", "last"] | None = None  # the only position that a sequence classifier reads
    config_while_training: Mapping[str, Any] = field(default_factory=dict)
    has_expert_capacity: bool = False  # its experts drop the tokens of a pass that exceed it
    needs_own_attention: bool = False  # it computes something else under another name than transformers' own
    reads_its_mask: bool = False  # outside its attention function too, so attention cannot go in tiles
    bypasses_out_proj: bool = False  # its kernels take that layer's weight, and so would skip an adapter
    pads_audio: bool = False  # a clip's output need not depend on its padding
    masks_padding: bool = False  # its SpecAugment would mask a clip's padding too
    starts_with_language: bool = False  # its decoder is given the language's tag first
    hides_decoder: bool = False  # it has one, even where a checkpoint's config says that it has none


#: By a pattern of the whole `model_type`. A family has the quirks of all rows that match.
_TABLE: dict[str, dict[str, Any]] = {
    ".*((?<!speech)t5|gemma|switch_transformers|pegasus|pix2struct).*": {"overflows_fp16": True},
    ".*(roberta|camembert|mpnet|longformer|data2vec-text|xmod|ibert|luke|lilt|layoutlmv3|markuplm|prophetnet).*": {
        "positions_after_padding": True
    },
    "prophetnet": {"looks_ahead": 1},
    "bert|roberta|xlm-roberta|camembert|electra|distilbert": {"classifies_from": "first"},
    "xlnet": {"classifies_from": "last"},
    # In eval mode it rescales its weights, which a checkpoint would then hold, and overwrites its state in place.
    "rwkv": {"config_while_training": {"rescale_every": 0, "use_cache": False}},
    # Its cache lives in its layers, where a block's second run would find the first one's.
    "recurrent_gemma": {"config_while_training": {"use_cache": False}},
    "nllb-moe": {"has_expert_capacity": True},
    "minimax_m3.*": {"needs_own_attention": True},
    "deepseek_v4|doge|git|inkling2.*": {"reads_its_mask": True},
    "falcon_h1|falcon_mamba|mamba|mamba2|nemotron_h": {"bypasses_out_proj": True},
    "wav2vec2|hubert|wavlm|unispeech|unispeech-sat": {"pads_audio": True},
    "hubert": {"masks_padding": True},
    "mbart|plbart": {"starts_with_language": True},
    ".*t5.*": {"hides_decoder": True},
}
_POSITION_KEYS = {
    "encoder": ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len", "max_target_positions"),
    "decoder": ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len"),
}


def quirks(config: Any) -> Quirks:
    """The quirks of the family that a config of transformers names."""
    return _of_family(str(getattr(config, "model_type", "")))


@functools.cache
def _of_family(name: str) -> Quirks:
    rows = [row for pattern, row in _TABLE.items() if re.fullmatch(pattern, name)]
    return Quirks(**{key: value for row in rows for key, value in row.items()})


def overflows_fp16(config: Any) -> bool:
    """Whether the model does, or a part of it such as its language model."""
    parts = [config, *(getattr(config, name, None) for name in getattr(config, "sub_configs", ()))]
    return any(quirks(part).overflows_fp16 for part in parts)


def max_positions(config: Any, side: Literal["encoder", "decoder"]) -> int:
    """The most tokens in one sequence. A model that has only one side takes as many on both."""
    config = getattr(config, side) if config.model_type == "encoder-decoder" else config.get_text_config()
    stated = next(filter(None, (getattr(config, name, None) for name in _POSITION_KEYS[side])), 0)
    if (padding := unnumbered(config)) is not None:
        stated -= padding + 1 + quirks(config).looks_ahead
    return stated if stated > 0 else UNLIMITED


def rope_switch(config: Any) -> int:
    """The most tokens in a pass before LongRoPE changes its frequencies, for all of them."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return int(rope["original_max_position_embeddings"]) if rope.get("rope_type") == "longrope" else UNLIMITED


def steady_positions(config: Any) -> int:
    """The most tokens with which a decoder treats each as it would in a shorter pass."""
    return min(rope_switch(config), max_positions(config, "decoder"))


def unnumbered(config: Any) -> int | None:
    """The padding token of a model that numbers its positions from after it."""
    config = config.get_text_config()
    is_esm = config.model_type == "esm" and config.position_embedding_type == "absolute"
    return config.pad_token_id if is_esm or quirks(config).positions_after_padding else None


def check_expert_capacity(config: Any, together: int | None) -> None:
    """The few short rows of the check before step 1 would not fill an expert."""
    if quirks(config).has_expert_capacity and config.expert_capacity < _NO_CAPACITY and not together:
        raise Refusal(
            f"The step would depend on how the batch is cut. In training, the experts of {config.model_type} models "
            f"drop the tokens of a pass that exceed their capacity. Set model.config.expert_capacity={_NO_CAPACITY} "
            "in a new run to drop none, or batch.together=N, so that each pass holds the same N rows on any machine."
        )


def ready_for_training(model: Any) -> None:
    model.config.update(quirks(model.config).config_while_training)
    if quirks(model.config).has_expert_capacity:  # a router overwrites it in every eval pass
        for router in model.modules():
            if capacity := getattr(router, "expert_capacity", None):
                router.register_forward_hook(lambda own, *_, before=capacity: setattr(own, "expert_capacity", before))


def with_layerdrop(model: Any) -> set[str]:
    """The names of the stacks that draw once for each of their layers, to skip it."""
    stacks = ((name, part) for name, part in model.named_modules() if "layers" in dict(part.named_children()))
    return {name for name, part in stacks if any(hasattr(it, "layerdrop") for it in (part, vars(part).get("config")))}
