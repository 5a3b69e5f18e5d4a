"""One file or dataset, and what the config says about reading it."""

import gzip
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import IO, cast

from samestep.configs import Refusal
from samestep.configs.schema import Data, Split
from samestep.data.readers.row import MOST_CHARACTERS, plain_name
from samestep.text_files import encoding_of

HUB = "hf:"
SAMPLE = 2**24
LONGEST_LINE = 4 * MOST_CHARACTERS

_SPLIT_NAMES = {"train": ["train"], "eval": ["validation", "eval", "valid", "val", "dev"], "test": ["test"]}


def natural(path: str) -> list[str]:
    """The key by which part-2 comes before part-10."""
    return [piece.zfill(20) if piece.isdigit() else piece for piece in re.split(r"(\d+)", path)]


@dataclass(frozen=True)
class TableFile:
    path: str
    part: str | None  # a sheet, or a dataset's split
    data: Data
    split: Split
    sample: int = SAMPLE  # bytes from which the encoding is detected

    @property
    def suffix(self) -> str:
        return Path(self.path.lower().removesuffix(".gz")).suffix

    @cached_property
    def wanted(self) -> set[str]:
        """The columns that the task will ask for. A header is known by them."""
        names = filter(None, [*self.data.inputs, self.data.target])
        return {plain_name(spelling) for name in names for spelling in (name, name.partition(".")[0])}

    def choose(self, parts: list[str], kind: str) -> str:
        """The part that is named, else the only one, else the one that is called like the split."""
        by_name = {plain_name(part): part for part in parts}
        names = [plain_name(self.part)] if self.part else _SPLIT_NAMES[self.split]
        chosen = next((by_name[name] for name in names if name in by_name), None)
        if chosen is None and (self.part or len(parts) > 1 or kind == "split"):
            raise Refusal(
                f"{self.path} has the {kind}s {', '.join(parts)}. "
                f"Name one after a #, as in data.{self.split}={self.path}#{parts[0]}."
            )
        return chosen or parts[0]

    def binary(self) -> IO[bytes]:
        return cast(IO[bytes], gzip.open(self.path)) if self.path.lower().endswith(".gz") else open(self.path, "rb")

    def text(self) -> IO[str]:
        """Every kind of line end reads as a newline."""
        return io.TextIOWrapper(self.binary(), self.encoding)

    def lines(self) -> Iterator[str]:
        with self.text() as file:
            for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE), ""), 1):
                if len(line) == LONGEST_LINE:
                    raise Refusal(f"{self.path}:{number} has over {len(line):,} characters. Put each row on a line.")
                yield line.removeprefix("\ufeff")  # files that were joined keep their marks

    @cached_property
    def encoding(self) -> str:
        if self.data.encoding:
            return self.data.encoding
        with self.binary() as file:
            lines = file.read(self.sample) + file.readline(LONGEST_LINE)
        return encoding_of(lines + bytes(-len(lines) % 4))  # a line end of UTF-16 or UTF-32 goes on with zeros
