"""What the rows are like, as it is shown before a device is taken."""

import json
import logging
from collections import Counter
from typing import Any

import numpy as np

from samestep.configs.schema import Data
from samestep.data.sources.encoded import WARNING
from samestep.data.sources.examples import Ints
from samestep.data.sources.source import Cursor, Notes, Source, Sources
from samestep.trainer.logs.terminal import table
from samestep.trainer.tasks import Task
from samestep.wording import IMPORTANT, counted

log = logging.getLogger(__name__)

_BARS = " .:-=+*#"
_BINS, _SHOWN = 12, 6


def data_facts(data: Data, sources: Sources) -> dict[str, dict[str, Any]]:
    return {split: _facts(data, source, sources.get("train")) for split, source in sources.items()}


def show_data(data: Data, sources: Sources) -> None:
    facts = data_facts(data, sources)
    if any(found["length"]["max"] > 1 for found in facts.values()):
        unit = next(iter(sources.values())).unit
        rows = [["Data", "rows", f"{unit}: min", "median", "max", "from 0 to max", "truncated"]]
        for split, found in facts.items():
            *lengths, histogram = found["length"].values()
            truncated = f"{found['truncated']:,} ({found['truncated'] / found['rows']:.0%})"
            rows.append([split, *(f"{n:,}" for n in (found["rows"], *lengths)), _sketch(histogram), truncated])
        log.info(table(rows))
        for split in (split for split, found in facts.items() if found["is_sample"]):
            longest = f"{sources[split].worst.lengths[:, 0].max():,} {unit}"
            log.info("  The %s figures are of a sample. The memory plan assumes rows of %s.", split, longest)
    for split, source in sources.items():
        _show_classes(split, source.notes.classes)
    for split, source in sources.items():
        if count := facts[split]["also_in_train"]:
            names = source.names(_also_in_train(source, sources["train"]), 3)
            log.warning("%d rows of data.%s are in data.train too: %s", count, split, names)
        if data.paths(source.split):  # what is held out was reported as a part of data.train
            _show_notes(data, source)


def show_stream(source: Source, cursor: Cursor) -> None:
    """Show at the end of a run on a stream what a prepared table says at its start."""
    if notes := source.notes_until(cursor):
        _show_classes(source.split, notes.classes)
        _show_counts(source.split, notes)


def truncated_rows(sources: Sources, cursor: Cursor) -> dict[str, int]:
    """`cursor` is that of the training rows."""
    counts = {split: (source.notes_until(cursor) or source.notes).truncated for split, source in sources.items()}
    return {split: count for split, count in counts.items() if count}


def _show_classes(split: str, classes: Counter[str]) -> None:
    shares = [f"{name[:30]} {count:,} ({count / classes.total():.0%})" for name, count in classes.most_common()]
    if shares:
        shown = shares if len(shares) <= 2 * _SHOWN else [*shares[:_SHOWN], f"({len(shares)} in all)", shares[-1]]
        log.info("  %s labels: %s", split, ", ".join(shown))


def _facts(data: Data, source: Source, train: Source | None) -> dict[str, Any]:
    lengths, notes = source.known.lengths[:, 0], source.notes
    histogram = np.histogram(lengths, _BINS, (0, lengths.max()))[0].tolist()
    ends = {"min": int(lengths.min()), "median": int(np.median(lengths)), "max": int(lengths.max())}
    return {
        "rows": len(lengths),
        "is_sample": source.is_sampled,
        "length": ends | {"histogram": histogram},
        "truncated": notes.truncated,
        "skipped": len(notes.gaps) if data.paths(source.split) else 0,
        "encodings": notes.encodings,
        "also_in_train": None if train and train.is_sampled else len(_also_in_train(source, train)),
        "labels": dict(notes.classes.most_common()),
    }


def _also_in_train(source: Source, train: Source | None) -> Ints:
    """The rows whose input is that of a training row."""
    hashes: Any = [] if train is None or train is source else train.notes.input_hashes
    return np.flatnonzero(np.isin(source.notes.input_hashes, hashes))


def _sketch(counts: list[int]) -> str:
    return "|" + "".join(_BARS[-(-count * (len(_BARS) - 1) // max(counts))] for count in counts) + "|"


def _show_notes(data: Data, source: Source) -> None:
    split, notes = source.name, source.notes
    for file, encoding in notes.encodings.items():
        if data.encoding or encoding.startswith("utf"):
            log.info("  %s is read as %s.", file, encoding)
        else:
            log.warning("%s is not UTF-8, and is read as %s. If that is wrong, set data.encoding.", file, encoding)
    if notes.gaps:
        log.warning("\n  ".join([f"Skipping {counted(len(notes.gaps), 'bad row')} of data.{split}:", *notes.faults]))
    _show_counts(split, notes, " in the sample" if source.is_sampled else "")


def _show_counts(split: str, notes: Notes, which: str = "") -> None:
    counts = notes.counts.copy()
    if notes.unknown_share > 0.01:
        share = f"{notes.unknown_share:.0%} of data.{split}"
        log.warning("%s becomes the unknown token. Does the model know this language?", share)
    for key in [key for key in +counts if key.startswith(WARNING)]:
        logger = log if which else IMPORTANT  # of a stream, the closing summary has the whole count
        logger.warning(f"In {counted(counts.pop(key), 'row')}{which} of data.{split}, {key.removeprefix(WARNING)}")
    others = (+counts).most_common()
    for what, count in others[:_SHOWN]:
        log.info("  %s: %d %s", split, count, what)
    if others[_SHOWN:]:
        log.info("  %s: and %d more of that kind", split, len(others) - _SHOWN)


_MOST = 2000  # characters of a piece that is not learnt. Its middle is left out


def preview(task: Task, source: Source, count: int) -> list[dict[str, Any]]:
    """The first rows. Each has its place in the file, and pieces of text with whether each is learnt."""
    if not task.capabilities.has_show_example:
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
    """The preview in quotes, so that spaces and line ends show, and so that no text can pass for a label."""
    lines = []
    for row in rows:
        lines.append(f"{row['row']}, as the model gets it")
        for text, learnt in row["pieces"]:
            lines.append(f"  {'LEARNT' if learnt else 'given '}  {json.dumps(text, ensure_ascii=False)}")
    return "\n".join(lines)
