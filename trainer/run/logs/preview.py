"""Training rows as the model gets them, with the part that it learns marked."""

import json
from typing import Any

from samestep.data.sources.source import Source
from samestep.trainer.tasks import Task, overrides

_MOST = 2000  # characters of a piece that is not learnt. Its middle is left out


def preview(task: Task, source: Source, count: int) -> list[dict[str, Any]]:
    """The first rows. Each has its place in the file, and pieces of text with whether each is learnt."""
    if not overrides(task, "show_example"):
        return []
    first = source.first_rows(count)
    return [
        {
            "row": source.where(row),
            "pieces": [[text if learnt else _short(text), learnt] for text, learnt in task.show_example(example)],
        }
        for row, example in zip(first.rows.tolist(), source.load_all(first), strict=True)
    ]


def _short(text: str) -> str:
    left_out = len(text) - _MOST
    return f"{text[: _MOST // 2]} [{left_out:,} more characters] {text[-_MOST // 2 :]}" if left_out > 100 else text


def as_text(rows: list[dict[str, Any]]) -> str:
    """In quotes, so that spaces and line ends show, and so that no text can pass for a label."""
    lines = []
    for row in rows:
        lines.append(f"{row['row']}, as the model gets it")
        for text, learnt in row["pieces"]:
            lines.append(f"  {'LEARNT' if learnt else 'given '}  {json.dumps(text, ensure_ascii=False)}")
    return "\n".join(lines)
