"""Running wav2vec2 and its kin so that a clip's output does not depend on its neighbours."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_outputs import Wav2Vec2BaseModelOutput

from samestep.compat import of_transformers
from samestep.compat.attributes import replaced
from samestep.tasks import Refusal, frozen_output, pad, quirks

_UNRELATED = (of_transformers.SOURCE, "vocab_size", "pad_token_id", "architectures")  # to what the encoder computes


def takes_padding(config: Any) -> bool:
    """Other kinds leak padding through convolutions or batch norm, and get one clip at a time."""
    plain = not getattr(config, "add_adapter", False) and not getattr(config, "conv_pos_batch_norm", False)
    return plain and quirks(config).pads_audio


def frames_of(model: nn.Module, inputs: int) -> int:
    """How many frames the model makes of `inputs` samples or feature vectors."""
    for module in model.modules():
        if count := of_transformers.frame_counter(module):
            return int(count(torch.tensor([inputs])))
    raise Refusal(f"{type(model).__name__} does not say how many frames it makes of a clip, so CTC cannot be checked.")


def logits_of(model: Any, batch: dict[str, Any], cache_encoder: bool | str) -> Tensor:
    """A frozen encoder, or else its frozen convolutions, runs once for each clip if `cache_encoder` allows."""
    encoder, arguments = model.base_model, (model, batch["inputs"], batch["samples"], batch["frames"])
    if not cache_encoder or not takes_padding(model.config):
        return padded_logits(*arguments)
    whole = _is_frozen(encoder) and (cache_encoder is True or not _is_random(model.config))
    part = encoder if whole else encoder.feature_extractor
    if not _is_frozen(part) or _is_sharded(part):
        with _steady(encoder) if whole else contextlib.nullcontext():
            return padded_logits(*arguments)

    def run(clip: Tensor) -> Tensor:
        _keep_norm_from_padding(model, [len(clip)])
        with _steady(part):
            return part(clip[None])[0][0] if whole else part(clip[None])[0].T  # type: ignore[no-any-return]

    settings = {key: value for key, value in model.config.to_dict().items() if key not in _UNRELATED}
    clips = zip(batch["names"], batch["inputs"]["input_values"], batch["samples"], strict=True)
    outputs = [frozen_output(part, settings, name, clip[:samples], run) for name, clip, samples in clips]
    padded = nn.utils.rnn.pad_sequence(outputs, batch_first=True)
    answer = Wav2Vec2BaseModelOutput(last_hidden_state=padded) if whole else padded.mT
    with replaced(part, "forward", lambda *_, **__: answer):
        return padded_logits(*arguments)


def _is_frozen(part: nn.Module) -> bool:
    return not any(parameter.requires_grad for parameter in part.parameters())


def _is_sharded(part: nn.Module) -> bool:
    """Then every rank has to run it for every micro-batch."""
    return any(hasattr(module, "reshard") for module in part.modules())


@contextlib.contextmanager
def _steady(part: nn.Module) -> Iterator[None]:
    """Run a part without dropout and masking."""
    training = part.training
    part.eval()
    try:
        yield
    finally:
        part.train(training)


def _is_random(config: Any) -> bool:
    """Whether the encoder drops or masks anything in training."""
    rates = ["hidden_dropout", "activation_dropout", "attention_dropout", "feat_proj_dropout", "layerdrop"]
    if getattr(config, "apply_spec_augment", True):
        rates += ["mask_time_prob", "mask_feature_prob"]
    return any(getattr(config, name, 0) for name in rates)


def padded_logits(model: Any, inputs: dict[str, Tensor], samples: list[int], frames: list[int]) -> Tensor:
    """The logits of clips that have so many samples and frames without their padding."""
    config = model.config
    _keep_norm_from_padding(model, samples)
    with contextlib.ExitStack() as stack:
        # Under run.randomness=by_pass, masking raises an error on a batch that is shorter than one mask.
        if getattr(config, "apply_spec_augment", False) and max(frames) < config.mask_time_length:
            stack.enter_context(replaced(config, "mask_time_prob", 0.0))
        if quirks(config).masks_padding:
            is_real = torch.arange(max(frames)) < torch.tensor(frames)[:, None]
            stack.enter_context(of_transformers.masking_only(model.base_model, is_real))
        return model(**inputs).logits  # type: ignore[no-any-return]


def _keep_norm_from_padding(model: Any, samples: list[int]) -> None:
    if takes_padding(model.config) and model.config.feat_extract_norm == "group":
        first = model.base_model.feature_extractor.conv_layers[0]
        lengths = [(count - first.conv.kernel_size[0]) // first.conv.stride[0] + 1 for count in samples]
        # It stays until the next batch, because recomputation runs this layer again during backward.
        first.layer_norm.forward = partial(_norm_each, first.layer_norm, lengths)


def _norm_each(norm: nn.GroupNorm, lengths: list[int], hidden: Tensor) -> Tensor:
    """Group norm averages over time, so it must not see the padding."""
    width, plain = hidden.shape[-1], partial(nn.GroupNorm.forward, norm)
    if min(lengths) == width:
        return plain(hidden)
    clips = zip(hidden.split(1), lengths, strict=True)
    return torch.cat([F.pad(plain(clip[..., :length]), (0, width - length)) for clip, length in clips])


def padded_inputs(clips: list[Any]) -> dict[str, Tensor]:
    """One batch from what the feature extractor has made of each clip alone."""
    samples = torch.tensor([clip["input_values"].shape[1] for clip in clips])
    inputs = {"input_values": pad([clip["input_values"][0] for clip in clips], 0)}
    if samples.min() < samples.max():
        inputs["attention_mask"] = torch.arange(int(samples.max())) < samples[:, None]
    return inputs
