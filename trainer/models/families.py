"""How many tokens a model takes, as its config says."""

from functools import partial
from typing import Any, Literal

from samestep.configs import Refusal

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


_FAMILY = "nllb-moe"
_NO_LIMIT = 10**9  # tokens: more than any pass holds


def check(config: Any, together: int | None) -> None:
    """The few short rows of the check before step 1 would not fill an expert."""
    if config.model_type == _FAMILY and config.expert_capacity < _NO_LIMIT and not together:
        raise Refusal(
            f"The step would depend on how the batch is cut. In training, the experts of {_FAMILY} models drop the "
            f"tokens of a pass that exceed their capacity. Set model.config.expert_capacity={_NO_LIMIT} in a new run "
            "to drop none, or batch.together=N, so that each pass holds the same N rows on any machine."
        )


def keep(model: Any) -> None:
    """A router overwrites its capacity in every eval pass, and would go on training with that one."""
    if model.config.model_type == _FAMILY:
        for router in (module for module in model.modules() if hasattr(module, "expert_capacity")):
            router.register_forward_hook(partial(_restore, router.expert_capacity))


def _restore(capacity: int, router: Any, *_: Any) -> None:
    router.expert_capacity = capacity
