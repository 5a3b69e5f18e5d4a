"""The language tags of multilingual translation models, in their inputs, their labels and their generation."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any


def has_languages(tokenizer: Any) -> bool:
    """As NLLB, M2M100 and mBART do."""
    return hasattr(tokenizer, "src_lang") and hasattr(tokenizer, "tgt_lang")


def tags_of(tokenizer: Any) -> dict[str, str]:
    """Each language's tag, by its code. A Marian model has them if it has several target languages."""
    if not has_languages(tokenizer):
        tags = getattr(tokenizer, "supported_language_codes", ())
        return {tag[2:-2]: tag for tag in tags} if len(tags) > 1 else {}
    added = set(tokenizer.get_added_vocab()) - {*tokenizer.special_tokens_map.values()}
    codes = getattr(tokenizer, "lang_code_to_id", None) or added
    return dict(getattr(tokenizer, "lang_code_to_token", None) or {code: code for code in codes})


def untagged(text: str, tags: Mapping[str, str], end: str) -> tuple[str, str | None]:
    """The text without a tag at either end, and that tag's code."""
    inner = text.strip().removeprefix(end).removesuffix(end).strip()
    if not (inner.startswith(known := tuple(tags.values())) or inner.endswith(known)):
        return text, None
    code = next(code for code, tag in tags.items() if inner.startswith(tag) or inner.endswith(tag))
    return inner.removeprefix(tags[code]).removesuffix(tags[code]).strip(), code


def choose(tokenizer: Any, name: str, code: str) -> None:
    """`name` is src_lang or tgt_lang. The tokenizer is saved with the choice."""
    setattr(tokenizer, name, code)
    tokenizer.init_kwargs[name] = code


@contextlib.contextmanager
def translating(tokenizer: Any, source: str, target: str) -> Iterator[None]:
    before = tokenizer.src_lang, tokenizer.tgt_lang
    tokenizer.src_lang, tokenizer.tgt_lang = source, target
    try:
        yield
    finally:
        tokenizer.src_lang, tokenizer.tgt_lang = before


def start_of_generation(tokenizer: Any, model_type: str) -> dict[str, int]:
    """The setting that makes it start as the labels do. mBART's end with the language, which is then given first."""
    labels = tokenizer(text_target="")["input_ids"]
    tags = [token for token in labels if token != tokenizer.eos_token_id]
    if len(tags) == 1 and labels[0] == tags[0]:
        return {"forced_bos_token_id": tags[0]}
    return {"decoder_start_token_id": tags[0]} if len(tags) == 1 and model_type in ("mbart", "plbart") else {}
