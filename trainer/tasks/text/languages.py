"""Which language a row is in, and the language tags of multilingual translation models."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from samestep.tasks import BadRow, Refusal, Row, TableTask, did_you_mean, quirks


@dataclass(frozen=True)
class Languages:
    task: TableTask
    option: str
    codes: Mapping[str, str]  # the model's own, by each name that they may have in lower case
    columns: tuple[str, ...]  # in which rows usually have their language
    saved: str | None = None  # with the model

    @property
    def _given(self) -> str | None:
        return getattr(self.task.options, self.option) or None

    @property
    def for_all(self) -> str | None:
        """The code that the option gives every row. A run that ignores the rows' own keeps the one that it had."""
        if self._given:
            return self._code(self._given)
        is_kept = self.task.restored_from and self.task.config.data.ignores(self.columns[0])
        return self._code(self.saved) if is_kept else None

    def of(self, row: Row, in_text: str | None, counts: dict[str, int]) -> str:
        """The row's code. `in_text` is that of a tag which its text has already. It may add to `counts`."""
        usual = next((column for column in self.columns if row.peek(column) is not None), None)
        if self.for_all:
            if usual and not in_text and self._code(row.peek(usual)) not in (None, self.for_all):
                counts |= self.task.leave_out(
                    usual,
                    f"has another language in column {usual!r} than {self.for_all}, which every row is given. "
                    f"For each row's own, set options.{self.option}={usual}.",
                )
            return in_text or self.for_all
        if column := self._given or usual:
            if (own := self._in_column(row, column)) != (in_text or own):
                raise BadRow(f"has the language {own} in column {column!r}, but the tag of {in_text} in its text.")
            return own
        if in_text:
            return in_text
        raise Refusal(
            f"{self.task.config.model.name} knows many languages, and has to be told which {row.file}:{row.line} has. "
            f"Set options.{self.option} to a code, such as {self._code(self.saved) or min(self.codes.values())}, or "
            "to the column that has each row's."
        )

    def _in_column(self, row: Row, column: str) -> str:
        try:
            row.value(column)
        except BadRow:
            if row.fault:
                raise
            raise Refusal(
                f"options.{self.option} is {column!r}, which the model does not know.{self._hint(column)} "
                f"Nor has {row.file}:{row.line} such a column."
            ) from None
        if code := self._code(cell := row.text(column)):
            return code
        raise BadRow(f"has the language {cell[:40]!r}, which the model does not know.{self._hint(cell[:40])}")

    def _code(self, name: object) -> str | None:
        """A locale such as sv-SE stands for its language."""
        plain = str(name or "").strip().lower()
        return self.codes.get(plain) or self.codes.get(plain.partition("-")[0])

    def _hint(self, name: str) -> str:
        return did_you_mean(name, [code if code.lower() == other else other for other, code in self.codes.items()])


def has_languages(tokenizer: Any) -> bool:
    """Whether the tokenizer has language tags, as those of NLLB, M2M100 and mBART do."""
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


def start_of_generation(tokenizer: Any, config: Any) -> dict[str, int]:
    """The setting that makes it start as the labels do. mBART's end with the language, which is then given first."""
    labels = tokenizer(text_target="")["input_ids"]
    tags = [token for token in labels if token != tokenizer.eos_token_id]
    if len(tags) == 1 and labels[0] == tags[0]:
        return {"forced_bos_token_id": tags[0]}
    return {"decoder_start_token_id": tags[0]} if len(tags) == 1 and quirks(config).starts_with_language else {}
