"""The characters that a CTC model can write, and spelling transcripts in them."""

import json
import re
import tempfile
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import transformers

_NEW = ["<pad>", "<s>", "</s>", "<unk>", "|"]
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")  # which is the same in any letter case


class Speller:
    """Brings a transcript to the Unicode form and the letter case that a vocabulary has."""

    def __init__(self, symbols: Iterable[str]) -> None:
        symbols = sorted(symbols, key=len, reverse=True)
        self.characters = {symbol for symbol in symbols if len(symbol) == 1}
        upper, lower = (any(map(test, self.characters)) for test in (str.isupper, str.islower))
        self._case: Any = str if upper == lower else str.upper if upper else str.lower
        longer = [symbol for symbol in symbols if len(symbol) > 1]  # such as digraphs, phonemes and tags
        as_they_are = [re.escape(symbol) for symbol in longer if self._case(symbol) != symbol]
        self._tags = {symbol.lower(): symbol for symbol in longer if _TAG.fullmatch(symbol)}
        self._tags |= {symbol: symbol for symbol in longer}
        self._as_they_are = re.compile(f"({'|'.join(as_they_are) or '(?!)'})")

    def __call__(self, text: str) -> str:
        text = _TAG.sub(lambda tag: self._tags.get(tag[0]) or self._tags.get(tag[0].lower(), tag[0]), text)
        pieces = self._as_they_are.split(unicodedata.normalize("NFC", " ".join(text.split())))
        return "".join(piece if at % 2 else self.in_one_case(piece) for at, piece in enumerate(pieces))

    def in_one_case(self, text: str) -> str:
        """The text and its tags in one letter case, as error rates compare them."""
        return "".join(map(self._known_form, unicodedata.normalize("NFC", self._case(text))))

    def _known_form(self, character: str) -> str:
        if character in self.characters:
            return character
        forms = (unicodedata.normalize(form, character) for form in ("NFD", "NFKC", "NFKD"))
        return next((form for form in forms if self.characters.issuperset(form)), character)


def is_by_character(tokenizer: Any) -> bool:
    return type(tokenizer) is transformers.Wav2Vec2CTCTokenizer


def languages(tokenizer: Any) -> list[str]:
    """MMS has a vocabulary for each."""
    return list(tokenizer.vocab) if getattr(tokenizer, "target_lang", None) else []


def rebuilt(characters: list[str]) -> Any:
    return _tokenizer({symbol: index for index, symbol in enumerate(dict.fromkeys([*_NEW, *characters]))})


def extended(tokenizer: Any, characters: list[str], head_size: int) -> Any:
    """Old symbols keep their numbers, and so their rows of the head."""
    vocabulary = tokenizer.get_vocab()
    new = [character for character in characters if character not in vocabulary]
    if not new:
        return tokenizer
    spare = sorted(set(range(head_size)) - set(vocabulary.values()))
    vocabulary |= {f"<unused{index}>": index for index in spare}
    vocabulary |= {character: index for index, character in enumerate(new, max(vocabulary.values()) + 1)}
    kept = ("bos_token", "eos_token", "unk_token", "pad_token", "word_delimiter_token", "do_lower_case")
    return _tokenizer(vocabulary, **{name: getattr(tokenizer, name) for name in kept})


def _tokenizer(vocabulary: dict[str, int], **settings: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder) / "vocab.json"
        file.write_text(json.dumps(vocabulary))
        return transformers.Wav2Vec2CTCTokenizer(str(file), **settings)
