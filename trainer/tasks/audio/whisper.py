"""Whisper's control tokens, which a transcript may have already."""

import re
from typing import NamedTuple

from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from samestep.tasks import BadRow

_TOKEN = re.compile(r"<\|([a-z]+|\d+\.\d\d)\|>")
_OPENING = re.compile(r"(?:\s*<\|[a-z]+\|>)*")
_TASKS = ("transcribe", "translate")


class Transcript(NamedTuple):
    text: str  # with its timestamps, and no other control token
    language: str | None
    task: str | None

    @staticmethod
    def of(cell: str) -> "Transcript":
        opening = _OPENING.match(cell)[0]  # type: ignore[index]
        text, names = re.sub(r"(?:<\|endoftext\|>\s*)+$", "", cell[len(opening) :]), _TOKEN.findall(opening)
        unknown = set(names) - {*LANGUAGES, *_TASKS, "startoftranscript", "notimestamps"}
        if stray := sorted(unknown) + [name for name in _TOKEN.findall(text) if name.isalpha()]:
            raise BadRow(f"has <|{stray[0]}|> in its text, where a transcript cannot have it. Remove that token.")
        language, task = (next((name for name in names if name in known), None) for known in (LANGUAGES, _TASKS))
        return Transcript(text, language, task)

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
