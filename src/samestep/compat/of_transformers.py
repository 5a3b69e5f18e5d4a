"""transformers' private names. It is slow to import, so this module does not import it."""

import contextlib
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from samestep.compat.attributes import replaced

SOURCE = "_name_or_path"  # the key under which a config has where it was loaded from
SPAN_MASKING = "_compute_mask_indices"  # SpecAugment's function, in the module of each speech model
TOKENIZING = ("__call__", "_encode_plus")  # the methods through which a text reaches a tokenizer's backend


def attention_of(model: Any) -> str | None:
    """The name of its attention function. None if its layers do not look that up."""
    return str(model.config._attn_implementation) if model._can_set_attn_implementation() else None


def set_attention(model: Any, name: str) -> None:
    """Its parts keep their own. `set_attn_implementation` would go through all modules, in every pass."""
    model.config._attn_implementation = {"": name}


def routes_tokens(experts: Any) -> bool:
    """Whether this layer of experts, adapted or not, takes tokens with their experts and weights, as most do."""
    return experts is not None and any(hasattr(part, "is_transposed") for part in experts.modules())


def groups_its_products(experts: Any) -> bool:
    """Whether this layer of experts may call `grouped_mm`. Others loop over their experts."""
    return hasattr(experts, "is_transposed") and experts.config._experts_implementation in ("grouped_mm", "auto")


def models_of(auto_class: Any) -> Any:
    """An Auto class's models, by the class of their config. None for any other class."""
    return getattr(auto_class, "_model_mapping", None)


def tied_weights(module: Any) -> list[str]:
    return list(getattr(module, "_tied_weights_keys", None) or ())


def layers_in_fp32(model: Any) -> set[str]:
    return set(getattr(model, "_keep_in_fp32_modules", None) or ())


def save_all_weights(model: Any) -> None:
    """Some families leave out tables that they can compute, but training has changed those."""
    model._keys_to_ignore_on_save = None


def forget_quantisation(model: Any) -> None:
    model.hf_quantizer.remove_quantization_config(model)
    vars(model).pop("is_loaded_in_4bit", None)


def cache_argument(model: Any) -> str:
    """The name under which generation passes its cache, which depends on transformers' version."""
    return (
        "cache" if "cache" in inspect.signature(model.prepare_inputs_for_generation).parameters else "past_key_values"
    )


def after_a_token(model: Any, outputs: Any, given: dict[str, Any]) -> dict[str, Any]:
    """The arguments of generation, with their masks and positions one token longer."""
    return dict(model._update_model_kwargs_for_generation(outputs, given, model.config.is_encoder_decoder))


def mark_as_edited(generation_config: Any) -> None:
    """Otherwise loading would make it anew from the model's config."""
    generation_config._from_model_config = False


def drop_hub_kernels(module: Any) -> None:
    """A model that was loaded with them would download them in `train()`."""
    if getattr(module, "_use_kernels", False):
        module._use_kernels = False


def stop_input_gradients(module: Any) -> None:
    """wav2vec2 and its kin make their input require a gradient, which records every frozen layer."""
    if getattr(module, "_requires_grad", False):
        module._requires_grad = False


def allow_layerdrop(stack: Any) -> None:
    """transformers takes FSDP's mark to mean that ranks may not agree on layerdrop, and then drops no layer."""
    vars(stack).pop("_is_fsdp_managed_module", None)


def frame_counter(module: Any) -> Callable[..., Any] | None:
    """A speech model's function from the lengths of its inputs to those of its outputs."""
    names = "_get_feat_extract_output_lengths", "_get_subsampling_output_length"
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def masking_only(encoder: Any, is_real: Any) -> contextlib.AbstractContextManager[None]:
    """HuBERT would spread SpecAugment's masks over the padding too."""
    return replaced(encoder, "_mask_hidden_states", partial(encoder._mask_hidden_states, attention_mask=is_real))
