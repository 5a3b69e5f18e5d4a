"""Running CTC models so that a clip's output does not depend on its neighbours."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from samestep.configs.errors import Refusal


def takes_padding(config: Any) -> bool:
    """Other kinds leak padding through convolutions or batch norm, and get one clip at a time."""
    plain = not getattr(config, "add_adapter", False) and not getattr(config, "conv_pos_batch_norm", False)
    return plain and config.model_type in ("wav2vec2", "hubert", "wavlm", "unispeech", "unispeech-sat")


def frames_of(model: nn.Module, inputs: int) -> int:
    """How many frames the model makes of `inputs` samples or feature vectors."""
    for module in model.modules():
        for name in ("_get_feat_extract_output_lengths", "_get_subsampling_output_length"):
            if hasattr(module, name):
                return int(getattr(module, name)(torch.tensor([inputs])))
    raise Refusal(f"{type(model).__name__} does not say how many frames it makes of a clip, so CTC cannot be checked.")


def logits_of(model: Any, inputs: dict[str, Tensor], samples: list[int], frames: list[int]) -> Tensor:
    config = model.config
    if takes_padding(config) and config.feat_extract_norm == "group":
        first = model.base_model.feature_extractor.conv_layers[0]
        lengths = [(count - first.conv.kernel_size[0]) // first.conv.stride[0] + 1 for count in samples]
        # It stays until the next batch, because recomputation runs this layer again during backward.
        first.layer_norm.forward = partial(_norm_each, first.layer_norm, lengths)
    if not getattr(config, "apply_spec_augment", False) or max(frames) > config.mask_time_length:
        return model(**inputs).logits  # type: ignore[no-any-return]
    config.apply_spec_augment = False  # it raises an error on a batch that is shorter than one mask
    try:
        return model(**inputs).logits  # type: ignore[no-any-return]
    finally:
        config.apply_spec_augment = True


def _norm_each(norm: nn.GroupNorm, lengths: list[int], hidden: Tensor) -> Tensor:
    """Group norm averages over time, so it must not see the padding."""
    width, plain = hidden.shape[-1], partial(nn.GroupNorm.forward, norm)
    if min(lengths) == width:
        return plain(hidden)
    clips = zip(hidden.split(1), lengths, strict=True)
    return torch.cat([F.pad(plain(clip[..., :length]), (0, width - length)) for clip, length in clips])
