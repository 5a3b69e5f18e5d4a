"""Encoding a split's rows once, into the cache, and naming the bad ones."""

import contextlib
import itertools
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.configs import Refusal
from samestep.configs.schema import Data, Split
from samestep.data import cache, readers
from samestep.data.cache_limit import make_room
from samestep.data.privacy import among
from samestep.data.processes import cores, in_parallel
from samestep.data.readers.row import BadRow, Row
from samestep.data.seeds import Stream, keeping_streams, reseed
from samestep.data.sources.encoded import Encode, Outcome, encoded_or_bad
from samestep.data.sources.writer import Part, Writer, media_unchanged, part_of
from samestep.wording import counted


def prepare(key: Any, data: Data, split: Split, encode: Encode, chunk: int, group: int, seed: int) -> Path:
    """The cache entry that `Prepared` reads. `chunk` rows are encoded at once, and `group` rows skipped together."""
    name, size = f"data.{split} ({', '.join(data.paths(split))})", max(chunk // group, 1) * group

    def chunks() -> Iterator[tuple[int, list[Row]]]:
        for source, remaining in enumerate(readers.sources(data, split)):
            while rows := list(itertools.islice(remaining, size)):
                yield source, rows

    def part(source: int, rows: list[Row]) -> Part:
        reseed(seed, Stream.SETUP, source, rows[0].line)  # the same in whichever process
        return part_of(source, rows, _whole_groups(list(encoded_or_bad(rows, encode)), group), data.inputs)

    def fill(folder: Path) -> None:
        writer, seen, told = Writer(folder), 0, time.monotonic()
        with keeping_streams(), contextlib.closing(in_parallel(part, chunks(), data.workers != 0 and cores())) as parts:
            for each in parts:
                writer.add(each)
                seen += each.rows
                if writer.bad == seen >= 1000 and not data.skip_bad:  # a wrong column, most likely
                    break
                if time.monotonic() - told > cache.NEWS_EVERY:
                    cache.tell(folder, f"Preparing {name}: {seen:,} rows so far")
                    told = time.monotonic()
        if writer.bad and not (data.skip_bad and writer.examples):
            way_out = "\nFix them, or set data.skip_bad=true to go on without them." if writer.examples else ""
            raise Refusal("\n  ".join([f"{name} has {counted(writer.bad, 'bad row')}:", *writer.faults()]) + way_out)
        if not writer.examples:
            raise Refusal(f"{name} has no rows.")
        writer.close(readers.encodings(data, split))

    def origins(folder: Path) -> list[Path]:
        return among(data.paths(split)) + list(map(Path, json.loads((folder / "notes.json").read_text())["media"]))

    folder = cache.entry([key, group], fill, media_unchanged, origins)
    make_room(cache.root())
    return folder


def _whole_groups(outcomes: list[Outcome], group: int) -> list[Outcome]:
    spoilt = {at // group for at, outcome in enumerate(outcomes) if isinstance(outcome, BadRow)}
    fellow = BadRow("is in a group with a bad row.")
    return [o if isinstance(o, BadRow) or at // group not in spoilt else fellow for at, o in enumerate(outcomes)]
