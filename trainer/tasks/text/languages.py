"""Which language a row is in. An option names one for all rows, or the column that has each row's."""

from collections.abc import Mapping
from dataclasses import dataclass

from samestep.tasks import BadRow, Refusal, Row, TableTask, did_you_mean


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
