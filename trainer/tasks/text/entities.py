"""Scores of whole entities, counted as the CoNLL evaluation script counts them."""

import re
from collections.abc import Iterator


def scores(predictions: list[list[str]], references: list[list[str]]) -> dict[str, float]:
    found, wanted = (
        {(at, *span) for at, tags in enumerate(side) for span in _spans(tags)} for side in (predictions, references)
    )
    right = len(found & wanted)
    words = [
        guess == tag for pair in zip(predictions, references, strict=True) for guess, tag in zip(*pair, strict=True)
    ]
    return {
        "f1": 2 * right / max(len(found) + len(wanted), 1),
        "precision": right / max(len(found), 1),
        "recall": right / max(len(wanted), 1),
        "accuracy": sum(words) / len(words),
    }


def _spans(tags: list[str]) -> Iterator[tuple[str, int, int]]:
    """Each entity's type, start and end, in IOB1, BIO, BIOES or BILOU. A tag with no such prefix is one by itself."""
    start, kind = 0, None
    for at, tag in enumerate([*tags, "O"]):
        parts = re.fullmatch(r"([BIESLU])(?:[-_](.*))?", tag, re.IGNORECASE)
        prefix, new = (parts[1].upper(), parts[2] or "") if parts else ("S", None if tag.upper() == "O" else tag)
        if kind is not None and (new != kind or prefix in "BSU"):
            yield kind, start, at
            kind = None
        if kind is None:
            start, kind = at, new
        if kind is not None and prefix in "ESLU":
            yield kind, start, at + 1
            kind = None
