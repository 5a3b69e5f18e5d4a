"""How many tokens a model takes, as its config says."""

from typing import Any, Literal

UNLIMITED = 2**30

#: These number their positions from after the padding token, and their kin have these words in their names.
_AFTER_PADDING = (
    *("roberta", "camembert", "mpnet", "longformer", "data2vec-text", "xmod", "ibert", "luke", "lilt"),
    *("layoutlmv3", "markuplm", "prophetnet"),
)
_NAMES = {
    "encoder": ("max_position_embeddings", "max_encoder_position_embeddings", "max_seq_len", "max_target_positions"),
    "decoder": ("max_target_positions", "max_decoder_position_embeddings", "max_position_embeddings", "max_seq_len"),
}


def most(config: Any, side: Literal["encoder", "decoder"]) -> int:
    """The tokens of one sequence. A model that has only one side takes as many on both."""
    config = getattr(config, side) if config.model_type == "encoder-decoder" else config.get_text_config()
    stated = next(filter(None, (getattr(config, name, None) for name in _NAMES[side])), 0)
    if (padding := unnumbered(config)) is not None:
        stated -= padding + 1 + (config.model_type == "prophetnet")  # which also looks one position ahead
    return stated if stated > 0 else UNLIMITED


def unnumbered(config: Any) -> int | None:
    """The padding token of a model that numbers its positions from after it."""
    config = config.get_text_config()
    is_esm = config.model_type == "esm" and config.position_embedding_type == "absolute"
    return config.pad_token_id if is_esm or any(name in config.model_type for name in _AFTER_PADDING) else None
