"""Cutting a long text before it is tokenized, so that the tokens which are kept stay the same."""

from typing import Any

_MARGIN = 128  # tokens. Those near a cut may differ, and WordPiece makes up to 100 of one word
_CHARACTERS = 6  # for each token, at the first try


def is_long(text: str, tokens: int) -> bool:
    return len(text) > 2 * _CHARACTERS * (tokens + _MARGIN)


def end_of(tokenizer: Any, text: str, tokens: int, side: str) -> str:
    """The left or the right end of `text`, with well over `tokens` tokens. All of it, if that saves little."""
    size = _CHARACTERS * (tokens + _MARGIN)
    while 2 * size < len(text):
        end = text[:size] if side == "left" else text[-size:]
        if count(tokenizer, end) > tokens + _MARGIN:
            return end
        size *= 2
    return text


def both_ends(tokenizer: Any, text: str, tokens: int) -> str:
    """`text` without its middle."""
    ends = end_of(tokenizer, text, tokens, "left") + end_of(tokenizer, text, tokens, "right")
    return min(text, ends, key=len)


def for_truncation(tokenizer: Any, texts: list[str], tokens: int) -> list[str]:
    """Of a pair, the longer keeps more tokens than the other, since truncation gives it the odd one."""
    side, at = "left" if tokenizer.truncation_side == "right" else "right", texts.index(max(texts, key=len))
    if not is_long(texts[at], tokens):
        return texts
    others = [count(tokenizer, text) for text in texts[:at] + texts[at + 1 :]]
    return [*texts[:at], end_of(tokenizer, texts[at], max([tokens, *others]), side), *texts[at + 1 :]]


def count(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
