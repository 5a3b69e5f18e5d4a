"""The languages of a multilingual translation model. One choice decides its inputs, its labels and its generation."""

import contextlib
from typing import Any

from samestep.tasks import Refusal, did_you_mean


def has_languages(tokenizer: Any) -> bool:
    """As NLLB, M2M100 and mBART do."""
    return hasattr(tokenizer, "src_lang") and hasattr(tokenizer, "tgt_lang")


def choose(tokenizer: Any, side: str, code: str) -> None:
    """`side` is source or target. The tokenizer is saved with the choice."""
    name = {"source": "src_lang", "target": "tgt_lang"}[side]
    codes = list(
        getattr(tokenizer, "lang_code_to_id", None)
        or set(tokenizer.get_added_vocab()) - {*tokenizer.special_tokens_map.values()}
    )
    if code not in codes:
        raise Refusal(
            f"options.{side}_language is {code!r}, which the model does not know.{did_you_mean(code, codes)} "
            f"Its codes look like {', '.join(sorted(codes)[:3])}."
        )
    setattr(tokenizer, name, code)
    tokenizer.init_kwargs[name] = code


def start_generation(tokenizer: Any, model_type: str, settings: Any) -> None:
    """As the labels start. mBART's end with the language, which its decoder is then given first."""
    with contextlib.suppress(ValueError):
        labels = tokenizer(text_target="")["input_ids"]
        (language,) = (token for token in labels if token != tokenizer.eos_token_id)
        if labels[0] == language:
            settings.forced_bos_token_id = language
        elif model_type in ("mbart", "plbart"):
            settings.decoder_start_token_id = language


def marian_tags(tokenizer: Any) -> list[str]:
    """A Marian model with several target languages takes one as a tag before its input, such as >>deu<<."""
    return list(getattr(tokenizer, "supported_language_codes", ()))
