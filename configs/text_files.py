"""Telling which encoding a user's file has. Nothing is ever decoded by replacing characters."""

import codecs
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from samestep.configs.errors import Refusal

Opener = Callable[[], IO[bytes]]

_MARKS = {b"\xff\xfe\0\0": "utf-32", b"\0\0\xfe\xff": "utf-32", b"\xff\xfe": "utf-16", b"\xfe\xff": "utf-16"}
_ENOUGH = 20  # characters beyond ASCII, to tell a language by
_KANA, _HANGUL = re.compile("[\u3041-\u30ff]"), re.compile("[\uac00-\ud7a3]")


class Undecodable(Exception):
    def __init__(self, line: int, encoding: str) -> None:
        super().__init__(line, encoding)
        self.line, self.encoding = line, encoding


def read_text(path: Path) -> str:
    """A config or a script."""
    try:
        return path.read_text(encoding_of(lambda: path.open("rb")))
    except Undecodable as fault:
        raise Refusal(f"{path}, line {fault.line}, is not {fault.encoding} text. Save the file as UTF-8.") from None
    except OSError as error:
        raise Refusal(f"{path} cannot be read: {error.strerror}.") from None


def encoding_of(opener: Opener, named: str | None = None) -> str:
    """An encoding that reads the whole file. `named` is for a file that has no mark and is not UTF-8."""
    with opener() as file:
        start = file.read(4)
    if marked := next((name for mark, name in _MARKS.items() if start.startswith(mark)), None):
        return _checked(opener, marked)
    try:
        if b"\0" in start:  # UTF-16 without its mark
            raise Undecodable(1, "utf-8")
        return _checked(opener, "utf-8-sig")
    except Undecodable:
        if named:
            return _checked(opener, named)
        if len(fitting := [name for name in ("cp932", "cp949") if _reads_as_its_language(opener, name)]) == 1:
            return fitting[0]
        raise


def _checked(opener: Opener, encoding: str) -> str:
    for _ in _decoded(opener, encoding):
        pass
    return encoding


def _decoded(opener: Opener, encoding: str) -> Iterator[str]:
    decoder, line = codecs.getincrementaldecoder(encoding)(), 1
    with opener() as file:
        try:
            while block := file.read(2**20):
                yield (text := decoder.decode(block))
                line += text.count("\n")
            decoder.decode(b"", final=True)
        except UnicodeError as error:
            before = getattr(error, "object", b"")[: getattr(error, "start", 0)]
            raise Undecodable(line + before.count(b"\n"), encoding.removesuffix("-sig")) from None


def _reads_as_its_language(opener: Opener, encoding: str) -> bool:
    """Bytes of other code pages may decode too, but not to much kana, or to everyday Hangul only."""
    sample = ""
    try:
        for text in _decoded(opener, encoding):
            sample += re.sub("[\0-\x7f]+", "", text) if len(sample) < 10_000 else ""
    except Undecodable:
        return False
    letters = "".join(filter(str.isalpha, sample[:10_000]))
    if len(letters) < _ENOUGH:
        return False
    if encoding == "cp932":
        return len(_KANA.findall(letters)) > 0.2 * len(letters)
    return sum(len(syllable.encode("euc_kr")) == 2 for syllable in _HANGUL.findall(letters)) > 0.9 * len(letters)
