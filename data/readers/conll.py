"""CoNLL files: a word and its tag on each line, and a blank line after each sentence."""

import itertools
import re
from collections.abc import Iterator

from samestep.configs import Refusal
from samestep.data.readers.grid import TOP
from samestep.data.readers.row import Row, plain_name
from samestep.data.readers.table_file import TableFile

_WORDS, _TAGS = "tokens", "tags"
_NO_WORD = re.compile(r"-DOCSTART-|# +(id\s|newdoc|newpar|[\w.:-]+ *= )")

Line = tuple[int, list[str]]


def is_conll(table: TableFile) -> bool:
    """For a file whose ending does not tell: the task asks for the words, and no header names them."""
    top = (
        plain_name(field.strip('"'))
        for line in itertools.islice(table.lines(), 1)
        for field in re.split(r"[\s,;|]", line)
    )
    return table.data.inputs == [_WORDS] and _WORDS not in top


def rows(table: TableFile) -> Iterator[Row]:
    """The first field is the word and the last its tag, unless `data.columns` names them all."""
    names: list[str] = []
    for sentence in _sentences(table):
        names = names or _names(table, sentence)
        if odd := next((line for line in sentence if len(line[1]) != len(names)), None):
            fault = f"has {len(odd[1])} fields, but the file's lines have {len(names)}. Put tabs between them."
            yield Row(table.path, odd[0], {}, fault)
        else:
            columns = zip(*(fields for _, fields in sentence), strict=True)
            yield Row(table.path, sentence[0][0], dict(zip(names, map(list, columns), strict=True)))


def _names(table: TableFile, first: list[Line]) -> list[str]:
    width = max(len(fields) for _, fields in first[:TOP])
    if table.data.columns:
        return [name for name in table.data.columns if name != table.data.target or width == len(table.data.columns)]
    if width > 2 and len(first) > 1 and [fields[0] for _, fields in first[:2]] in (["1", "2"], ["0", "1"]):
        raise Refusal(
            f"{table.path} numbers its words, so say what its {width} fields are, as in "
            f"data.columns=[id, {_WORDS}, {_TAGS}]."
        )
    return [_WORDS, *(f"field {at}" for at in range(2, width)), _TAGS][:width]


def _sentences(table: TableFile) -> Iterator[list[Line]]:
    lines = enumerate(table.lines(), 1)
    for is_blank, block in itertools.groupby(lines, lambda line: not line[1].strip(" \t\n")):
        body = itertools.dropwhile(lambda line: _NO_WORD.match(line[1]), block)
        if not is_blank and (sentence := [(number, _fields(line)) for number, line in body]):
            yield sentence


def _fields(line: str) -> list[str]:
    line = line.strip(" \t\n")
    return re.split(r" *\t[ \t]*" if "\t" in line else " +", line)
