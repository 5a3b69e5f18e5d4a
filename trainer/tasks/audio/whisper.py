"""Whisper's control tokens, which a transcript may have already."""

import re
from typing import NamedTuple

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

_TOKEN = re.compile(r"<\|([a-z]+|\d+\.\d\d)\|>")
_OPENING = re.compile(r"(?:\s*<\|[a-z]+\|>)*")
TASKS = ("transcribe", "translate")


class Transcript(NamedTuple):
    text: str  # with its timestamps, and no other control token
    language: str | None
    task: str | None
    stray: str | None = None  # a control token that has no place there

    @staticmethod
    def of(cell: str) -> "Transcript":
        opening = _OPENING.match(cell)[0]  # type: ignore[index]
        text, names = re.sub(r"(?:<\|endoftext\|>\s*)+$", "", cell[len(opening) :]), _TOKEN.findall(opening)
        unknown = set(names) - {*LANGUAGES, *TASKS, "startoftranscript", "notimestamps"}
        stray = sorted(unknown) + [name for name in _TOKEN.findall(text) if name.isalpha()]
        language, task = (next((name for name in names if name in known), None) for known in (LANGUAGES, TASKS))
        return Transcript(text, language, task, next(iter(stray), None))

    @property
    def has_timestamps(self) -> bool:
        return bool(_TOKEN.search(self.text))

    @property
    def words(self) -> str:
        return " ".join(_TOKEN.sub(" ", self.text).split()) if self.has_timestamps else self.text

    def opening(self, language: str | None, task: str) -> list[str]:
        """The tokens that the labels start with."""
        names = [language, self.task or task] if language else []
        return [f"<|{name}|>" for name in (names if self.has_timestamps else [*names, "notimestamps"])]


def codes_among(tokens: list[str]) -> dict[str, str]:
    """The code of each language that has one of these tokens, by each of its names."""
    names = {code: code for code in LANGUAGES} | TO_LANGUAGE_CODE | {f"<|{code}|>": code for code in LANGUAGES}
    return {name: code for name, code in names.items() if f"<|{code}|>" in tokens}
