"""Tokenizers: tokenizing long texts quickly, the tokens that they add, and their part in the cache and the export."""

import functools
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import transformers

from samestep.compat import of_transformers
from samestep.data import cache


def settings_key(tokenizer: Any, folder: Path) -> str:
    """All that decides its tokens, and not where it lies."""
    named = (
        (name, value) for name, value in vars(tokenizer).items() if not name.endswith(("_file", "_path", "verbose"))
    )
    plain = {name: value for name, value in named if isinstance(value, str | int | float)}
    if hasattr(tokenizer, "backend_tokenizer"):
        rules: Any = _as_loaded(tokenizer).backend_tokenizer.to_str()
    else:
        files = [folder / name for name in sorted(tokenizer.vocab_files_names.values())]
        rules = [json.dumps(tokenizer.get_vocab(), sort_keys=True), *map(cache.sha256_of, filter(Path.is_file, files))]
    template = getattr(tokenizer, "chat_template", None)
    return cache.key_of(type(tokenizer), plain, rules, tokenizer.special_tokens_map, template)


def save(tokenizer: Any, folder: Path) -> None:
    _as_loaded(tokenizer).save_pretrained(folder)


def _as_loaded(tokenizer: Any) -> Any:
    """A tokenizer keeps the truncation of its last call, and would save that."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        backend.no_truncation()
        backend.no_padding()
    return tokenizer


def around_a_text(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The tokens that it puts before a text, and after it."""
    ids, own = (list(tokenizer("a", add_special_tokens=added)["input_ids"]) for added in (True, False))
    start = ids.index(own[0]) if own and own[0] in ids else 0
    return ids[:start], ids[start + len(own) :]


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


Tokens = dict[str, Any]

_MARGIN = 128  # tokens. Those near a cut may differ, and WordPiece makes up to 100 of one word
_CHARACTERS = 6  # for each token, at the first try
_OF_AN_ENCODING = {"input_ids": "ids", "token_type_ids": "type_ids", "attention_mask": "attention_mask"}


def truncated(tokenizer: Any, most: int, texts: dict[str, list[str]]) -> list[tuple[Tokens, bool]]:
    """Each row in at most `most` tokens, and whether it had more. `texts` are columns, by the tokenizer's argument."""
    names, rows = list(texts), list(zip(*texts.values(), strict=True))
    if any(_is_long(max(column, key=len, default=""), most) for column in texts.values()):
        rows = [_cut(tokenizer, row, most) for row in rows]
    # One token over the limit tells a text that is too long from one that just fits.
    results = [(tokens, len(tokens["input_ids"]) > most) for tokens in _encoded(tokenizer, names, rows, most + 1)]
    long = [at for at, (_, is_truncated) in enumerate(results) if is_truncated]
    for at, tokens in zip(long, _encoded(tokenizer, names, [rows[at] for at in long], most), strict=True):
        results[at] = tokens, True
    return results


def _encoded(tokenizer: Any, names: list[str], rows: list[tuple[str, ...]], most: int) -> list[Tokens]:
    def call(some: list[tuple[str, ...]]) -> Any:
        columns = dict(zip(names, map(list, zip(*some, strict=True)), strict=True))
        return tokenizer(**columns, truncation=True, max_length=most)

    if not rows:
        return []
    if names[0] == "text" and _only_wraps_its_backend(type(tokenizer)):
        wanted = [(name, _OF_AN_ENCODING[name]) for name in call(rows[:1])]  # the call sets the backend up, too
        encodings = tokenizer.backend_tokenizer.encode_batch_fast(rows if names[1:] else [text for (text,) in rows])
        return [{name: getattr(encoding, attribute) for name, attribute in wanted} for encoding in encodings]
    encoded = call(rows)
    return [dict(zip(encoded, values, strict=True)) for values in zip(*encoded.values(), strict=True)]


def _only_wraps_its_backend(kind: type) -> bool:
    base = transformers.PreTrainedTokenizerFast
    return all(getattr(kind, name, None) is getattr(base, name, False) for name in of_transformers.TOKENIZING)


def both_ends(tokenizer: Any, text: str, tokens: int) -> str:
    """`text` without its middle, so that well over `tokens` tokens stay on either side."""
    if not _is_long(text, 2 * tokens):
        return text
    return min(text, _end(tokenizer, text, tokens, "left") + _end(tokenizer, text, tokens, "right"), key=len)


def _is_long(text: str, tokens: int) -> bool:
    return len(text) > 2 * _CHARACTERS * (tokens + _MARGIN)


def _cut(tokenizer: Any, row: tuple[str, ...], tokens: int) -> tuple[str, ...]:
    """Of a pair, the text with more tokens still has more, since truncation gives it the odd one."""
    end = functools.partial(_end, tokenizer, side="left" if tokenizer.truncation_side == "right" else "right")
    if not _is_long(max(row, key=len), tokens):
        return row
    if len(row) == 1:
        return (end(row[0], tokens),)
    texts, (short, long) = list(row), sorted([0, 1], key=lambda at: len(row[at]))
    of_short = _count(tokenizer, row[short])
    if (_count(tokenizer, end(row[long], of_short)), long) < (of_short, short):  # in a tie, the second gets it
        short, long = long, short
    texts[short] = end(row[short], tokens)
    texts[long] = end(row[long], max(tokens, _count(tokenizer, texts[short])))
    return tuple(texts)


def _end(tokenizer: Any, text: str, tokens: int, side: str) -> str:
    """The left or the right end of `text`, with well over `tokens` tokens. All of it, if that saves little."""
    size = _CHARACTERS * (tokens + _MARGIN)
    while 2 * size < len(text):
        end = text[:size] if side == "left" else text[-size:]
        if _count(tokenizer, end) > tokens + _MARGIN:
            return end
        size *= 2
    return text


def _count(tokenizer: Any, text: str) -> int:
    return len(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
