"""The tokens that a tokenizer puts around every text, which a user's text may have already."""

from collections.abc import Callable, Iterable
from typing import Any


def around_a_text(tokenizer: Any) -> list[str]:
    """Its padding too."""
    added = set(tokenizer("a")["input_ids"]) - set(tokenizer("a", add_special_tokens=False)["input_ids"])
    return [*tokenizer.convert_ids_to_tokens(sorted(added)), *filter(None, [tokenizer.pad_token])]


def without_tokens(tokens: Iterable[str | None]) -> Callable[[str], str]:
    """A function that takes these tokens off both ends of a text."""
    known = tuple(sorted(filter(None, set(tokens)), key=len, reverse=True))

    def strip(text: str) -> str:
        while (rest := text.lstrip()).startswith(known):
            text = rest.removeprefix(next(filter(rest.startswith, known)))
        while (rest := text.rstrip()).endswith(known):
            text = rest.removesuffix(next(filter(rest.endswith, known)))
        return text

    return strip
