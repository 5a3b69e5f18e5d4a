"""CoNLL files: a word and its tag on each line, and a blank line after each sentence."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator

from samestep.configs import Refusal
from samestep.data.readers.grid import TOP
from samestep.data.readers.row import Row, plain_name
from samestep.data.readers.table_file import TableFile

_WORDS, _TAGS = "tokens", "tags"
_TAG = re.compile(r"O|[BIES]-\S+")
_NO_WORD = re.compile(r"-DOCSTART-|# +(id\s|newdoc|newpar|[\w.:-]+ *= )")

Line = tuple[int, list[str]]


def is_conll(table: TableFile) -> bool:
    """For a file whose ending does not tell: the task asks for the words, and no line holds a whole sentence."""
    if table.data.inputs != [_WORDS]:
        return False
    sentences = list(itertools.islice(_sentences(table), 2))
    lines = [fields for sentence in sentences for _, fields in sentence[:TOP]]
    if any(re.search(r"\S \S|^\[.+\]$", field) for fields in lines for field in fields):
        return False
    return len(sentences) > 1 or len(set(map(len, lines))) == 1 < len(lines)


def rows(table: TableFile) -> Iterator[Row]:
    """The first field is the word and the last its tag, unless a header or `data.columns` names them all."""
    names: list[str] = []
    for sentence in _sentences(table):
        if not names and _is_header(table, sentence[0][1]):
            names = sentence.pop(0)[1]
        names = names or _names(table)
        if odd := next((line for line in sentence if len(line[1]) != len(names)), None):
            fault = f"has {len(odd[1])} fields, but the file's lines have {len(names)}. Put tabs between them."
            yield Row(table.path, odd[0], {}, fault)
        elif sentence:
            columns = zip(*(fields for _, fields in sentence), strict=True)
            yield Row(table.path, sentence[0][0], dict(zip(names, map(list, columns), strict=True)))


def _is_header(table: TableFile, fields: list[str]) -> bool:
    wanted = {plain_name(table.data.inputs[0])} if table.split == "test" else table.wanted
    return wanted <= set(map(plain_name, fields))


def _names(table: TableFile) -> list[str]:
    lines = [fields for sentence in itertools.islice(_sentences(table), TOP) for _, fields in sentence]
    ((width, _),) = Counter(map(len, lines)).most_common(1)
    if given := table.data.columns:
        return [name for name in given if name != table.data.target or width == len(given)]
    columns = list(zip(*(fields for fields in lines if len(fields) == width), strict=True))
    firsts, lasts = list(columns[0]), columns[-1]
    if width > 2 and firsts[:2] in (["1", "2"], ["0", "1"]):
        raise Refusal(
            f"{table.path} numbers its words, so say what its {width} fields are, as in "
            f"data.columns=[id, {_WORDS}, {_TAGS}]."
        )
    if all(map(_TAG.fullmatch, firsts)) and not all(map(_TAG.fullmatch, lasts)):
        raise Refusal(f"{table.path} seems to have each tag before its word. Set data.columns=[{_TAGS}, {_WORDS}].")
    if width > 2 and table.split != "test" and not all(map(_TAG.fullmatch, lasts)):
        likelier = [at for at in range(1, width - 1) if all(map(_TAG.fullmatch, columns[at]))]
        if likelier or 2 * sum(last == "_" or "=" in last for last in lasts) > len(lasts):
            names = [_WORDS, *(_TAGS if at == max(likelier, default=1) else f"field{at + 1}" for at in range(1, width))]
            raise Refusal(
                f"The last of the {width} fields of {table.path} does not seem to be the tag. Say which is, as in "
                f"data.columns=[{', '.join(names)}]."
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
